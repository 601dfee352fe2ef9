"""Dividing the work of counting among the ranks of a job."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, TypeVar

#: A count, or any other value that JSON holds.
T = TypeVar("T")

_FILES_PER_TASK = 64


class SharedScan(Protocol):
    """Lets the ranks of a job divide work. No rank needs another to take part."""

    def claim(self, name: str) -> bool: ...

    def publish(self, name: str, value: bytes) -> None: ...

    def collect(self, name: str) -> bytes | None:
        """What the rank that claimed `name` published, or None if it failed or took too long."""


def offer(exchange: SharedScan, name: str, work: Callable[[], bytes]) -> None:
    """Do the task if no other rank has begun it. A failure is published too, so that nobody waits in vain."""
    if exchange.claim(name):
        result = b""
        try:
            result = work()
        finally:
            exchange.publish(name, result)


def shared_counts(
    exchange: SharedScan, name: str, numbers: Sequence[int], read: Callable[[Sequence[int]], Iterable[T]]
) -> dict[int, T]:
    """The counts of these shards, each read by one rank. Those that a rank failed to publish are left out."""
    tasks = {f"{name}-{at}": numbers[at : at + _FILES_PER_TASK] for at in range(0, len(numbers), _FILES_PER_TASK)}

    def packed(some: Sequence[int]) -> bytes:
        return json.dumps(list(read(some))).encode()

    for task, some in tasks.items():
        offer(exchange, task, partial(packed, some))
    counts: dict[int, T] = {}
    for task, some in tasks.items():
        counts.update(zip(some, json.loads(exchange.collect(task) or b"[]"), strict=False))
    return counts
