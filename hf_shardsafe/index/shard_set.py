"""A split's shards, and what is known of them without reading any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hf_shardsafe.errors import Once
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.index.columns import compacted
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.scan import Measure
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.shard import Shard, StorageConfig


@dataclass(eq=False)
class ShardSet:
    """A shard is known by its number: its place in `shards`."""

    shards: Sequence[Shard]
    shard_format: Format
    storage: StorageConfig
    parsing: ParseOptions
    #: What is published beside the shards.
    known: IndexInfo
    #: A hash of the sample's bytes. The next four come from the sample too.
    content: str = ""
    compressed: bool = False
    #: False where the sample forbids cuts by byte.
    cuttable: bool = True
    typical_size: int = 0
    record_bytes: int = 0
    measure: Measure | None = None
    once: Once = field(default_factory=Once)
    #: How many bytes each field adds to the average record of the sample.
    field_bytes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shards = compacted(self.shards)
        if self.parsing.keep_hidden:  # the rule of a version 1 state, which such entries do not follow
            entries = self.known.entries
            self.known = replace(self.known, entries=entries.only(~entries.having("hidden", "skipped")))

    @cached_property
    def identity(self) -> str:
        """Names the data wherever it lies, so that a checkpoint survives a copy or another mount point."""
        rule = [] if self.parsing.key_split == "first" else [self.parsing.key_split]
        return digest(self.shard_format.name, [shard.name for shard in self.shards], self.content, *rule)

    @cached_property
    def listed_bytes(self) -> int | None:
        sizes = [shard.size for shard in self.shards]
        return None if None in sizes else sum(filter(None, sizes))

    @cached_property
    def remote(self) -> bool:
        return not all(shard.is_local for shard in self.shards)

    @property
    def serves_ranges(self) -> bool:
        """False once the server has ignored a Range, so that every read begins at the start of its file."""
        return not self.remote or not self.storage.metadata_of(self.shards[0]).ignores_range

    def has_offsets(self, number: int) -> bool:
        return self.known.level == "offsets" or number in self.known.entries

    def with_rule_of(self, number: int, parsing: ParseOptions) -> ParseOptions:
        """A shard is read by the rule that its published entry was made with."""
        entry = self.known.entries.get(number)
        return replace(parsing, keep_hidden=True) if entry and entry.hidden == "kept" else parsing
