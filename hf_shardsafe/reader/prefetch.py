"""Starting the next reads while the current one is consumed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic, TypeVar

from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.context import Context
from hf_shardsafe.stopwatch import READ, timed, timed_reading
from hf_shardsafe.storage.session import Session

T = TypeVar("T")

_SPANS_AHEAD = 4
_TASKS_AHEAD = 32


def chain_spans(context: Context, catalog: Catalog, spans: Iterable[Iterator[T]]) -> Iterator[T]:
    """The spans' items in order. Remote spans are opened before their turn, as many as the buffers allow."""
    if not catalog.remote:
        return timed_reading(chain.from_iterable(spans))
    limits = catalog.storage.limits
    open_span_bytes = context.read_ahead(catalog.record_bytes, limits).most_bytes + catalog.record_bytes
    ahead = 0 if context.lane_records else min(_SPANS_AHEAD, context.buffer_bytes(limits) // 2 // open_span_bytes)
    if context.expected_bytes is not None:
        ahead = min(ahead, context.expected_bytes // max(catalog.typical_size, 1))
    return timed_reading(in_turn((primed(context.session, span) for span in spans), ahead))


def primed(session: Session, items: Iterator[T]) -> Iterator[T]:
    """Fetch the first item on another thread, which hides the requests that open a remote span."""
    return _after(session.pool("open").submit(lambda: list(islice(items, 1))), items)


def _after(first: Future[list[T]], items: Iterator[T]) -> Iterator[T]:
    yield from first.result()
    del first
    yield from items


def in_turn(opened: Iterable[Iterator[T]], ahead: int) -> Iterator[T]:
    """Chain iterators that begin their I/O when they are made: the first at once, then up to `ahead` more."""
    source = iter(opened)
    waiting = deque(islice(source, 1))

    def iterators() -> Iterator[Iterable[T]]:
        depth = 0
        while waiting:
            current = waiting.popleft()
            yield islice(current, 1)  # a caller that only peeks starts nothing more
            depth = min(ahead, 2 * depth + 1)
            waiting.extend(islice(source, max(depth - len(waiting), 0)))
            yield current
            if not waiting:
                waiting.extend(islice(source, 1))

    return chain.from_iterable(iterators())


@dataclass(frozen=True)
class Task(Generic[T]):
    """Work for another thread, and the bytes that it holds until its result is handed out."""

    size: int
    run: Callable[[], T]


def run_ahead(pool: Executor, tasks: Iterable[Task[T]], budget: int) -> Iterator[T]:
    """The tasks' results in order. Tasks start before their turn while their sizes stay within `budget`.

    The first runs alone, so a caller that only peeks starts nothing more.
    """
    running: deque[tuple[int, Future[T]]] = deque()
    held, depth = 0, 1

    def oldest() -> T:
        nonlocal held, depth
        size, future = running.popleft()
        held, depth = held - size, min(2 * depth, _TASKS_AHEAD)
        return timed(READ, future.result)

    try:
        for task in tasks:
            while running and held + task.size > budget:
                yield oldest()
            running.append((task.size, pool.submit(task.run)))
            held += task.size
            if len(running) >= depth:
                yield oldest()
        while running:
            yield oldest()
    finally:
        for _, future in running:
            future.cancel()


def collect(items: Iterator[T], count: int | None = None) -> Iterator[T]:
    """Read `count` items, or all, right now. An error is kept for its turn, after the items that came before it."""
    found: list[T] = []
    try:
        for item in islice(items, count):
            found.append(item)  # one by one, since `list` would drop them at an error
    except Exception as error:
        return chain(found, _raising(error))
    return iter(found)


def _raising(error: Exception) -> Iterator[T]:
    raise error
    yield
