"""Finding out whether a record decodes, for `verify` and for `repack --on-error skip`."""

from __future__ import annotations

from dataclasses import replace

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.media import play_to_the_end
from hf_shardsafe.errors import ShardError, ShardSafeError, raise_if_machine_fault
from hf_shardsafe.formats.base import Record


class RecordChecker:
    """Decodes whole records. It has state, so each thread needs its own."""

    def __init__(self, decode: Decode) -> None:
        # A JPEG that is decoded at an eighth of its size is still read to its end.
        decode = replace(decode, target="tensors", decode_size=1, skips=True)
        self._decode_all = decode.row_maker()
        self._decode_pictures = replace(decode, target="arrow").row_maker()
        self._once = decode.once
        #: The fields of records that need a library which cannot be loaded. Each new attempt at that is slow.
        self._lacking: set[tuple[str, ...]] = set()

    def problem(self, record: Record) -> ShardError | None:
        try:
            self._decode(record)
        except ShardSafeError as error:
            if isinstance(error, ShardError) and error.shard:
                return error
            return ShardError(str(error), shard=record.shard.url, key=record.key, offset=record.offset)
        except ImportError as error:
            self._mention(error)
        return None

    def _decode(self, record: Record) -> None:
        if record.fields not in self._lacking:
            try:
                for column, value in self._decode_all(record).items():
                    self._play(column, value)
                return
            except ImportError as error:
                self._mention(error)
                self._lacking.add(record.fields)
        self._decode_pictures(record)  # a missing library for sound must not hide a broken picture

    def _play(self, column: str, value: object) -> None:
        try:
            play_to_the_end(value)
        except Exception as error:
            raise_if_machine_fault(error)
            raise ShardError(
                f"cannot decode '{column}' to its end: {str(error)[-200:]}. Repair or replace it."
            ) from error

    def _mention(self, error: ImportError) -> None:
        first_line = str(error).partition("\n")[0]
        self._once.warn("import", f"Some members were read but not decoded: {first_line}")
