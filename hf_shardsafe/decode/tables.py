"""Rows as an Arrow table, with no value cast or dropped on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Features, Row
from hf_shardsafe.decode.conform import MisfitError, fitter, storage_type
from hf_shardsafe.decode.inference import merge, shape_of, to_feature
from hf_shardsafe.errors import SchemaError, printable, redact


def misfit(row: Row, column: str, cause: object, place: str = "") -> SchemaError:
    """The error for a value that does not fit its feature. `place` stands in for a missing `__url__`."""
    key = f"record '{row['__key__']}'" if "__key__" in row else ""
    where = ", ".join(filter(None, [redact(str(row.get("__url__") or place)), key, f"field '{column}'"]))
    return SchemaError(
        printable(
            f"{where}: {cause}. Pass features= with a type that holds every value (a string holds any JSON), "
            "or columns= to leave the field out. Plain streaming delivers values as they are."
        )
    )


def features_of(rows: Sequence[Row]) -> Features:
    """The narrowest features that hold the rows."""
    shape = None
    for row in rows:
        shape = merge(shape, shape_of(row))
    return datasets.Features(to_feature(shape or {}))


class Encoder:
    """Puts rows into columns of the given features. A value that would change is a SchemaError."""

    def __init__(self, features: Features) -> None:
        self._schema = features.arrow_schema
        self._names = set(features)
        self._fits = {name: fitter(feature, declared=False) for name, feature in features.items()}

    def _column(self, name: str, fit: Callable[[Any], Any], rows: Sequence[Row]) -> list[Any]:
        values = []
        for row in rows:
            try:
                values.append(fit(row.get(name)))
            except MisfitError as error:
                raise misfit(row, name, error) from None
        return values

    def columns(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        for row in rows:
            if not self._names.issuperset(row):
                raise misfit(row, next(name for name in row if name not in self._names), "it is not among the features")
        return {name: self._column(name, fit, rows) for name, fit in self._fits.items()}

    def table(self, rows: Sequence[Row]) -> pa.Table:
        arrays = []
        for field, values in zip(self._schema, self.columns(rows).values(), strict=True):
            stored = storage_type(field.type)
            try:
                arrays.append(pa.array(values, stored).cast(field.type))
            except (pa.ArrowException, UnicodeError, OverflowError) as error:
                culprit = next((row for row, value in zip(rows, values, strict=True) if _refused(value, stored)), {})
                cause = "the name or text is not UTF-8, which Arrow needs" if isinstance(error, UnicodeError) else error
                raise misfit(culprit, field.name, cause) from None
        return pa.Table.from_arrays(arrays, schema=self._schema)


def _refused(value: Any, kind: pa.DataType) -> bool:
    try:
        pa.array([value], kind)
    except (pa.ArrowException, UnicodeError, OverflowError):
        return True
    return False


def table_from(output: Any) -> pa.Table:
    """What a function returned under a table format."""
    if isinstance(output, pa.Table):
        return output
    if hasattr(output, "to_arrow"):
        return output.to_arrow()
    if hasattr(output, "iloc"):
        return pa.Table.from_pandas(output)
    raise TypeError(f"Under a table format, the function must return a table, not {type(output).__name__}.")


def rows_from(table: pa.Table) -> list[Row]:
    """Values stored as JSON text become values again. Media stays encoded, since only the metadata names it."""
    stored = datasets.Features.from_arrow_schema(table.schema.remove_metadata())
    return list(map(stored.decode_example, table.to_pylist()))


def table_maker(features: Features) -> Callable[[Sequence[Row]], pa.Table]:
    if features:
        return Encoder(features).table
    return _table_of_own_features


def _table_of_own_features(rows: Sequence[Row]) -> pa.Table:
    plain = compat.plain_objects(list(rows), only_1d_for_numpy=True, optimize_list_casting=False)
    return Encoder(features_of(plain)).table(plain)
