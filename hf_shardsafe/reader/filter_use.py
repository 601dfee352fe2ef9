"""Whether it pays to leave remote payloads unread until a filter has seen their records."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from hf_shardsafe.formats.base import Item
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.deferring import deferred_in

_SAVED_BY_A_WAIT = 1 << 20
_FEWEST_TO_JUDGE = 16
_MOST_REMEMBERED = 4096


@dataclass
class FilterUse:
    """How many of the remote payloads that were left to a filter are read after all. Each read is then a wait."""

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
