"""One of our datasets as the source of a stock dataset, for mixing with other formats and for uploading."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hf_shardsafe import compat
from hf_shardsafe.checkpoint import legacy
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.decode.tables import Encoder
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.node import ShuffleOptions
from hf_shardsafe.pipeline.shuffle import shuffled
from hf_shardsafe.pipeline.slice.rules import sharded
from hf_shardsafe.pipeline.streaming import dump_position
from hf_shardsafe.reader.context import reading
from hf_shardsafe.storage.stopping import closed_at_exit

_WINDOW = 100  # the stock buffer above does the rest


class StockExamplesIterable(compat.ExamplesIterable):
    def __init__(self, spec: DatasetSpec, parts: int) -> None:
        super().__init__()
        self._spec, self._parts = spec, parts

    @property
    def num_shards(self) -> int:
        return self._parts

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> StockExamplesIterable:
        spec = self._spec.bound()
        parts = max(1, len(range(index, self._parts, num_shards)))
        return StockExamplesIterable(replace(spec, node=sharded(spec.node, num_shards, index)), parts)

    def shuffle_data_sources(self, generator: Any) -> StockExamplesIterable:
        shuffle = ShuffleOptions(int(deepcopy(generator).integers(1 << 53)), _WINDOW)
        return StockExamplesIterable(replace(self._spec, node=shuffled(self._spec.node, shuffle)), self._parts)

    @closed_at_exit
    def rows(self, position: str) -> Iterator[tuple[Any, str]]:
        spec, saved = self._spec.bound(), legacy.StockPosition(position)
        spec, prefix = replace(spec, node=legacy.under_rules(spec.node, saved.rules)), saved.prefix
        node = spec.node_to_read(OutputFormat("arrow" if spec.features else None))
        # The stock dataset casts each row to the features, so whatever that would change is refused first.
        encoder = Encoder(spec.features) if spec.features else None
        with reading() as context:
            stream = node.streamer.resume(context, saved.start(node, context))
            for row in stream.rows:
                if encoder:
                    row = {name: values[0] for name, values in encoder.columns([row]).items()}
                yield row, prefix + dump_position(stream.position())
