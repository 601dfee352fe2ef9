"""Leaving large payloads unread: until their turn in a shuffle, a filter has kept them, or a clip of them is played."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import TypeVar

from hf_shardsafe.errors import ShardError, StorageError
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
_BYTES_TO_JUDGE = 64 << 20
_MOST_REMEMBERED = 4096


def fetch_range(session: Session, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes:
    """Bytes that a parser has found to be in the shard. Raises if the shard has become too short for them."""
    if shard.is_local:
        with closing(session.open(shard, storage)) as file:
            data = file.read(start, stop - start)
            file.check()
    else:
        data = _fetch_remote(session, shard, storage, start, stop)
    if len(data) < stop - start:
        raise shard.changed("size", f"{stop:,} or more", start + len(data))
    return data


def _fetch_remote(session: Session, shard: Shard, storage: StorageConfig, start: int, stop: int) -> bytes:
    """A video's decoder may outlive the pass that gave it. It then makes a connection for each range."""
    try:
        if session.is_open:
            return session.read(shard, storage, start, stop)
    except StorageError:
        if session.is_open:
            raise
    with Session() as own:
        return own.read(shard, storage, start, stop)


def already_fetched(offset: int, data: bytes) -> Deferred:
    def fetch(start: int, stop: int) -> bytes:
        return data[start - offset : stop - offset]

    return Deferred(offset, len(data), fetch, on_demand=True, held=len(data))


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
    due = {place: payload for place, payload in deferred_in(item).items() if not payload.on_demand}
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
class Demand:
    """Counts how much is read after all of the remote payloads that wait for a filter, or for a clip to be chosen.

    Each such read is a wait for the server, so where most is read it is quicker to fetch all of them ahead.
    """

    payloads: int = 0
    total_bytes: int = 0
    saved_bytes: int = 0
    #: How many of the payloads were read at all.
    waits: int = 0

    @staticmethod
    def of(context: Context, catalog: Catalog) -> Demand:
        return context.session.once((catalog, "demand"), Demand)

    @property
    def waiting_pays(self) -> bool:
        is_too_early = self.payloads < _FEWEST_TO_JUDGE and self.total_bytes < _BYTES_TO_JUDGE
        return is_too_early or self.saved_bytes >= _SAVED_BY_A_WAIT * self.waits

    def watched(self, payload: Deferred) -> Deferred:
        """The same payload. What was read of it is counted when its last user lets go of it."""
        lengths: list[int] = []

        def fetch(start: int, stop: int) -> bytes:
            nonlocal payload
            if not lengths and not payload.held and not self.waiting_pays:  # it was passed over before that showed
                payload = already_fetched(payload.offset, payload.read())
            lengths.append(stop - start)
            return payload.fetch(start, stop)

        weakref.finalize(fetch, self._count, payload.size, lengths)
        return replace(payload, fetch=fetch)

    def _count(self, size: int, lengths: list[int]) -> None:
        if self.payloads > _MOST_REMEMBERED:  # a filter may keep more of one stretch than of another
            for name, count in vars(self).items():
                setattr(self, name, count // 2)
        read = sum(lengths)
        self.payloads += 1
        self.total_bytes += size
        self.saved_bytes += size - read if 2 * read < size else 0  # most of a member takes many waits
        self.waits += read > 0
