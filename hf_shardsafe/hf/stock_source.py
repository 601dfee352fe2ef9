"""A stock streaming dataset as a source of ours."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature, Row
from hf_shardsafe.decode.lazy import LazyRow, Pending, decode_all
from hf_shardsafe.decode.media import MediaCodec, is_stored_media
from hf_shardsafe.errors import warn
from hf_shardsafe.hf.dataset.row_methods import RowMethods
from hf_shardsafe.hf.dataset.spec import DatasetSpec, seeded
from hf_shardsafe.hf.stock_tree import StockRepeat, take_apart
from hf_shardsafe.hf.transforms.decoders import DecodesValues, Target
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.origin import plain_copy
from hf_shardsafe.pipeline.repeat import Repeat
from hf_shardsafe.pipeline.shuffle import shuffled
from hf_shardsafe.reader.context import Context
from hf_shardsafe.sources.stock_shards import StockRecord, StockShards

D = TypeVar("D", bound=RowMethods)


@dataclass(frozen=True)
class StockRows(RowOp, TakesLazyRows, DecodesValues):
    """Makes rows of the records. Media is decoded only here, so that rows which wait or are passed over cost less."""

    media: dict[str, Feature]
    codec: MediaCodec
    decodes: bool = True
    asked: Needs = Needs()  # noqa: RUF009
    ignores_values = True
    reads_values = False

    def retargeted(self, target: Target) -> StockRows:
        return replace(self, decodes=target != "arrow")

    def needs(self, above: Needs) -> Needs:
        return Needs()

    def tuned(self, above: Needs, *, meets_damage: bool) -> StockRows:
        return replace(self, asked=above)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row]:
        if not self.media and not self.asked.traced:
            return (record.row for record in rows)
        return map(partial(self._row, context), rows)

    def _row(self, context: Context, record: StockRecord) -> Row:
        row = LazyRow(record.row)
        row.origin = record.part.shard, "", record.offset, context.visit
        for column, feature in self.media.items() if self.decodes else ():
            value: Any = row.get(column)
            stored = value.copy if is_stored_media(value) and value["bytes"] else None
            row[column] = Pending(partial(self.codec.decode_within, feature, value), stored, feature)
        if self.asked.lazy:
            return row
        return decode_all(row) if self.asked.traced else plain_copy(decode_all(row))


def adopted(dataset: Any, ours: type[D]) -> Any:
    """A stock streaming dataset as one of the class `ours`. Anything else is returned as it is."""
    if isinstance(dataset, RowMethods) or not isinstance(dataset, datasets.IterableDataset):
        return dataset
    stock, features = take_apart(dataset), dataset.features
    if stock.obstacles:
        warn(
            f"After {stock.obstacles[0]}, a stock dataset cannot be divided by its shards. So every reader reads "
            "all of it to find its own rows, and so does a resume. To avoid that, call hf_shardsafe.from_stock() on "
            "each dataset as it is loaded, and apply the step to the result."
        )
    media = {column: feature for column, feature in (features or {}).items() if _has_decoded_media(feature)}
    node: Node = Map(StockShards(tuple(stock.parts)), StockRows(media, MediaCodec(None, stock.token_per_repo_id)))
    for step in stock.lifted:
        if isinstance(step, StockRepeat):
            node = Repeat(node, step.times)
        else:
            node = shuffled(node, seeded(None, step.generator, step.buffer_size))
    spec = DatasetSpec(node, features, format=stock.format, token_per_repo_id=stock.token_per_repo_id)
    result = ours(spec.split_again(*stock.split), dataset.info, dataset.split)
    if dataset.epoch:
        compat.IterableDataset.set_epoch(result, dataset.epoch)
    return result


def _has_decoded_media(feature: Feature) -> bool:
    found: list[Feature] = []
    compat.visit_features(feature, found.append)
    return any(isinstance(one, compat.MEDIA) and one.decode for one in found)
