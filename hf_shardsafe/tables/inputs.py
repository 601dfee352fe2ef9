"""The tables that users give to `subset`, `join` and `pack`, behind one interface."""

from __future__ import annotations

import mmap
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import datasets
import pyarrow as pa
from xxhash import xxh3_128

from hf_shardsafe.decode.inference import Shape, merge, shape_of, to_feature
from hf_shardsafe.decode.tables import Encoder
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact, warn
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, spec_of
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig
from hf_shardsafe.tables.cell_types import with_types
from hf_shardsafe.tables.files import open_file, open_parquet, version_of
from hf_shardsafe.tables.text_files import KeyNamer, as_utf8, read_delimited, read_json
from hf_shardsafe.tables.values import with_exact_json

_FILE_NAME = re.compile(r"\.(parquet|pq|csv|tsv|tab|txt|jsonl?|ndjson)(?:\.(gz|bz2|zst))?$", re.IGNORECASE)
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_BATCH_BYTES = 32 << 20
_STREAM_ROWS = 256
_WORTH_MENTIONING_BYTES = 1 << 30
_TAKEN_AT_ONCE = (2 << 30) - 1


class InputTable(ABC):
    """A table that a user has given, of any kind."""

    #: For messages.
    name = "the table"
    #: Whether it is a stream of shards, whose `__url__` says where a row was read and not which record it describes.
    own_shards = False

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns, with the metadata in which `datasets` keeps its features, if the table has any."""

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]: ...

    def fingerprint(self, columns: Sequence[str] | None = None) -> str | None:
        """Names the content of some or all columns, the same in every process. None where that cannot be told."""
        columns = [name for name in self.schema.names if columns is None or name in columns]
        hasher = xxh3_128(self.schema.serialize())
        for table in self.batches(columns):
            for batch in table.to_batches():
                hasher.update(batch.serialize())
        return hasher.hexdigest()

    def read(self, columns: Sequence[str]) -> pa.Table:
        tables = list(self.batches(columns))
        return pa.concat_tables(tables) if tables else pa.Table.from_batches([], self.schema).select(columns)


def _in_batches(table: pa.Table) -> Iterator[pa.Table]:
    rows = max(1, _BATCH_BYTES * len(table) // max(table.nbytes, 1))
    return (table.slice(start, rows) for start in range(0, len(table), rows))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """A type that `datasets` has a feature for, and that holds the same values. A map becomes a list of its entries."""
    if pa.types.is_dictionary(kind):  # a categorical column of pandas
        return _plain_type(kind.value_type)
    if pa.types.is_map(kind):
        return pa.list_(pa.struct({"key": _plain_type(kind.key_type), "value": _plain_type(kind.item_type)}))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_plain_type(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    return pa.binary() if pa.types.is_fixed_size_binary(kind) or _is_uuid(kind) else kind


def _is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.uuid"


def with_plain_types(table: pa.Table) -> pa.Table:
    """The table in types that `datasets` has. A column of UUIDs becomes text, which is how keys spell them."""
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if _is_uuid(field.type):
            texts = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
            table = table.set_column(number, field.name, texts)
        elif (plain := _plain_type(field.type)) != field.type:
            table = table.set_column(number, field.name, column.cast(plain))
    return table


class MemoryTable(InputTable):
    def __init__(self, table: pa.Table) -> None:
        self._table = with_plain_types(table)

    @property
    def schema(self) -> pa.Schema:
        return self._table.schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return _in_batches(self._table.select(columns))


class DatasetTable(InputTable):
    """A `datasets.Dataset`, which may be larger than memory, and may stand for a few rows of its file."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset = dataset

    @property
    def schema(self) -> pa.Schema:
        return self._dataset.features.arrow_schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        stored = self._dataset.data.table.select(columns)
        chosen = getattr(self._dataset, "_indices", False)
        if chosen is None:
            yield from _in_batches(stored)
        elif not isinstance(chosen, bool) and stored.nbytes < _TAKEN_AT_ONCE:  # far quicker than asking the dataset
            yield from _in_batches(stored.take(chosen.column(0)))
        else:
            yield from self._dataset.select_columns(columns).with_format("arrow").iter(_STREAM_ROWS)


def _features_of(shape: Shape) -> datasets.Features:
    return with_exact_json(datasets.Features(to_feature(shape)))


