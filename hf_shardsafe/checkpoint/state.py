"""The keys of a saved state, and the errors for one that does not fit. docs/formats.md describes the format.

Every state of a kind has the same keys, and no list in it holds a dict. `torch.distributed.checkpoint` flattens dicts,
and only loads the keys that it finds in a fresh state.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hf_shardsafe.errors import ShardSafeError, StateError, printable
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import shard_count, sources_of
from hf_shardsafe.pipeline.streaming import damaged_state
from hf_shardsafe.plan.hashing import digest

#: What `state_dict()` returns. It comes back from a file, so nothing is known of its values.
State = dict[str, Any]

STATE_VERSION = 3

_COMMON = {"data": str, "shards": list, "steps": str, "seeds": list, "epoch": int}
_KEYS: dict[str, dict[str, type]] = {
    "loader": {**_COMMON, "order": str, "finished": bool, "history": list, "details": str, "ranks": list},
    "dataset": {**_COMMON, "world_size": int, "readers": dict},
}
_ITEMS = {"seeds": int, "shards": str}
_ALSO_TAKEN: dict[type, Any] = {list: list | tuple, dict: Mapping}


def refusal(what: str, saved: object, current: object, fix: str) -> StateError:
    return StateError(printable(f"Cannot resume: the state has {what} {saved!r}, but this run has {current!r}. {fix}"))


def data_of(node: Node) -> str:
    """The number of shards, and a digest that is the same wherever they lie."""
    return f"{shard_count(node)} shards, {digest([source.identity for source in sources_of(node)])}"


@contextmanager
def reading_a_state() -> Iterator[None]:
    """Turns what a value of the wrong form raises into the error for a damaged state."""
    try:
        yield
    except ShardSafeError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise damaged_state() from None


def check_keys(state: State, types: Mapping[str, type]) -> None:
    if missing := [name for name in types if name not in state]:
        raise StateError(f"Cannot resume: the state lacks {missing}. Pass it on as state_dict() returned it.")
    for name, kind in types.items():
        value = state[name]
        fits = isinstance(value, _ALSO_TAKEN.get(kind, kind))
        if not fits or (name in _ITEMS and not all(isinstance(item, _ITEMS[name]) for item in value)):
            raise damaged_state(f"its {name!r} is of the wrong type")


def check_kind(state: object, kind: str) -> State:
    """`state` as a dict, if it is that of a "loader" or a "dataset" in a version that this release knows."""
    if isinstance(state, Mapping) and "examples_iterable" in state:
        raise StateError(
            "Cannot resume: a stock dataset saved this state, not an hf_shardsafe one. Finish that epoch with the "
            "stock dataset, which datasets.load_dataset gives for Parquet and JSON Lines, and switch at the next."
        )
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"Cannot resume: this is not a state from the state_dict() of an hf_shardsafe {kind}.")
    if type(state["version"]) is not int or not 1 <= state["version"] <= STATE_VERSION:
        raise refusal("format version", state["version"], STATE_VERSION, "Upgrade hf_shardsafe.")
    if state.get("kind") != kind:
        raise refusal("kind", state.get("kind"), kind, "Load a state into the kind of object that saved it.")
    if state["version"] == STATE_VERSION:
        check_keys(dict(state), _KEYS[kind])
    return dict(state)


def seeds_fit(saved: Sequence[int], node: Node) -> bool:
    """Whether the saved seeds agree with all that the user has given."""
    shuffles = node.shuffles()
    differ = (shuffle.seed_is_explicit and shuffle.seed != seed for shuffle, seed in zip(shuffles, saved, strict=False))
    return len(saved) == len(shuffles) and not any(differ)


def checked_seeds(saved: Sequence[int], node: Node) -> list[int]:
    """The saved seeds, which stand in for any that the user left open."""
    if not seeds_fit(saved, node):
        raise refusal("the seeds", saved, node.seeds(), "Shuffle with the seed of the run that saved it.")
    return list(saved)
