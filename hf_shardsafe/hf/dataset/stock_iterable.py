"""A recipe as the source of a stock dataset, for mixing with other formats and for uploading."""

from __future__ import annotations

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hf_shardsafe import compat
from hf_shardsafe.decode.output_format import Presentation
from hf_shardsafe.decode.tables import Encoder
from hf_shardsafe.hf.dataset.spec import Recipe
from hf_shardsafe.pipeline import compose
from hf_shardsafe.pipeline.node import Consumer, Shuffle
from hf_shardsafe.reader.context import reading

_WINDOW = 100  # the stock buffer above does the rest


class Bridge(compat.ExamplesIterable):
    def __init__(self, recipe: Recipe, parts: int) -> None:
        super().__init__()
        self._recipe, self._parts = recipe, parts

    @property
    def num_shards(self) -> int:
        return self._parts

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Bridge:
        recipe = self._recipe.bound()
        parts = max(1, len(range(index, self._parts, num_shards)))
        return Bridge(replace(recipe, node=compose.sharded(recipe.node, num_shards, index)), parts)

    def shuffle_data_sources(self, generator: Any) -> Bridge:
        shuffle = Shuffle(int(deepcopy(generator).integers(1 << 53)), _WINDOW)
        return Bridge(replace(self._recipe, node=compose.shuffled(self._recipe.node, shuffle)), self._parts)

    def rows(self, position: str) -> Iterator[tuple[Any, str]]:
        recipe = self._recipe.bound().decoded_for(Presentation("arrow" if self._recipe.features else None))
        # The stock dataset casts each row to the features, so whatever that would change is refused first.
        encoder = Encoder(recipe.features) if recipe.features else None
        with reading() as context:
            stream = recipe.node.stream(context, Consumer(), json.loads(position or "null"))
            for row in stream.rows:
                if encoder:
                    row = {name: values[0] for name, values in encoder.columns([row]).items()}
                yield row, json.dumps(stream.position())