class SpooledTable(InputTable):
    """Rows that are read to their end into a temporary file, since they may be larger than memory.

    Without `features`, each chunk is stored in types of its own, and takes those that hold all rows when it is read.
    """

    def __init__(self, rows: Iterable[dict[str, Any]], features: datasets.Features | None) -> None:
        shape: Shape = {}
        edges = [0]
        with tempfile.TemporaryFile() as file:
            for chunk in chunked(iter(rows), _STREAM_ROWS):
                if not features:
                    shape = merge(shape, its_shape := reduce(merge, map(shape_of, chunk)))
                table = Encoder(features or _features_of(its_shape)).table(chunk)
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                edges.append(file.tell())
            file.flush()
            stored = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if edges[-1] else b"")
        self._chunks = [stored[start:stop] for start, stop in pairwise(edges)]
        self._features = features or _features_of(shape)
        if stored.size > _WORTH_MENTIONING_BYTES:
            warn(
                f"A stream that is given as a table is read to its end by each process in each run, and this one has "
                f"{stored.size:,} bytes. Save it once with hf_shardsafe.write, and use those shards instead."
            )

    @property
    def schema(self) -> pa.Schema:
        return self._features.arrow_schema

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        features = datasets.Features({name: self._features[name] for name in columns})
        schema, encoder = features.arrow_schema, Encoder(features)
        for chunk in self._chunks:
            table = pa.ipc.open_stream(chunk).read_all()
            table = table.select([name for name in columns if name in table.column_names])
            if table.schema != schema:
                own = with_exact_json(datasets.Features.from_arrow_schema(table.schema.remove_metadata()))
                table = encoder.table(list(map(own.decode_example, table.to_pylist())) or [{}] * len(table))
            yield table


