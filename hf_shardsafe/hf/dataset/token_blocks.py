"""`token_blocks`: packing documents into blocks, counted ahead where that is cheap, and else on the fly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature, Row
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.json_rows import DecodeJson
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import Once, ShardError, ShardSafeError, printable
from hf_shardsafe.formats.base import Record
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, any_stream, spec_of
from hf_shardsafe.hf.transforms.call import name_place, place_of
from hf_shardsafe.hf.transforms.decoders import decoder_of
from hf_shardsafe.hf.transforms.late_decoding import Columns, Needs, TakesLazyRows
from hf_shardsafe.index.discovery import IndexInfo, may_scan
from hf_shardsafe.index.scan import Measure
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle, shuffled
from hf_shardsafe.pipeline.token_packing import POSITION_IDS, BlockShape, PackedTokens, Tokens
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.token_blocks import TokenBlocks


def token_blocks(dataset: Any, column: str, block_size: int, positions: bool = False) -> StreamingDataset:
    """Rows of exactly `block_size` tokens, cut from the documents in `column` laid end to end.

    Each reader packs its own documents, and leaves out what follows its last whole block. A resume is exact to the
    token, on any topology and with any block size. Arrays in tars or TFRecord files within the scan limits are counted
    ahead instead: their blocks have a `len`, and split, shuffle and resume as records do.

    Args:
        dataset: Any streaming dataset, such as text after a tokenizing `map`. Its other columns are dropped.
        column: A column of flat integer lists or arrays. Add any separator to the documents before.
        block_size: The tokens in each row.
        positions: Add `position_ids`, which count from 0 again at each document and at each block.

    Example:
        >>> blocks = hf_shardsafe.token_blocks(texts.shuffle(seed=0).map(tokenize), "input_ids", 4096)
    """
    dataset = any_stream(dataset, "token_blocks")
    spec = spec_of(dataset, "token_blocks")
    if not isinstance(block_size, Integral) or block_size < 1:
        raise ShardSafeError(f"block_size must be a positive integer, not {block_size!r}.")
    if positions and column == POSITION_IDS:
        raise ShardSafeError(f"positions=True adds the column '{POSITION_IDS}', so rename the column of tokens.")
    feature = _feature_of_tokens(spec, column)
    shape = BlockShape(column, int(block_size), compat.element_of(feature).dtype, positions)
    if files := _files_to_count(spec, column):
        node = _counted_blocks(spec.node, files, shape, feature)
        spec = replace(spec, asked_remainder=spec.asked_remainder or "drop", share_scan=True)
    else:
        documents = spec.for_step(OutputFormat("numpy")).node  # or stored arrays would become lists on the way
        node = PackedTokens(Map(documents, AsTokens(shape)), shape)
    features = datasets.Features({column: feature})
    if positions:
        features[POSITION_IDS] = compat.list_of(datasets.Value("int64"))
    packed: StreamingDataset = dataset.derived(replace(spec.with_features(features), media_encoded=False), node)
    return packed


def _holds_integers(feature: Feature) -> bool:
    return str(getattr(compat.element_of(feature), "dtype", "")).startswith(("int", "uint"))


def _feature_of_tokens(spec: DatasetSpec, column: str) -> Feature:
    """The blocks keep the type of the documents. Where that is unknown, it is int64."""
    feature = spec.features and spec.features.get(column)
    if spec.features and feature is None:
        raise _no_column(column, list(spec.features))
    if _holds_integers(feature):
        return compat.list_of(compat.element_of(feature))
    if feature and datasets.Value("null") not in (feature, compat.element_of(feature)):
        raise ShardSafeError(
            printable(f"token_blocks needs integer arrays, but '{column}' is {feature}. Tokenize it with a map first.")
        )
    return compat.list_of(datasets.Value("int64"))


def _no_column(column: str, columns: list[str]) -> ShardSafeError:
    return ShardSafeError(printable(f"token_blocks finds no column {column!r} among {columns}."))


def _as_tokens(value: Any, shape: BlockShape) -> Tokens:
    """A document as a flat array. One that is missing is empty."""
    with suppress(ValueError):  # the lists differ in length
        tokens = np.asarray(() if value is None else value)
        is_flat_integers = tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size)
        if is_flat_integers and (tokens.dtype == shape.dtype or np.array_equal(tokens.astype(shape.dtype), tokens)):
            return tokens
    raise ShardSafeError(
        printable(
            f"'{shape.column}' is not a flat array that fits {shape.dtype}. Give each row one list of integers, and "
            "for large ones a wider type in features=."
        )
    )


@dataclass(frozen=True)
class AsTokens(RowOp, TakesLazyRows):
    """Leaves only the tokens of each row, for `PackedTokens`."""

    shape: BlockShape

    def needs(self, above: Needs) -> Needs:
        return Needs(Columns.only([self.shape.column]), traced=True)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        column = self.shape.column
        for row in rows:
            try:
                if row is not None and column not in row:
                    raise _no_column(column, list(row))
                document = row and {column: _as_tokens(row[column], self.shape)}
            except ShardSafeError as error:
                name_place(error, place_of(row))
                raise
            yield document


# Stored arrays, counted ahead.


def _files_to_count(spec: DatasetSpec, column: str) -> ShardFiles | None:
    """The source, if the dataset is as it was loaded, and reading all of it first is allowed."""
    decode, below = decoder_of(spec.node), list(spec.node.walk())[1:]
    is_as_loaded = all(type(step) in (IndexedShards, ByteRangeShards, Shuffle) for step in below)
    if isinstance(decode, DecodeJson):  # counting would parse all of the text, and lists are no stored arrays
        return None
    if decode is None or decode.skips or not is_as_loaded or spec.built_in != UNSPLIT:
        return None
    (files,) = (step for step in below if isinstance(step, ShardFiles))
    size = sum(map(files.shard_bytes, range(len(files.shards))))
    is_small = may_scan(size, files.limits, remote=files.is_remote, compressed=files.is_compressed)
    return files if _holds_integers((spec.features or {}).get(column)) and (is_small or spec.share_scan) else None


@dataclass
class _StoredTokens:
    """Decodes the tokens of a record, and nothing else of it."""

    decode: Decode
    shape: BlockShape

    def __post_init__(self) -> None:
        self._make: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decode, self.shape)

    def __call__(self, record: Record) -> Tokens:
        self._make = self._make or self.decode.row_maker()
        value = self._make(record)[self.shape.column]
        try:
            return _as_tokens(value, self.shape)
        except ShardSafeError as error:
            raise ShardError(str(error), shard=record.shard.url, key=record.key, offset=record.offset) from None

    def count(self, record: Record) -> int:
        return len(self(record))

    def wanted(self, name: str) -> bool:
        wanted = self.decode.wanted()
        return wanted is None or wanted(name)


def _counted_blocks(loaded: Node, files: ShardFiles, shape: BlockShape, feature: Feature) -> Node:
    decode = decoder_of(loaded)
    assert decode is not None
    features = datasets.Features({shape.column: feature})
    tokens = _StoredTokens(replace(decode, features=features, selection="chosen", target="tensors"), shape)
    measure = Measure(f"tokens {shape.column}", tokens.wanted, tokens.count)
    catalog = replace(files.catalog, known=IndexInfo("offsets"), measure=measure, once=Once())
    source = IndexedShards(catalog, replace(catalog.parsing, wanted=tokens.wanted))
    blocks: Node = TokenBlocks(source, shape, tokens, decode.max_error_rate)
    for shuffle in loaded.shuffles():
        blocks = shuffled(blocks, shuffle)
    return blocks
