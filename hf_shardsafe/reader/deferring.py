"""Leaving large payloads unread until their turn in a shuffle, or until a filter has kept their record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import TypeVar

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import CorruptRecord, Item, ParseOptions, Record
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.prefetch import Task, run_ahead
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

T = TypeVar("T")

_SAVED_BY_A_WAIT = 1 << 20
_FEWEST_TO_JUDGE = 16
_MOST_REMEMBERED = 4096


def fetch_range(session: Session, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes:
    """Bytes that a parser has found to be in the shard. Raises if the shard has become too short for them."""
    if shard.is_local:
        with closing(session.open(shard, storage)) as file:
            data = file.read(start, stop - start)
            file.check()
    else:
        data = session.read(shard, storage, start, stop)
    if len(data) < stop - start:
        raise shard.changed("size", f"{stop:,} or more", start + len(data))
    return data


def already_fetched(offset: int, data: bytes) -> Deferred:
    return Deferred(offset, len(data), lambda start, stop: data[start - offset : stop - offset])


def deferred_in(item: Item) -> dict[int, Deferred]:
    """A record's deferred payloads, by their place among all of them."""
    if isinstance(item, CorruptRecord):
        return {}
    return {place: payload for place, payload in enumerate(item.payloads) if type(payload) is Deferred}


def fetch_deferred(context: Context, catalog: Catalog, parsing: ParseOptions, items: list[Item]) -> Iterator[Item]:
    """Hand out a window's records with their payloads, which are fetched shortly before their turn.

    `context` is the lanes' context. `items` is emptied along the way, so that what was handed out can be freed.
    """
    window = context.window
    if window is not None:
        window.held, window.spill = 0, None
    if window is None or not window.defers:
        return drained(items)
    tasks = (_completion(item, catalog, parsing) for item in drained(items))
    if not catalog.remote:
        return (task.run() for task in tasks)
    return run_ahead(context.session.pool("records"), tasks, window.room(catalog.storage.limits) // 4)


def drained(items: list[T]) -> Iterator[T]:
    """The items in order. Each leaves the list as it is given."""
    items.reverse()
    return map(list.pop, repeat(items, len(items)))


def _completion(item: Item, catalog: Catalog, parsing: ParseOptions) -> Task[Item]:
    due = deferred_in(item)
    if isinstance(item, Record) and parsing.deferred and not catalog.remote:  # the decoder reads those it needs
        due = {place: payload for place, payload in due.items() if not parsing.deferred(item.fields[place])}
    return Task(sum(payload.size for payload in due.values()), partial(_completed, item, due, parsing))


def _completed(item: Item, due: dict[int, Deferred], parsing: ParseOptions) -> Item:
    if not due or isinstance(item, CorruptRecord):
        return item
    try:
        payloads = [due[place].read() if place in due else payload for place, payload in enumerate(item.payloads)]
    except ShardError as error:
        if not parsing.skip:
            raise
        return CorruptRecord(item.offset, error)
    return item._replace(payloads=payloads)


@dataclass
class FilterUse:
    """Counts how many of the remote payloads that wait for a filter are read after all.

    Each such read is a wait for the server, so for a filter that keeps most records it is quicker to fetch them all
    ahead.
    """

    offered: int = 0
    offered_bytes: int = 0
    reads: int = 0

    @staticmethod
    def of(context: Context, catalog: Catalog) -> FilterUse:
        return context.session.once((catalog, "filter use"), FilterUse)

    @property
    def waiting_pays(self) -> bool:
        if self.offered < _FEWEST_TO_JUDGE:
            return True
        saved = self.offered_bytes * (self.offered - self.reads) // self.offered
        return saved >= _SAVED_BY_A_WAIT * self.reads

    def offer(self, items: Iterable[Item]) -> None:
        """Count the payloads of records that are about to be handed out."""
        if self.offered > _MOST_REMEMBERED:  # a filter may keep more of one stretch than of another
            self.offered, self.offered_bytes, self.reads = self.offered // 2, self.offered_bytes // 2, self.reads // 2
        for item in items:
            for payload in deferred_in(item).values():
                self.offered += 1
                self.offered_bytes += payload.size

    def watched(self, payload: Deferred) -> Deferred:
        def fetch(start: int, stop: int) -> bytes:
            self.reads += 1
            return payload.fetch(start, stop)

        return Deferred(payload.offset, payload.size, fetch)
