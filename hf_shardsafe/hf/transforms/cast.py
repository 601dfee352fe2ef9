"""Changing the features of rows that other steps have already handled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature, Features, Row
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.conform import MisfitError
from hf_shardsafe.decode.convert import as_lists, converter
from hf_shardsafe.decode.images import stored_bytes
from hf_shardsafe.decode.lazy import Pending, lazy_like, resolved, stored_values
from hf_shardsafe.decode.media import MediaCodec, StoredMedia
from hf_shardsafe.decode.tables import misfit
from hf_shardsafe.errors import ShardSafeError, raise_if_machine_fault
from hf_shardsafe.hf.transforms.late_decoding import Columns, Needs, TakesLazyRows
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import Origin, origin_of, row_like
from hf_shardsafe.reader.context import Context

_RAW = (dict, str, bytes, Path, np.ndarray)


def _as_stored(value: Any) -> StoredMedia | None:
    """Media that no step has changed, as it is stored. Encoding a JPEG anew would cost quality."""
    if type(value) is Pending and value.stored and not value.is_done:
        return value.stored()  # type: ignore[no-any-return]
    data = stored_bytes(resolved(value))
    return None if data is None else {"bytes": data, "path": None}


@dataclass(frozen=True)
class Cast(RowOp, TakesLazyRows):
    """Converts only the columns whose feature changed, so that no other value passes through an encoding.

    Media is decoded when it is first read, and fails under the error policy of `decoder`, as if that had done it.
    """

    changed: dict[str, Feature]
    #: The columns that remain, or None for all.
    kept: tuple[str, ...] | None
    codec: MediaCodec
    decoder: Decode | None

    def needs(self, above: Needs) -> Needs:
        columns = above.columns if self.kept is None else Columns.only(self.kept)
        return replace(above, columns=columns, lazy=True, traced=True)

    def gives_lazy_rows(self, below: Needs) -> bool:
        return True

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        converters = {column: converter(feature, self.codec) for column, feature in self.changed.items()}
        media = {column for column, feature in self.changed.items() if compat.require_decoding(feature)}
        for row in rows:
            yield row if row is None else self._cast(row, converters, media)

    def _cast(self, row: Row, converters: dict[str, Convert], media: set[str]) -> Row:
        values = dict(stored_values(row))
        if self.kept is not None:
            values = {column: values.get(column) for column in self.kept}
        skips = self.decoder is not None and self.decoder.skips  # only whoever reads a pending value can skip its row
        for column, convert in converters.items():
            value = values.get(column)
            compute = partial(self._value, column, convert, value, origin_of(row))
            is_late = skips or column in media or type(value) is Pending
            values[column] = Pending(compute) if is_late else compute()
        return lazy_like(row, values)

    def _value(self, column: str, convert: Convert, value: Any, origin: Origin | None) -> Any:
        feature = self.changed[column]
        is_binary = "binary" in getattr(feature, "dtype", "")
        if (is_binary or isinstance(feature, compat.MEDIA)) and (stored := _as_stored(value)):
            value = stored["bytes"] if is_binary else stored
        value = resolved(value)
        try:
            value = convert(value)
        except MisfitError as error:
            if self.decoder and self.decoder.skips and origin:
                raise self.decoder.unfit(column, error, origin.shard.url, origin.key or None, origin.offset) from None
            raise misfit({}, column, error, origin.describe() if origin else "") from None
        except ShardSafeError:
            raise
        except Exception as error:
            raise_if_machine_fault(error)
            if self.decoder is None or origin is None:
                raise
            cause = (
                f"cannot decode '{column}': {type(error).__name__}: {str(error)[:200]}. "
                'To get its bytes, leave it undecoded. Or load the dataset with on_error="skip".'
            )
            raise self.decoder.damage(cause, origin.shard.url, origin.key or None, origin.offset) from error
        return value if hasattr(feature, "shape") else as_lists(value)


@dataclass(frozen=True)
class DecodeRawMedia(Cast):
    """Gives an array, a path or bytes that a function has put in a column of media the type of that column."""

    def _cast(self, row: Row, converters: dict[str, Convert], media: set[str]) -> Row:
        raw = {column: convert for column, convert in converters.items() if isinstance(dict.get(row, column), _RAW)}
        return super()._cast(row, raw, media) if raw else row


@dataclass(frozen=True)
class Unpack(RowOp):
    """Finishes the decoding that was left undone for a table format, which has since been taken off."""

    features: Features
    codec: MediaCodec

    def _with_lists(self, value: Any, feature: Feature) -> Any:
        if isinstance(feature, dict) and isinstance(value, dict):
            return {key: self._with_lists(item, feature.get(key)) for key, item in value.items()}
        if isinstance(value, list) and (element := compat.element_of(feature)) is not None:
            return [self._with_lists(item, element) for item in value]
        return value if hasattr(feature, "shape") else as_lists(value)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        for row in rows:
            if row is not None:
                row = row_like(row, self.codec.decode_within(self.features, self._with_lists(row, self.features)))
            yield row
