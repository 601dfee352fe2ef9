"""Work that the main process does once, and shares with the other ranks, before any worker reads."""

from __future__ import annotations

from dataclasses import replace

from hf_shardsafe import compat
from hf_shardsafe.distributed import job
from hf_shardsafe.hf.transforms.call import count_seeded_maps
from hf_shardsafe.hf.transforms.late_decoding import for_counting
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.slice.by_row import Landmarks, RowSlice
from hf_shardsafe.pipeline.source import sources_of, wait_seconds
from hf_shardsafe.pipeline.streaming import dump_position, expect, load_position
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session

#: A longer slice would keep the job waiting for its first batch.
_LONGEST_LOOK_AHEAD = 4 << 30


def _shared_work(node: Node) -> job.SharedWork | None:
    return job.SharedWork.of_this_job(wait_seconds(node))


def share_stated_counts(node: Node, session: Session) -> None:
    for source in sources_of(node):
        source.share_counts(session, _shared_work(node) if source.level == "counts" else None)


def learn_counts_and_sizes(node: Node, *, share_scan: bool) -> None:
    with Session() as session:
        share_stated_counts(node, session)
        for source in sources_of(node):
            source.prepare(session, _shared_work(source) if share_scan else None)


def with_landmarks(node: Node) -> Node:
    """In a process group, one rank reads each `take` of uncounted rows, so that the others can seek to their parts."""
    if isinstance(node, RowSlice):  # what lies below it has a lone reader
        shared = _shared_work(node) if _is_worth_finding(node) else None
        return replace(node, found=_landmarks(node, shared)) if shared else node
    return node.with_inputs(*map(with_landmarks, node.inputs))


def _is_worth_finding(node: RowSlice) -> bool:
    if node.landmarks or node.end == END or node.tied_to_topology():
        return False
    if count_seeded_maps(node):  # their draws may choose other rows in each epoch, and so move the landmarks
        return False
    sizes = (min(node.end * source.row_bytes, source.stored_bytes or END) for source in sources_of(node))
    return max(sizes) <= _LONGEST_LOOK_AHEAD


def _landmarks(node: RowSlice, shared: job.SharedWork) -> Landmarks:
    """The slice's landmarks, from the first rank to claim the search. A rank that gets no answer searches too."""
    name = _task_name(node)
    is_mine = name is None or shared.claim(name)
    if name and not is_mine and (text := shared.collect(name)):
        return expect(Landmarks, load_position(text.decode()) or ())
    text = b""
    try:
        with Session() as session:
            found = for_counting(node).find_landmarks(Context(session, error_budget=ErrorBudget(quiet=True)))
        text = dump_position(found).encode()
    finally:
        if name and is_mine:
            shared.publish(name, text)
    return found


def _task_name(node: RowSlice) -> str | None:
    """A name for the search that all ranks agree on. It covers the functions, in which alone two slices may differ."""
    functions = [value for step in node.walk() for value in vars(step).values() if callable(value)]
    try:
        code = compat.hash_value(functions)
    except Exception:  # it cannot be pickled
        return None
    return digest("landmarks", [source.identity for source in sources_of(node)], node.signature(), node.seeds(), code)
