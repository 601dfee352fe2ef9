"""`token_blocks`: packing documents into blocks whose number is known ahead."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import Once, ShardError, ShardSafeError
from hf_shardsafe.formats.base import Record
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, spec_of
from hf_shardsafe.hf.transforms.decoders import decoder_of
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.scan import Measure
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffle, shuffled
from hf_shardsafe.sources.byte_range_shards import ByteRangeShards
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.sources.token_blocks import TokenBlocks


@dataclass
class _Tokens:
    decode: Decode
    column: str
    dtype: str

    def __post_init__(self) -> None:
        self._make: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decode, self.column, self.dtype)

    def __call__(self, record: Record) -> Any:
        self._make = self._make or self.decode.row_maker()
        tokens = self._make(record)[self.column]
        if tokens is None:
            return np.empty(0, self.dtype)
        tokens = np.asarray(tokens)
        if tokens.ndim != 1 or (tokens.dtype != self.dtype and not np.array_equal(tokens.astype(self.dtype), tokens)):
            cause = f"'{self.column}' is not a flat array that fits {self.dtype}. Give a wider type in features=."
            raise ShardError(cause, shard=record.shard.url, key=record.key, offset=record.offset)
        return tokens

    def count(self, record: Record) -> int:
        return len(self(record))

    def wanted(self, name: str) -> bool:
        wanted = self.decode.wanted()
        return wanted is None or wanted(name)


def token_blocks(dataset: Any, column: str, block_size: int) -> StreamingDataset:
    """Rows of exactly `block_size` tokens, cut from the documents in `column` laid end to end.

    The documents' lengths are scanned once and cached, so `len` is exact, and the blocks split, shuffle and
    resume as records do. The tokens after the last whole block are left out. No token is delivered twice in
    an epoch, unless the dataset was loaded with `remainder="pad"`.

    Args:
        dataset: A streaming dataset as loaded, or only shuffled or split.
        column: A column of flat integer arrays.
        block_size: The tokens in each row.

    Example:
        >>> blocks = hf_shardsafe.token_blocks(documents, "npy", 1024).shuffle(seed=0)
    """
    spec = spec_of(dataset, "token_blocks")
    node, decode = spec.node, decoder_of(spec.node)
    plain = all(type(step) in (IndexedShards, ByteRangeShards, Shuffle) for step in list(node.walk())[1:])
    if not plain or decode is None or decode.skips or spec.built_in != UNSPLIT:
        raise ShardSafeError(
            "token_blocks counts tokens ahead, so it needs the dataset as loaded (or only shuffled or split), "
            'with on_error="raise". Apply other steps to its result.'
        )
    element = compat.element_of((spec.features or {}).get(column))
    if not getattr(element, "dtype", "").startswith(("int", "uint")) or block_size < 1:
        raise ShardSafeError(
            f"token_blocks needs a positive block_size and a column of integer arrays, but '{column}' is "
            f"{(spec.features or {}).get(column)} and block_size is {block_size}."
        )
    features = datasets.Features({column: spec.features[column]})
    tokens = _Tokens(replace(decode, features=features, selection="chosen", target="tensors"), column, element.dtype)
    measure = Measure(f"tokens {column}", tokens.wanted, tokens.count)
    (files,) = (step for step in node.walk() if isinstance(step, ShardFiles))
    catalog = replace(files.catalog, known=IndexInfo("offsets"), measure=measure, once=Once())
    source = IndexedShards(catalog, replace(catalog.parsing, wanted=tokens.wanted))
    blocks: Node = TokenBlocks(source, column, int(block_size), tokens, element.dtype, decode.max_error_rate)
    for shuffle in node.shuffles():
        blocks = shuffled(blocks, shuffle)
    spec = replace(spec.with_features(features), asked_remainder=spec.asked_remainder or "drop", share_scan=True)
    packed: StreamingDataset = dataset.derived(spec, blocks)
    return packed
