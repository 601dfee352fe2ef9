"""Comparing a state of version 1 or 2 with a pipeline. Version 2 has short digests of each shard.

They are stored as text such as "sizes:0a1b2c3d records:9f8e7d6c": four hex digits for each shard, or for each group
of neighbours in a long list. What one side does not know is left out, and is not compared.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hf_shardsafe.checkpoint.state import State, data_of, refusal
from hf_shardsafe.errors import StateError, printable, redact
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.plan.runs import even_part
from hf_shardsafe.sources.shard_files import ShardFiles
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, split_folder

_MOST_GROUPS = 256
_DIGITS = 4
_HEAD_BYTES = 1024
_TAIL_BYTES = 12 << 10  # a record that is appended within a tar's padding changes no size

_known: WeakKeyDictionary[Catalog, dict[str, str]] = WeakKeyDictionary()


def _groups(catalog: Catalog) -> list[range]:
    count = min(len(catalog.shards), _MOST_GROUPS)
    return [range(*even_part(len(catalog.shards), count, group)) for group in range(count)]


def _marks(catalog: Catalog, values: Sequence[object]) -> str:
    return "".join(digest(values[group.start : group.stop])[:_DIGITS] for group in _groups(catalog))


def _probed(catalog: Catalog, session: Session) -> list[Shard]:
    """A long list of links stays unknown, since asking would cost a request each."""
    if catalog.listed_bytes is not None or len(catalog.shards) > _MOST_GROUPS:
        return list(catalog.shards)
    return list(session.each(lambda shard: session.probe(shard, catalog.storage), catalog.shards, parallel=True))


def _names(catalog: Catalog, session: Session) -> str:
    return _marks(catalog, [shard.name for shard in catalog.shards])


def _sizes(catalog: Catalog, session: Session) -> str:
    sizes = [shard.size for shard in _probed(catalog, session)]
    return "" if None in sizes else _marks(catalog, sizes)


def _records(catalog: Catalog, session: Session) -> str:
    return _marks(catalog, catalog.counts(session).tolist())


def _ends(catalog: Catalog, session: Session) -> str:
    """Both ends of each group's first shard. A modification time would not survive a copy."""
    if catalog.remote:
        return ""
    marks = []
    for group in _groups(catalog):
        with closing(session.open(catalog.shards[group.start], catalog.storage)) as file:
            ends = file.read(0, _HEAD_BYTES) + file.read(max((file.size or 0) - _TAIL_BYTES, 0), _TAIL_BYTES)
        marks.append(hashlib.blake2b(ends).hexdigest()[:_DIGITS])
    return "".join(marks)


def _versions(catalog: Catalog, session: Session) -> str:
    """Of a long list of links, each group's first shard stands for the rest."""
    shards = _probed(catalog, session)
    if any(shard.size is None for shard in shards):
        groups = _groups(catalog)
        firsts = [shards[group.start] for group in groups]
        probed = session.each(lambda shard: session.probe(shard, catalog.storage), firsts, parallel=True)
        shards = [shard for shard, group in zip(probed, groups, strict=True) for _ in group]
    versions = [shard.version for shard in shards]
    return "" if None in versions else _marks(catalog, versions)


class _Aspect(NamedTuple):
    compute: Callable[[Catalog, Session], str]
    finding: str


def _aspects(catalog: Catalog) -> dict[str, _Aspect]:
    aspects = {
        "names": _Aspect(_names, "was not at this place in the list"),
        "sizes": _Aspect(_sizes, "has another size"),
        "ends": _Aspect(_ends, "has other content"),
    }
    if catalog.known.level != "bytes":
        aspects["records"] = _Aspect(_records, "has another number of records")
    if catalog.remote:  # an ETag only says something on the server that gave it
        place = digest(split_folder(catalog.shards[0].url)[0])[:_DIGITS]
        aspects[f"versions@{place}"] = _Aspect(_versions, "has been replaced")
    return aspects


def _computed(catalog: Catalog, name: str, aspect: _Aspect) -> str:
    known = _known.setdefault(catalog, {})
    if name not in known:
        with Session() as session:
            known[name] = aspect.compute(catalog, session)
    return known[name]


def what_changed(catalog: Catalog, saved_marks: str) -> str | None:
    """A sentence on the first shard that differs. None if none does, or if their number does."""
    saved = dict(part.partition(":")[::2] for part in saved_marks.split())
    groups = _groups(catalog)
    for name, aspect in _aspects(catalog).items():
        if len(saved.get(name, "")) != _DIGITS * len(groups) or not (now := _computed(catalog, name, aspect)):
            continue
        digits = (slice(at, at + _DIGITS) for at in range(0, len(now), _DIGITS))
        changed = [group for group, part in zip(groups, digits, strict=True) if saved[name][part] != now[part]]
        if changed:
            first, last = (redact(catalog.shards[number].url) for number in (changed[0][0], changed[0][-1]))
            which = first if len(changed[0]) == 1 else f"one of the shards from {first} to {last}"
            others = f", as do at least {len(changed) - 1} more" if len(changed) > 1 else ""
            return f"{which} {aspect.finding}{others}"
    return None


def has_these_marks(catalog: Catalog, saved_marks: str) -> bool:
    names = _computed(catalog, "names", _aspects(catalog)["names"])
    return f"names:{names}" in saved_marks.split() and what_changed(catalog, saved_marks) is None


def data_problem(state: State, node: Node) -> StateError | None:
    same_files = "A state of an earlier release needs the same files, until its epoch ends or a new state is saved."
    catalogs = [source.catalog for source in sources_of(node) if isinstance(source, ShardFiles)]
    finding = None
    if len(state.get("shards", ())) == len(catalogs) and state["data"].split()[:1] == data_of(node).split()[:1]:
        finding = next(filter(None, map(what_changed, catalogs, state["shards"])), None)
    if state["data"] != data_of(node):
        return refusal("the data", state["data"], data_of(node), f"{finding}. {same_files}" if finding else same_files)
    if finding:
        return StateError(printable(f"Cannot resume: since the state was saved, {finding}. {same_files}"))
    sizes = [catalog.listed_bytes for catalog in catalogs]
    if None not in (state.get("bytes"), *sizes) and state["bytes"] != (total := sum(filter(None, sizes))):
        return refusal("a data size of", state["bytes"], total, same_files)
    return None


def problem_with(state: State, node: Node) -> StateError | None:
    """Why the state is not one of this very pipeline, if it is not."""
    if problem := data_problem(state, node):
        return problem
    if state["steps"] == node.signature():
        return None
    fix = "Apply the same steps until its epoch ends."
    if state["steps"].count("bytes") != node.signature().count("bytes"):
        fix += ' "bytes" means that no index was used, and index="off" asks for that.'
    return refusal("the steps", state["steps"], node.signature(), fix)
