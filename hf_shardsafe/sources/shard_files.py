"""What the sources of tar and TFRecord files have in common: a catalog, and options for the parser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import Level
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.reader.sizes import held_bytes
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig


@dataclass(frozen=True, eq=False)
class ShardFiles(Source):
    catalog: Catalog
    parsing: ParseOptions

    @property
    def shards(self) -> Sequence[Shard]:
        return self.catalog.shards

    @property
    def identity(self) -> str:
        return self.catalog.identity

    @property
    def record_rule(self) -> str:
        return f"{self.catalog.shard_format.name} with key_split={self.parsing.key_split!r}"

    @property
    def storage(self) -> StorageConfig:
        return self.catalog.storage

    def indexed_marks(self) -> list[str] | None:
        entries = self.catalog.known.entries
        marks: list[str] = entries.column("fingerprint")[entries.numbers.argsort()].tolist() if entries else []
        return marks if len(marks) == len(self.shards) and all(marks) else None

    @property
    def wrong_count(self) -> str | None:
        return self.catalog.wrong_count

    @property
    def row_bytes(self) -> int:
        return self.catalog.record_bytes

    @property
    def stored_bytes(self) -> int | None:
        return self.catalog.listed_bytes

    def shard_bytes(self, number: int) -> int:
        catalog = self.catalog
        if size := catalog.shards[number].size:
            return size
        entry = catalog.known.entries.get(number)
        return entry.size if entry else catalog.typical_size

    def held_bytes(self, session: Session) -> int:
        return held_bytes(self.catalog, self.parsing, self.catalog.mean_record_bytes(session))

    @property
    def level(self) -> Level:
        return self.catalog.known.level

    @property
    def knows_length(self) -> bool:
        return self.catalog.counted

    @property
    def is_remote(self) -> bool:
        return self.catalog.remote

    @property
    def is_compressed(self) -> bool:
        return self.catalog.compressed

    @property
    def knowledge(self) -> str:
        known = self.catalog.known
        stated = {} if known.stats else {number: count for number, (count, _) in known.counts.items()}
        indexed = sorted(known.entries) if known.level == "counts" else []
        return f"{known.level} {digest(sorted(stated.items()), indexed)[:6]}"

    def reading_only(self, wanted: Callable[[str], bool] | None, deferred: Callable[[str], bool] | None) -> Source:
        if (self.parsing.wanted, self.parsing.deferred) == (wanted, deferred):
            return self
        return replace(self, parsing=replace(self.parsing, wanted=wanted, deferred=deferred))

    def share_counts(self, session: Session, exchange: SharedScan | None) -> None:
        if self.level == "counts":
            self.catalog.share_stated_counts(session, exchange)