class FileTable(InputTable):
    """Files of one kind. Parquet is read in batches, and text all at once, when first needed.

    `wanted` describes the column of keys, for errors. `encoding` is for text that has no byte order mark.
    """

    def __init__(
        self,
        files: Sequence[Shard],
        session: Session,
        storage: StorageConfig,
        key_name: KeyNamer,
        wanted: str,
        encoding: str | None = None,
    ) -> None:
        self._files = [session.probe(file, storage) for file in files]
        self._session, self._storage = session, storage
        self._key_name, self._wanted, self._encoding = key_name, wanted, encoding
        self.name = redact(files[0].url) + (f" and {len(files) - 1} more" if files[1:] else "")
        kinds = {_kind_of(file) for file in files}
        if len(kinds) > 1:
            raise ShardSafeError(printable(f"{self.name} are files of several kinds. Name one kind, as in *.parquet."))
        self._kind = kinds.pop()

    def fingerprint(self, columns: Sequence[str] | None = None) -> str | None:
        described = [(file.url, file.size, version_of(file)) for file in self._files]
        return digest(described, self._encoding) if all(file.version for file in self._files) else None

    def _content(self, file: Shard) -> bytes:
        """The file's text, inflated and in UTF-8."""
        match = _FILE_NAME.search(file.name)
        codec = _CODECS.get((match[2] or "").lower()) if match else None
        with open_file(self._session, self._storage, file) as opened:
            data: bytes = opened.read()
        try:
            data = pa.input_stream(pa.py_buffer(data), codec).read() if codec else data
        except (OSError, pa.ArrowException) as error:
            cause = f"{file.url} is not a whole {codec} file ({error}). Download or write it again."
            raise ShardSafeError(printable(redact(cause))) from None
        return as_utf8(data, file.url, self._encoding)

    def _united(self, unite: Callable[..., Any], parts: Sequence[Any]) -> Any:
        try:
            return parts[0] if len(parts) == 1 else unite(parts, promote_options="permissive")
        except pa.ArrowException as error:
            raise ShardSafeError(printable(f"{self.name} differ in the type of a column: {error}.")) from None

    @cached_property
    def _text(self) -> pa.Table:
        if self._kind == "json":
            return read_json({file.url: self._content(file) for file in self._files})
        read = [read_delimited(self._content(file), file.url, self._key_name, self._wanted) for file in self._files]
        table, delimiter = self._united(pa.concat_tables, [table for table, _ in read]), read[0][1]
        values = [name for name in table.column_names if not self._key_name(name)]
        return with_types(table, values, delimiter, self.name)

    def _parquet(self, file: Shard) -> Any:
        try:
            return open_parquet(self._session, self._storage, file)
        except pa.ArrowInvalid as error:
            raise ShardSafeError(printable(redact(f"{file.url} is not a whole Parquet file: {error}"))) from None

    def _parquet_schema(self, file: Shard) -> pa.Schema:
        schema = with_plain_types(pa.Table.from_batches([], self._parquet(file).schema_arrow)).schema
        # pandas stores an index that has no name as a column.
        return pa.schema([field for field in schema if not field.name.startswith("__index_level_")], schema.metadata)

    @cached_property
    def schema(self) -> pa.Schema:
        if self._kind != "parquet":
            return self._text.schema
        schemas = self._session.each(self._parquet_schema, self._files, parallel=not self._files[0].is_local)
        return self._united(pa.unify_schemas, list(schemas))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        if self._kind != "parquet":
            yield from _in_batches(self._text.select(columns))
            return
        fields = [self.schema.field(name) for name in columns]
        for file in map(self._parquet, self._files):
            present = [name for name in columns if name in file.schema_arrow.names]
            stored = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            rows = max(1, min(1 << 18, _BATCH_BYTES * file.metadata.num_rows // max(stored, 1)))
            for stored_batch in file.iter_batches(rows, columns=present, use_threads=False):
                batch = with_plain_types(pa.Table.from_batches([stored_batch]))
                arrays = [
                    batch[field.name].cast(field.type) if field.name in present else pa.nulls(len(batch), field.type)
                    for field in fields
                ]
                yield pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _kind_of(file: Shard) -> str:
    match = _FILE_NAME.search(file.name)
    if match is None:
        raise ShardSafeError(
            printable(
                f"'{redact(file.url)}' is not named as a Parquet, JSON Lines, CSV or TSV file. "
                "For tar shards, pass the dataset that load_dataset(..., streaming=True) gives."
            )
        )
    extension = match[1].lower()
    return "parquet" if extension in ("parquet", "pq") else "json" if "json" in extension else "delimited"


def is_file_name(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_FILE_NAME.search(value)))


def _listed(patterns: Iterable[str | os.PathLike[str]], storage: StorageConfig) -> list[Shard]:
    lister, files = Lister(storage), []
    for pattern in map(os.fsdecode, patterns):
        if not os.path.isdir(pattern):
            files += lister.resolve([pattern], "")
            continue
        names = sorted(name for name in os.listdir(pattern) if is_file_name(name) and not name.startswith("."))
        # img2dataset leaves statistics in JSON beside its tables.
        names = [name for name in names if name.endswith(".parquet")] or names
        if not names:
            raise MissingFileError(printable(f"The folder '{pattern}' holds no Parquet, JSON Lines, CSV or TSV file."))
        files += lister.describe([os.path.abspath(os.path.join(pattern, name)) for name in names])
    return files


def named_like(names: Sequence[str], heading: str) -> str | None:
    """A `KeyNamer` for `names`, which lets a heading differ in case, and in spaces for underscores."""
    plain = heading.lower().replace(" ", "_")
    return heading if heading in names else next((name for name in names if name.lower() == plain), None)


def _converted(to_arrow: Callable[[Any], pa.Table], given: object) -> pa.Table:
    try:
        return to_arrow(given)
    except (pa.ArrowException, OverflowError) as error:
        fix = "Give each column one type, or pass the rows as a list of dicts, which may mix types."
        raise ShardSafeError(printable(f"Arrow cannot hold a column of the table ({error}). {fix}")) from None


def _from_stream(stream: datasets.IterableDataset, only: Sequence[str] | None) -> InputTable:
    if isinstance(stream, StreamingDataset):
        spec = spec_of(stream, "A table")
        if spec.node.is_endless:
            raise ShardSafeError("The stream that is given as a table repeats without end. Call take(n) on it first.")
        stream = stream.derived(replace(spec, split=UNSPLIT))  # any rank may need any row
    stream = stream.with_format(None)
    if only is None:
        return SpooledTable(stream, stream.features and with_exact_json(stream.features))
    known: Mapping[str, object] = stream.features or next(iter(stream), {})
    if only[0] not in known:  # which `named_by` reports, with the columns that there are
        return MemoryTable(pa.table({name: pa.nulls(0) for name in known}))
    return SpooledTable(stream.select_columns([name for name in dict.fromkeys(only) if name in known]), None)


def input_table(
    given: Any,
    on: str,
    session: Session,
    storage: StorageConfig,
    *,
    encoding: str | None = None,
    keys_only: bool = False,
) -> InputTable:
    """Whatever a user gave as a table, behind the common interface.

    `on` names the column of keys, which stays text in a CSV file. With `keys_only`, a stream is read without its other
    columns.
    """
    if isinstance(given, str | os.PathLike):
        given = [given]
    if isinstance(given, list | tuple) and given and all(isinstance(item, str | os.PathLike) for item in given):
        key_name = partial(named_like, [on, "__url__"])
        return FileTable(_listed(given, storage), session, storage, key_name, f"'{on}' (see on=)", encoding)
    if isinstance(given, datasets.Dataset):
        return DatasetTable(given)
    if isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise TypeError(f"Pick one of the splits {list(given)} as the table.")
    if isinstance(given, datasets.IterableDataset):
        table = _from_stream(given, [on, "__url__"] if keys_only else None)
        table.own_shards = isinstance(given, StreamingDataset)
        return table
    if hasattr(given, "iloc"):
        frame = _converted(partial(pa.Table.from_pandas, preserve_index=any(given.index.names)), given)
        return MemoryTable(frame.replace_schema_metadata())
    if isinstance(given, pa.Table | Mapping) or hasattr(given, "__arrow_c_stream__"):
        return MemoryTable(_converted(pa.table, given))
    if isinstance(given, Iterable):
        rows = list(given)
        if all(isinstance(row, Mapping) for row in rows):
            return SpooledTable(map(dict, rows), None)
    raise TypeError(
        f"Cannot use a {type(given).__name__} as a table. Pass Parquet, JSON Lines, CSV or TSV files, "
        "or a pandas, Arrow or datasets table."
    )
