"""`filters=`: which rows match, and which row groups need not be fetched to tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.dataset as arrow_datasets
import pyarrow.parquet as pq

from hf_shardsafe.errors import ShardSafeError, printable, redact
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.parquet.footers import Footer

#: Stands for a row that does not match. It keeps its number, so a position means the same with any filter.
LEFT_OUT = "left out"


@dataclass(frozen=True, eq=False)
class Condition:
    expression: arrow_datasets.Expression

    @staticmethod
    def of(filters: Any) -> Condition:
        try:
            return Condition(pq.filters_to_expression(filters))
        except (ValueError, TypeError, IndexError) as error:
            cause = f"filters= must be a pyarrow expression, or a list such as [('lang', '==', 'en')]: {error}"
            raise ShardSafeError(printable(cause)) from None

    def matches(self, batch: pa.RecordBatch) -> list[bool | None]:
        found = arrow_datasets.dataset(batch).to_table({"matches": self.expression}, use_threads=False)
        matches: list[bool | None] = found["matches"].to_pylist()
        return matches

    def columns(self, footer: Footer) -> set[str]:
        """The columns that it looks at. An expression does not say, so each is left out in turn."""
        schema = footer.schema
        if cause := self._objection(schema):
            raise ShardSafeError(printable(f"{redact(footer.shard.url)}: filters= does not fit its columns: {cause}"))
        return {name for place, name in enumerate(schema.names) if self._objection(schema.remove(place))}

    def _objection(self, schema: pa.Schema) -> str:
        try:
            found = arrow_datasets.dataset(schema.empty_table()).scanner({"matches": self.expression})
        except (pa.ArrowException, TypeError) as error:
            return str(error).partition("\n")[0]
        kind = found.projected_schema.field("matches").type
        return "" if pa.types.is_boolean(kind) else f"it gives {kind}, not true or false"

    def possible_groups(self, footer: Footer) -> set[int]:
        """The row groups whose statistics allow a match."""
        fragment = arrow_datasets.ParquetFileFormat().make_fragment(pa.py_buffer(footer.stored))
        return {group.id for group in fragment.subset(self.expression).row_groups}


def _is_kept(context: Context, record: object, index: int) -> bool:
    return record is not LEFT_OUT


@dataclass(frozen=True, eq=False)
class _Matching(Filter):
    handles_rows = False  # it sees only stored records, so a cast can still go to the decoder above it


def matching(source: Node) -> Node:
    """The source without the rows that its condition leaves out."""
    return _Matching(source, _is_kept, numbering=None)
