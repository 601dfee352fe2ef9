"""The state of a dataset itself, as `ds.state_dict()` and torchdata's StatefulDataLoader save it.

It belongs to one reader. Ranks that save into one `torch.distributed.checkpoint` keep one value for each key between
them, so all that may differ among them stands under a key that names the rank.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from hf_shardsafe.checkpoint import state
from hf_shardsafe.checkpoint.legacy.positions_1 import migrated
from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.errors import StateError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.indexed import UnreadIndexes, after, by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Consumer, Position, damaged_state, expect, load_position
from hf_shardsafe.plan.padding_last import padded_last
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context

_FIELDS = {1: ("epoch", "reader", "position"), 2: ("epoch", "world_size", "readers")}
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
    """Before the first row, there is no `reader`."""

    epoch: int
    seeds: list[int]
    reader: dict[str, int | None] | None = None
    #: The rows given, for a counted dataset. Else a dumped position, or the lists of a version 1 state.
    position: int | str | list[Any] | None = None
    finished: bool = False
    #: The state version that began the epoch.
    rules: int = state.STATE_VERSION
    #: If set, the epoch is split as in `plan.padding_last`, for last batches of this size.
    last_batch: int = 0

    def stored(self, spec: DatasetSpec, node: Node) -> State:
        return {
            **state.describe(node, "dataset"),
            "seeds": list(self.seeds),
            "epoch": self.epoch,
            "world_size": spec.whole_split.world_size,
            "readers": {_key(spec): json.dumps(vars(self))},
        }

    @classmethod
    def restored(cls, given: object, spec: DatasetSpec) -> tuple[SavedPosition, Node]:
        """Also gives the pipeline that continues it."""
        saved = state.check_kind(given, "dataset", _FIELDS)
        if saved["version"] == 1:
            position = cls(saved["epoch"], saved["seeds"], saved["reader"], saved["position"], rules=1)
        else:
            position = cls._of_this_rank(saved, spec)
        node = state.as_version_1_read_it(spec.node, saved) if position.rules == 1 else spec.node
        state.check_pipeline(saved, node, epoch_is_over=position.finished)
        return replace(position, seeds=state.checked_seeds(position.seeds, node)), node

    @classmethod
    def _of_this_rank(cls, saved: State, spec: DatasetSpec) -> SavedPosition:
        try:
            texts = saved["readers"]
            position = cls(**json.loads(texts.get(_key(spec)) or next(iter(texts.values()))))
        except (ValueError, TypeError, AttributeError, StopIteration):
            raise damaged_state() from None
        if position.reader is None and saved["world_size"] != spec.whole_split.world_size and _key(spec) != _ANY_RANK:
            # What a partial load of a distributed checkpoint leaves on a rank that it has no key for.
            raise reader_refusal({"world_size": saved["world_size"]}, {"world_size": spec.whole_split.world_size})
        return position

    def start(self, node: Node, context: Context, consumer: Consumer) -> Position | None:
        if self.finished:
            return None
        if isinstance(self.position, str):
            return load_position(self.position)
        if isinstance(self.position, list):
            return migrated(node, context, consumer, self.position)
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
