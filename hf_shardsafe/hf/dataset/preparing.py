"""Work that the main process does once, and shares with the other ranks, before any worker reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hf_shardsafe import compat
from hf_shardsafe.distributed import job
from hf_shardsafe.hf.transforms.call import count_seeded_maps
from hf_shardsafe.hf.transforms.late_decoding import for_counting
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.rank_split import is_rank_split
from hf_shardsafe.pipeline.slice.by_row import Landmarks, RowSlice
from hf_shardsafe.pipeline.source import sources_of, wait_seconds
from hf_shardsafe.pipeline.streaming import P, dump_position, expect, load_position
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


def with_landmarks(node: Node, as_read: Node, *, even_alone: bool = False) -> Node:
    """In a process group, one rank reads each `take` of uncounted rows, so that the others can seek to their parts.

    `as_read` is the same pipeline with its cuts counted past gaps, which decides where the rows lie.
    """
    counterparts = dict(zip(_row_slices(node), _row_slices(as_read), strict=True))

    def marked(step: Node) -> Node:
        if not isinstance(step, RowSlice):
            return step.with_inputs(*map(marked, step.inputs))
        if not (_is_worth_finding(step) and (even_alone or _shared_work(step))):
            return step  # what lies below it has a lone reader
        searched = counterparts[step]
        return replace(step, found=found_by_one_rank(Landmarks, partial(_landmarks, searched), searched))

    return marked(node)


def _row_slices(node: Node) -> list[RowSlice]:
    return [step for step in node.walk() if isinstance(step, RowSlice)]


def _is_worth_finding(node: RowSlice) -> bool:
    if node.landmarks or node.end == END or node.tied_to_topology():
        return False
    if count_seeded_maps(node):  # their draws may choose other rows in each epoch, and so move the landmarks
        return False
    sizes = (min(node.end * source.row_bytes, source.stored_bytes or END) for source in sources_of(node))
    return max(sizes) <= _LONGEST_LOOK_AHEAD


def _landmarks(node: RowSlice) -> Landmarks:
    with Session() as session:
        return for_counting(node).find_landmarks(Context(session, error_budget=ErrorBudget(quiet=True)))


def found_by_one_rank(kind: type[P], search: Callable[[], P], node: Node, *settings: int) -> P:
    """The result of a search in `node`, which one rank makes for all if their pipelines are the same."""
    shared = None if any(map(is_rank_split, node.walk())) else _shared_work(node)
    if shared is None or (name := _task_name(node, kind.__name__, *settings)) is None:
        return search()
    return shared.by_one_rank(
        name,
        search,
        dump=lambda found: dump_position(found).encode(),
        load=lambda answer: expect(kind, load_position(answer.decode()) or ()),
    )


def _task_name(node: Node, *settings: object) -> str | None:
    """A name for a search that all ranks agree on. It covers the functions, in which alone two pipelines may differ."""
    functions = [value for step in node.walk() for value in vars(step).values() if callable(value)]
    try:
        code = compat.hash_value(functions)
    except Exception:  # it cannot be pickled
        return None
    return digest(*settings, [source.identity for source in sources_of(node)], node.signature(), node.seeds(), code)
