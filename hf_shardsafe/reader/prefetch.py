"""Starting the next read while the current one is consumed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from typing import TypeVar

from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session

T = TypeVar("T")


_SPANS_AHEAD = 4


def prefetched(context: Context, spans: Iterable[Iterator[T]], remote: bool) -> Iterator[T]:
    """The spans' items in order. Remote spans are opened before their turn."""
    if not remote:
        return chain.from_iterable(spans)
    return in_turn((_primed(context.session, span) for span in spans), 0 if context.lane_records else _SPANS_AHEAD)


def _primed(session: Session, items: Iterator[T]) -> Iterator[T]:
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
