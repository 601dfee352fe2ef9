"""Steps that select, remove, rename or add columns. They move values about without decoding any."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.lazy import stored_values
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.transforms.late_decoding import Columns, Needs, TakesLazyRows
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import row_like
from hf_shardsafe.reader.context import Context


class ColumnOp(RowOp, TakesLazyRows):
    ignores_values = True
    reads_values = False

    @abstractmethod
    def edit(self, values: Row, index: int) -> Row:
        """The new columns. `values` is a plain dict, in which some values may be pending."""

    def columns_needed(self, above: Columns) -> Columns:
        return above

    def needs(self, above: Needs) -> Needs:
        return replace(above, columns=self.columns_needed(above.columns))

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        for index, row in enumerate(rows, first):
            if row is None or type(row) is dict:
                yield row if row is None else self.edit(row, index)
            else:
                yield row_like(row, self.edit(dict(stored_values(row)), index))


@dataclass(frozen=True)
class Select(ColumnOp):
    columns: tuple[str, ...]

    def edit(self, values: Row, index: int) -> Row:
        return {column: values[column] for column in self.columns}

    def columns_needed(self, above: Columns) -> Columns:
        return Columns.only(self.columns)

    def needs(self, above: Needs) -> Needs:
        return replace(super().needs(above), lazy=True)


@dataclass(frozen=True)
class Remove(ColumnOp):
    columns: frozenset[str]

    def edit(self, values: Row, index: int) -> Row:
        return {column: value for column, value in values.items() if column not in self.columns}

    def columns_needed(self, above: Columns) -> Columns:
        return above.without(self.columns)

    def needs(self, above: Needs) -> Needs:
        return replace(super().needs(above), lazy=True)


@dataclass(frozen=True)
class Fill(ColumnOp):
    """Gives every row these columns, with None where it has no value."""

    columns: tuple[str, ...]

    def edit(self, values: Row, index: int) -> Row:
        return {**dict.fromkeys(self.columns), **values}


@dataclass(frozen=True)
class Rename(ColumnOp):
    new_names: dict[str, str]

    def edit(self, values: Row, index: int) -> Row:
        renamed = {self.new_names.get(column, column): value for column, value in values.items()}
        if len(renamed) < len(values) or not values.keys() >= self.new_names.keys():
            raise ShardSafeError(f"Cannot rename with {self.new_names}: the row's columns are {list(values)}.")
        return renamed

    def columns_needed(self, above: Columns) -> Columns:
        used = [old for old, new in self.new_names.items() if new in above]
        return above.without(self.new_names).adding(used)


@dataclass(frozen=True)
class Add(ColumnOp):
    indexed, ignores_values = True, False
    name: str
    column: Sequence[Any]

    def edit(self, values: Row, index: int) -> Row:
        if self.name in values:
            raise ShardSafeError(f"Cannot add the column '{self.name}': it is already in the dataset.")
        return {**values, self.name: self.column[index]}
