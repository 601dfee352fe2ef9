"""What every leaf of a pipeline says of itself. The sources themselves are in `hf_shardsafe.sources`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hf_shardsafe.index.discovery import Level
from hf_shardsafe.index.sharing import SharedScan
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Element
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.plan.shuffle import LocalOrder
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig


@dataclass(frozen=True, eq=False)
class Source(Node, ABC):
    """The records of some shards. A shard is any part that has a name; it need not be a file."""

    #: Its number among the sources that the user has written. It is only set while a state is matched to those.
    place: int = field(default=-1, kw_only=True)

    @property
    @abstractmethod
    def shards(self) -> Sequence[Shard]: ...

    @property
    def identity(self) -> str:
        """A digest that is the same for the same data, wherever it lies."""
        return digest(self.label, [(shard.name, shard.size) for shard in self.shards])

    @property
    def record_rule(self) -> str:
        """The format and the options that decide which records a shard holds."""
        return ""

    @property
    def storage(self) -> StorageConfig | None:
        """How to open the shards, so that a state can tell if one is rewritten. None if they are not files."""
        return None

    def indexed_marks(self) -> list[str] | None:
        """A digest of each shard's content from a published index, if that has them all."""
        return None

    @property
    def wrong_count(self) -> str | None:
        """A message if reading has shown a stated count to be wrong. No state is then made."""
        return None

    @property
    def limits(self) -> Limits:
        return self.storage.limits if self.storage else Limits()

    # Sizes. They steer buffers, estimates and messages.

    @property
    def row_bytes(self) -> int:
        """About how many bytes a record takes as it is stored. 0 if that is unknown."""
        return 0

    @property
    def stored_bytes(self) -> int | None:
        """The size of all shards, if the listing gives it."""
        sizes = [shard.size for shard in self.shards]
        return None if None in sizes else sum(filter(None, sizes))

    def shard_bytes(self, number: int) -> int:
        """One shard's size, or an estimate of it."""
        return self.shards[number].size or 0

    def held_bytes(self, session: Session) -> int:
        """About how much memory a record takes while it waits in a buffer."""
        return max(self.row_bytes, 1)

    # What it costs to reach a record.

    @property
    def level(self) -> Level:
        """What is known of the shards: where each record lies, how many there are, or neither."""
        return "offsets" if self.is_indexed else "bytes"

    @property
    def knows_length(self) -> bool:
        """Whether the records can be counted without reading a shard."""
        return self.is_indexed

    @property
    def is_remote(self) -> bool:
        return not all(shard.is_local for shard in self.shards)

    @property
    def is_compressed(self) -> bool:
        """Whether a reader that begins inside a shard must go through what comes before."""
        return not self.is_indexed

    # Among the ranks.

    @property
    def knowledge(self) -> str:
        """A short text on the index. Ranks that split a source must have the same one."""
        return self.level

    def share_counts(self, session: Session, exchange: SharedScan | None) -> None:
        """Divide the reading of small files that hold counts among the ranks that call this."""

    def prepare(self, session: Session, exchange: SharedScan | None) -> None:
        """Find out what each worker would otherwise find out for itself. With `exchange`, the ranks share the work."""

    # Shortcuts that a source may offer.

    def reading_only(self, wanted: Callable[[str], bool] | None, deferred: Callable[[str], bool] | None) -> Source:
        """Itself, free to leave out fields that are not `wanted`, and to fetch `deferred` ones late."""
        return self

    def read_shuffled(
        self, context: Context, order: LocalOrder, start: int, stop: int, seekable: bool
    ) -> Iterator[Element] | None:
        """Positions `start` to `stop` of a shuffle's order. None leaves that to the shuffle."""
        return None

    def without_first(self, context: Context, count: int) -> Source:
        """For `skip` on a source that is not indexed: itself, less the first records that a lone reader gets."""
        raise NotImplementedError


def sources_of(node: Node) -> list[Source]:
    return [node] if isinstance(node, Source) else [source for child in node.inputs for source in sources_of(child)]


def shard_count(node: Node) -> int:
    return sum(len(source.shards) for source in sources_of(node))


def is_cut_by_bytes(node: Node) -> bool:
    """Whether any of its sources lacks an index, and could have one."""
    return any(source.level == "bytes" and source.storage for source in sources_of(node))


def reads_stock_stream(node: Node) -> bool:
    """Whether any of its sources is a stream that `datasets` reads, which nothing can count."""
    return any(isinstance(step, Source) and not step.inputs and step.storage is None for step in node.walk())


def wait_seconds(node: Node) -> float:
    """How long a rank waits for another while it reads this pipeline."""
    return max(source.limits.wait_seconds for source in sources_of(node))
