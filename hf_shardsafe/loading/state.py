"""The part of a saved position that says what it is a position in. docs/formats.md describes the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hf_shardsafe.errors import StateError, printable
from hf_shardsafe.pipeline.indexed_shards import catalogs
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.plan.hashing import digest

STATE_VERSION = 1


def refusal(what: str, saved: object, current: object, fix: str) -> StateError:
    return StateError(printable(f"Cannot resume: the state has {what} {saved!r}, but this run has {current!r}. {fix}"))


def describe(node: Node, kind: str) -> dict[str, Any]:
    sources = catalogs(node)
    sizes = [catalog.listed_bytes for catalog in sources]
    return {
        "version": STATE_VERSION,
        "kind": kind,
        "data": f"{sum(len(catalog.shards) for catalog in sources)} shards, {digest([c.identity for c in sources])}",
        "bytes": None if None in sizes else sum(filter(None, sizes)),
        "steps": node.signature(),
        "seeds": [shuffle.seed for shuffle in node.shuffles()],
    }


def check(state: Any, node: Node, kind: str, *needed: str) -> list[int]:
    """Refuse a state from elsewhere. Returns its seeds, which stand in for any that the user left open."""
    current = describe(node, kind)
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"Cannot resume: this is not a state from the state_dict() of an hf_shardsafe {kind}.")
    if state["version"] != STATE_VERSION:
        raise refusal("format version", state["version"], STATE_VERSION, "Upgrade hf_shardsafe.")
    if state.get("kind") != kind:
        raise refusal("kind", state.get("kind"), kind, "Load a state into the kind of object that saved it.")
    if missing := [name for name in (*current, *needed) if name not in state]:
        raise StateError(f"Cannot resume: the state lacks {missing}. Pass it on as state_dict() returned it.")
    same_files = "Use the same files in the same order, or start the epoch without this state."
    if state["data"] != current["data"]:
        raise refusal("the data", state["data"], current["data"], same_files)
    if None not in (state["bytes"], current["bytes"]) and state["bytes"] != current["bytes"]:
        raise refusal("a data size of", state["bytes"], current["bytes"], same_files)
    if state["steps"] != current["steps"]:
        fix = 'Apply the same steps. "bytes" means that no index was used, as with index="off".'
        raise refusal("the steps", state["steps"], current["steps"], fix)
    seeds, shuffles = list(state["seeds"]), node.shuffles()
    if len(seeds) != len(shuffles) or any(
        s.seed_is_explicit and s.seed != seed for s, seed in zip(shuffles, seeds, strict=True)
    ):
        raise refusal("the seeds", seeds, current["seeds"], "Shuffle with the seed of the run that saved it.")
    return seeds
