"""Finding out whether a record decodes, for `verify` and for `repack --on-error skip`."""

from __future__ import annotations

from dataclasses import replace

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.errors import ShardError, ShardSafeError
from hf_shardsafe.formats.base import Record


class RecordChecker:
    """It has state, so each thread needs its own."""

    def __init__(self, decode: Decode) -> None:
        # A JPEG that is decoded at an eighth of its size is still read to its end.
        decode = replace(decode, target="tensors", decode_size=1, skips=True)
        self._decode_all = decode.row_maker()
        self._decode_pictures = replace(decode, target="arrow").row_maker()
        self._once = decode.once

    def problem(self, record: Record) -> ShardError | None:
        try:
            self._decode(record)
        except ShardError as error:
            return error
        except ShardSafeError as error:
            return ShardError(str(error), shard=record.shard.url, key=record.key, offset=record.offset)
        except ImportError as error:
            self._mention(error)
        return None

    def _decode(self, record: Record) -> None:
        try:
            self._decode_all(record)
        except ImportError as error:  # no library for sound or video, which must not hide a broken picture
            self._mention(error)
            self._decode_pictures(record)

    def _mention(self, error: ImportError) -> None:
        self._once.warn("import", f"Some members were read but not decoded: {error}")
