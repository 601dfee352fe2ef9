"""Reading the keys and the small fields of shards into Arrow tables."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.decode.convert import SCALAR_DECODERS, decoder_for
from hf_shardsafe.decode.inference import Shape
from hf_shardsafe.decode.members import DECODERS, content_type, load_json
from hf_shardsafe.decode.tar_rows import DecodeTar, column_of
from hf_shardsafe.errors import Once, ShardError, ShardSafeError, printable
from hf_shardsafe.formats.base import Batch, CorruptRecord, Record, no_field
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.by_index import read_shard, read_span
from hf_shardsafe.reader.context import Context, reading
from hf_shardsafe.tables.scanning import on_each_shard
from hf_shardsafe.tables.values import infer_array

SIZE_SUFFIX = "_bytes"
#: A column of each piece, False for a record that `on_error="skip"` passes over.
SOUND = "__sound__"
_SMALL_DECODERS = (bytes.decode, int, load_json, *SCALAR_DECODERS)
_PIECE_ROWS = 1 << 16
_PIECE_BYTES = 16 << 20
_MOST_COLUMNS = 1024


@dataclass(frozen=True)
class SmallFields:
    """Says which fields go into the table as values: JSON, text and labels, as the stream's `decode` reads them."""

    decode: DecodeTar

    def _decoders(self, name: str) -> tuple[object, object]:
        """The field's decoder in this stream, and the one that its extension has by default."""
        decode, extension = self.decode, content_type(name)[0]
        decoder = decode.decoders.get(name) or decode.decoders.get(extension)
        column = name if name in decode.features else column_of(name)
        if column in decode.declared:
            feature = decode.features.get(column)
            decoder = decoder_for(feature, decoder)
            if decoder is None and "string" in getattr(feature, "dtype", ""):
                decoder = bytes.decode
        return decoder, DECODERS.get(extension)

    def __call__(self, name: str) -> bool:
        return self._decoders(name)[0] in _SMALL_DECODERS and self.is_delivered(name)

    def is_delivered(self, name: str) -> bool:
        decode = self.decode
        return not decode.selection or name in decode.features or column_of(name) in decode.features

    @cached_property
    def unusual(self) -> dict[str, str]:
        """The small fields whose bytes mean something else in this stream than by default, such as `007` as text."""
        found = {}
        for name, feature in self.decode.features.items():
            decoder, usual = self._decoders(name)
            as_number = usual is int and (
                isinstance(feature, datasets.ClassLabel) or "int" in getattr(feature, "dtype", "")
            )
            is_small = decoder in _SMALL_DECODERS or usual in _SMALL_DECODERS
            if name not in ORIGIN_COLUMNS and is_small and decoder is not usual and not as_number:
                found[name] = getattr(decoder, "__name__", "bytes")
        return found

    @cached_property
    def identity(self) -> object:
        """All that shapes the table, apart from the shards."""
        decode = self.decode
        kept = [name for name in decode.features if decode.selection or name in decode.declared]
        declared = {name: decode.features[name] for name in kept if name in decode.declared and self(name)}
        return [kept, bool(decode.selection), repr(declared), self.unusual, compat.LOWER_CASE_FIELDS, bool(compat.Json)]


class Piece(NamedTuple):
    """Some neighbouring records' rows, in a file. `shapes` is for the columns besides `__key__` and `SOUND`."""

    path: Path
    shapes: dict[str, Shape]
    records: int

    def read(self) -> pa.Table:
        with pa.OSFile(str(self.path)) as file:
            return pa.ipc.open_stream(file).read_all()


