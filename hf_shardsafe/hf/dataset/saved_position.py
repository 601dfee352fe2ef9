"""The state of a dataset itself, as `ds.state_dict()` and torchdata's StatefulDataLoader save it.

It belongs to one reader. Ranks that save into one `torch.distributed.checkpoint` keep one value for each key between
them, so all that may differ among them stands under a key that names the rank.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.checkpoint import legacy, state
from hf_shardsafe.checkpoint.description import describe
from hf_shardsafe.checkpoint.restoring import check_dataset
from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.errors import StateError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.indexed import UnreadIndexes, after, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Consumer, Position, expect, load_position
from hf_shardsafe.plan.padding_last import padded_last
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("epoch", "rules", "last_batch", "shuffled_for"), int),
    "seeds": list,
    "reader": dict | None,
    "position": int | str | list | None,
}
_ANY_RANK = "any rank"


def reader_of(spec: DatasetSpec, consumer: Consumer) -> dict[str, int | None]:
    """What a position depends on. Ranks of a counted dataset advance alike, so one's state serves them all."""
    alike = spec.is_counted and (consumer.num_workers == 1 or consumer.remainder != "keep")
    return {
        "rank": None if alike else spec.whole_split.rank,
        "world_size": spec.whole_split.world_size,
        "worker": consumer.worker,
        "num_workers": consumer.num_workers,
        "batch_size": consumer.batch_size,
    }


def _key(spec: DatasetSpec) -> str:
    return _ANY_RANK if spec.is_counted and spec.remainder != "keep" else f"rank {spec.whole_split.rank}"


@dataclass(frozen=True)
class SavedPosition:
    """What `ds.state_dict()` holds of one reader's place. Before the first row, there is no `reader`."""

    epoch: int
    seeds: list[int]
    reader: dict[str, int | None] | None = None
    #: The rows given, for a counted dataset. Else a dumped position.
    position: int | str | None = None
    finished: bool = False
    #: The state version that began the epoch.
    rules: int = state.STATE_VERSION
    #: If set, the epoch is split as in `plan.padding_last`, for last batches of this size.
    last_batch: int = 0
    #: The world size that the shuffle was cut for, if that is not the dataset's own.
    shuffled_for: int = 0

    def stored(self, spec: DatasetSpec, node: Node) -> State:
        return {
            **describe(node, "dataset"),
            "seeds": list(self.seeds),
            "epoch": self.epoch,
            "world_size": spec.whole_split.world_size,
            "readers": {_key(spec): json.dumps(vars(self))},
        }

    @classmethod
    def restored(cls, given: object, spec: DatasetSpec) -> tuple[SavedPosition, Node]:
        """The position in a dataset's state, and the pipeline that continues from it."""
        saved = legacy.upgraded_dataset_state(state.check_kind(given, "dataset"))
        position = cls._of_this_rank(saved, spec)
        node = legacy.under_rules(spec.node, position.rules, saved["data"])
        check_dataset(saved, node, epoch_is_over=position.finished)
        seeds, place = state.checked_seeds(position.seeds, node), None
        if not position.finished and (consumer := position._saver(spec)):
            place = legacy.upgraded_reader(saved, position.position, node.with_seeds(seeds), consumer)
        return replace(position, seeds=seeds, position=place), node

    def _saver(self, spec: DatasetSpec) -> Consumer | None:
        """The consumer that has saved the position. None if that was no worker of this rank."""
        if self.reader is None:
            return None
        with state.reading_a_state():
            worker, workers, size = (int(self.reader[name] or 0) for name in ("worker", "num_workers", "batch_size"))
        consumer = Consumer(*spec.split, worker, workers, size, spec.remainder)
        return consumer if reader_of(spec, consumer) == self.reader else None

    @classmethod
    def _of_this_rank(cls, saved: State, spec: DatasetSpec) -> SavedPosition:
        with state.reading_a_state():
            texts = saved["readers"]
            position = cls(**json.loads(texts.get(_key(spec)) or next(iter(texts.values()), "")))
            state.check_keys(vars(position), _TYPES)
        is_other_world = saved["world_size"] not in (None, spec.whole_split.world_size)
        if position.reader is None and is_other_world and _key(spec) != _ANY_RANK:
            # What a partial load of a distributed checkpoint leaves on a rank that it has no key for.
            raise reader_refusal({"world_size": saved["world_size"]}, {"world_size": spec.whole_split.world_size})
        return position

    def start(self, node: Node, context: Context, consumer: Consumer) -> Position | None:
        if self.finished:
            return None
        if isinstance(self.position, str):
            return load_position(self.position)
        if self.last_batch:
            topology = Topology(consumer.world_size, consumer.num_workers, consumer.batch_size, "pad")
            reads = padded_last(
                by_index(node).length(context.session), topology, self.last_batch, consumer.rank, consumer.worker
            )
            return UnreadIndexes(after(reads, self.position or 0))
        start = node.streamer.start(context, consumer)
        if start is None or not self.position:
            return start
        return UnreadIndexes(after(expect(UnreadIndexes, start).reads, self.position))


def reader_refusal(saved: object, current: object) -> StateError:
    fix = "A dataset's state belongs to one reader. hf_shardsafe.DataLoader resumes on any topology."
    return state.refusal("the reader", saved, current, fix)
