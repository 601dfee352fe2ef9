"""The one door for states of earlier versions. Nothing outside this package knows their forms or their rules.

These functions give the parts of a state in today's form. Its `rules` still name the version that began the epoch, and
`under_rules` rewrites a pipeline to finish that epoch as it was begun.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_shardsafe.checkpoint.description import SavedPipeline
from hf_shardsafe.checkpoint.legacy import positions_1
from hf_shardsafe.checkpoint.legacy.marks_2 import problem_with as problem_with
from hf_shardsafe.checkpoint.legacy.rules_1 import with_steps_of_version_1
from hf_shardsafe.checkpoint.legacy.rules_2 import upgraded_position, with_steps_of_version_2
from hf_shardsafe.checkpoint.legacy.shards_1 import with_shards_of_version_1
from hf_shardsafe.checkpoint.legacy.steps_2 import skeleton_of_version_2
from hf_shardsafe.checkpoint.progress import RankProgress, from_words, to_words
from hf_shardsafe.checkpoint.state import STATE_VERSION, State, check_keys, reading_a_state
from hf_shardsafe.errors import StateError
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Consumer, Position, damaged_state, dump_position, load_position
from hf_shardsafe.reader.context import Context, reading

_COMMON_1 = {"data": str, "bytes": object, "steps": str, "seeds": list, "epoch": int}
_COMMON_2 = {"data": str, "shards": list, "steps": str, "seeds": list, "epoch": int}
_LOADER = {"order": str, "finished": bool, "history": list, "ranks": list}
_KEYS: dict[tuple[int, str], Mapping[str, type]] = {
    (1, "loader"): {**_COMMON_1, **_LOADER},
    (2, "loader"): {**_COMMON_2, **_LOADER, "details": str},
    (1, "dataset"): {**_COMMON_1, "reader": object, "position": object},
    (2, "dataset"): {**_COMMON_2, "world_size": int, "readers": dict},
}


def under_rules(node: Node, rules: int, data: str | None = None) -> Node:
    """The pipeline as it must be to finish an epoch that a state of version `rules` has begun on this `data`."""
    if rules <= 2:
        node = with_steps_of_version_2(node)
    if rules == 1:
        node = with_steps_of_version_1(node if data is None else with_shards_of_version_1(node, data))
    return node


def rules_of_loader(state: State) -> int:
    """The version whose rules the epoch of a loader's state follows."""
    if state["version"] == 1:
        return 1
    with reading_a_state():
        rules = int(from_words(state["details"]).get("rules") or state["version"])
    return STATE_VERSION if rules == 2 and not state["history"] else rules


def with_todays_progress(state: State) -> State:
    """A loader's state with its `history` and `details` in today's form. Its `ranks` are left for `upgraded_ranks`."""
    if state["version"] == STATE_VERSION:
        return state
    check_keys(state, _KEYS[state["version"], "loader"])
    if state["version"] == 2:
        return {**state, "ranks": []}
    with reading_a_state():
        return {**state, "history": [to_words(dict(stage)) for stage in state["history"]], "details": "", "ranks": []}


def forbids_changes(rules: int) -> bool:
    """Whether an epoch under these rules can only be finished by the very pipeline that began it."""
    return rules == 1


def saved_pipeline(state: State, rules: int, node: Node, saved: SavedPipeline | None) -> SavedPipeline:
    """The pipeline of a loader's state, for a resume after a change. `saved` is that of a state of today's version."""
    if forbids_changes(rules):
        problem = None if saved else problem_with(state, node)
        raise problem or StateError(
            "Cannot resume: nothing may change within an epoch that a state of version 1 began."
        )
    if saved:
        return saved
    with reading_a_state():
        skeleton = skeleton_of_version_2(state, node)
    if skeleton is None:
        raise problem_with(state, node) or damaged_state()
    return SavedPipeline(None, skeleton, skeleton)


def upgraded_ranks(state: State, node: Node) -> list[str | None]:
    """The positions in a loader's state. `node` must have been checked against the state, and have its seeds."""
    if state["version"] == 1:
        return positions_1.migrated_ranks(state, node)
    if state["version"] == STATE_VERSION:
        return list(state["ranks"])
    with reading_a_state():
        has_moved = len(state["history"]) > 1 or "redistributions" in state["details"]
        # Version 2 did not count it when a lone rank's workers took over each other's rows.
        has_moved = has_moved or (len(state["ranks"]) == 1 and RankProgress.workers_in(state["ranks"][0]) > 1)
        return [text and _upgraded_rank(text, has_moved) for text in state["ranks"]]


def _upgraded_rank(text: str, has_moved: bool) -> str:
    head, *workers = text.split("\n")
    progress = RankProgress(tuple(upgraded_position(one, has_moved=has_moved) for one in workers), **json.loads(head))
    pads_from = progress.pads_from and dump_position(upgraded_position(progress.pads_from, has_moved=True))
    return progress._replace(pads_from=pads_from).dump()


def upgraded_dataset_state(state: State) -> State:
    """A dataset's state with today's keys. The position in each reader's entry is left for `upgraded_reader`."""
    if state["version"] == STATE_VERSION:
        return state
    check_keys(state, _KEYS[state["version"], "dataset"])
    with reading_a_state():
        if state["version"] == 1:
            entries = {"": {name: state[name] for name in ("epoch", "seeds", "reader", "position")} | {"rules": 1}}
        else:
            entries = {key: json.loads(text) for key, text in state["readers"].items()}
        for entry in entries.values():
            if entry["rules"] == 1:
                entry["shuffled_for"] = 1
            elif entry["reader"] is None:
                entry["rules"] = STATE_VERSION
    return {"world_size": None, **state, "readers": {key: json.dumps(entry) for key, entry in entries.items()}}


def upgraded_reader(state: State, position: Any, node: Node, consumer: Consumer) -> int | str | None:
    """The position in a dataset's state, which `consumer` has saved."""
    if isinstance(position, list):
        if node.is_indexed and node.is_dense:
            return int(position[0])
        with reading(state["epoch"]) as context:
            return dump_position(positions_1.migrated(node, context, consumer, position))
    if isinstance(position, str) and state["version"] < STATE_VERSION:
        return dump_position(upgraded_position(position, has_moved=False))
    return position  # type: ignore[no-any-return]


class StockPosition(NamedTuple):
    """The text that a stock dataset saves for one of ours inside it: "rules=1/3 " and a dumped position, say.

    The first number is the version that began the epoch, and the second the one that wrote the position.
    """

    text: str

    @property
    def rules(self) -> int:
        if self.text.startswith("rules="):
            return int(self.text[len("rules=")])
        return STATE_VERSION if not self.text else 1 if self.text.startswith("[") else 2

    @property
    def prefix(self) -> str:
        """What goes before each later position of the epoch."""
        return f"rules={self.rules}/{STATE_VERSION} "

    def start(self, node: Node, context: Context) -> Position | None:
        if not self.text:
            return node.streamer.start(context, Consumer())
        if self.text.startswith(self.prefix):
            return load_position(self.text.removeprefix(self.prefix))
        if self.text.startswith("["):
            return positions_1.migrated(node, context, Consumer(), json.loads(self.text))
        return upgraded_position(self.text.removeprefix("rules=1 "), has_moved=False)