def key_array(keys: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(keys, pa.string())
    except UnicodeError:
        return pa.array([key and table_key(key) for key in keys], pa.string())


def table_key(key: str) -> str:
    """The key as a table holds it. Arrow takes only UTF-8, so other bytes are spelled out, as in `caf\\xe9`."""
    return key if key.isascii() else os.fsencode(key).decode("utf-8", "backslashreplace")


@dataclass
class _Rows:
    """The rows of the next piece."""

    keys: list[str | None] = field(default_factory=list)
    #: None for a record that is skipped.
    values: list[dict[str, Any] | None] = field(default_factory=list)
    size: int = 0

    def saved(self, path: Path) -> Piece:
        columns, shapes = {"__key__": key_array(self.keys)}, {}
        if self.values:
            columns[SOUND] = pa.array([row is not None for row in self.values])
            names = dict.fromkeys(chain.from_iterable(filter(None, self.values)))
            if len(names) > _MOST_COLUMNS:
                raise ShardSafeError(
                    f"The records have over {_MOST_COLUMNS} different fields. If the names of files have dots, "
                    'pass key_split="last" (--key-split last); else choose fields with columns=.'
                )
            for name in names:
                columns[name], shapes[name] = infer_array([row.get(name) if row else None for row in self.values])
        table = pa.table(columns)
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
        return Piece(path, shapes, len(table))


class _Layout(NamedTuple):
    """For records with the same fields: which of them are small, and the columns of all that go into the table."""

    is_small: list[bool]
    small_fields: tuple[str, ...]
    small_columns: list[str]
    size_columns: list[tuple[int, str]]


class _ValueReader:
    def __init__(self, small: SmallFields) -> None:
        self._small = small
        once = Once()
        once.first("late")  # the table takes in every field
        once.first("dots")  # a record's small fields alone say nothing of its layout
        decode = replace(small.decode, unused=frozenset(), target="python", row_kind="plain", once=once)
        self._make_row = decode.row_maker()
        self._layouts: dict[tuple[str, ...], _Layout] = {}

    def _layout(self, fields: tuple[str, ...]) -> _Layout:
        features = self._small.decode.features
        columns = [name if name in features else column_of(name, fields) for name in fields]
        is_small = [self._small(name) and name not in ORIGIN_COLUMNS for name in fields]
        sized = [
            (member, columns[member] + SIZE_SUFFIX)
            for member, name in enumerate(fields)
            if not self._small(name) and self._small.is_delivered(name)
        ]
        small_columns = list(compress(columns, is_small))
        if clash := next((name for _, name in sized if name in small_columns), None):
            raise ShardSafeError(printable(f"The field '{clash}' has the name of a size. Leave it out with columns=."))
        if len(self._layouts) > _MOST_COLUMNS:
            self._layouts.clear()
        layout = self._layouts[fields] = _Layout(is_small, tuple(compress(fields, is_small)), small_columns, sized)
        return layout

    def add(self, record: Record, rows: _Rows) -> None:
        key, fields, payloads, offset, shard = record
        layout = self._layouts.get(fields) or self._layout(fields)
        small_payloads = list(compress(payloads, layout.is_small))
        try:
            row = (
                self._make_row(Record(key, layout.small_fields, small_payloads, offset, shard))
                if small_payloads
                else {}
            )
        except ShardError:
            if not self._small.decode.skips:
                raise
            rows.values.append(None)
            return
        values = {column: row[column] for column in layout.small_columns}
        for member, column in layout.size_columns:
            values[column] = payloads[member]
        rows.values.append(values)
        rows.size += sum(map(len, small_payloads))


@dataclass(frozen=True)
class Scanner:
    """Reads shards into pieces in `folder`, with a row for each position. With no `small`, only keys are read."""

    catalog: Catalog
    small: SmallFields | None
    folder: Path

    def _batches(self, context: Context, number: int) -> Iterator[Batch]:
        catalog = self.catalog
        parsing = replace(catalog.parsing, wanted=self.small or no_field, sizes=self.small is not None)
        if not parsing.skip:
            return read_shard(context, catalog, number, parsing)
        # Only the index knows how many positions a damaged stretch holds.
        total = catalog.entry(context.session, number).records
        return read_span(context, catalog, number, 0, total, total, parsing) if total else iter(())

    def __call__(self, number: int) -> list[Piece]:
        reader = self.small and _ValueReader(self.small)
        pieces: list[Piece] = []
        rows = _Rows()
        with reading() as context:
            for batch in self._batches(context, number):
                rows.keys += [None if isinstance(item, CorruptRecord) else item.key for item in batch]
                for item in batch if reader else ():
                    if isinstance(item, CorruptRecord):
                        rows.values.append(None)
                    elif reader:
                        reader.add(item, rows)
                if len(rows.keys) >= _PIECE_ROWS or rows.size >= _PIECE_BYTES:
                    pieces.append(rows.saved(self.folder / f"{number}-{len(pieces)}.arrow"))
                    rows = _Rows()
        if rows.keys:
            pieces.append(rows.saved(self.folder / f"{number}-{len(pieces)}.arrow"))
        return pieces

    def scan(self, numbers: Sequence[int], jobs: int | None = None) -> dict[int, list[Piece]]:
        what = "Reading the metadata" if self.small else "Reading the keys"
        return on_each_shard(self, self.catalog, numbers, what, jobs)
