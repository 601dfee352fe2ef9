"""Records to rows: the part that every format shares."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, ClassVar, Literal

import datasets

from hf_shardsafe.decode.aliases import Features, Row
from hf_shardsafe.decode.inference import Shape, merge, to_feature
from hf_shardsafe.decode.lazy import SkippableError, decode_all
from hf_shardsafe.decode.media import MediaCodec
from hf_shardsafe.decode.tables import misfit
from hf_shardsafe.errors import Once, ShardError, ShardSafeError
from hf_shardsafe.formats.base import CorruptRecord, Record
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import Visit
from hf_shardsafe.reader.context import Context

RowMaker = Callable[[Record], Row]
#: What the next step takes: a dict, a `TracedRow` or a `LazyRow`.
RowKind = Literal["plain", "traced", "lazy"]

ORIGIN_COLUMNS = ("__key__", "__url__")


@dataclass(frozen=True)
class Decode(RowOp):
    """Turns records into rows.

    Only the `declared` columns are converted to their feature. All others are delivered as they were stored.
    """

    #: Whether a record has members that can be fetched one by one.
    reads_members: ClassVar[bool] = False

    features: Features = field(default_factory=datasets.Features)
    declared: frozenset[str] = frozenset()
    #: With a selection, fields outside `features` are not read. Without, they are delivered with a warning.
    selection: Literal["", "chosen", "card"] = ""
    #: Columns that no later step can look at. They are neither read nor decoded, and hold None.
    unused: frozenset[str] = frozenset()
    #: Arrays stay arrays unless this is "python", and media stays encoded for "arrow".
    target: Literal["python", "tensors", "arrow"] = "python"
    row_kind: RowKind = "plain"
    decode_media: bool = True
    #: JPEGs are decoded at the smallest scale that leaves both sides at least this long.
    decode_size: int | None = None
    #: Records to decode at a time. It reads ahead, so it is only for a node whose position is not what was read.
    threads: int = 0
    limits: Limits = field(default_factory=Limits)
    skips: bool = False
    max_error_rate: float | None = None
    token_per_repo_id: Any = field(default=None, repr=False)
    once: Once = field(default_factory=Once)

    @abstractmethod
    def row_maker(self, visit: Visit = ()) -> RowMaker:
        """Raises ShardError for a record that is damaged, and SchemaError for one that does not fit."""

    @abstractmethod
    def shapes(self, record: Record, fetched: set[str]) -> dict[str, Shape]:
        """What the record's fields hold, for inference.

        A deferred payload is large, so only the first of each field is fetched. `fetched` keeps track of those.
        """

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        """Which members need reading, if not all."""
        return None

    @property
    def codec(self) -> MediaCodec:
        return MediaCodec(self.decode_size, self.token_per_repo_id)

    def infer(self, records: Iterable[Record]) -> Features:
        """The narrowest features that hold all of the records."""
        shapes: dict[str, Shape] = {}
        fetched: set[str] = set()
        for record in records:
            shapes = merge(shapes, self.shapes(record, fetched))
        names = sorted(shapes, key=lambda name: name in ORIGIN_COLUMNS)
        return datasets.Features({name: to_feature(shapes[name]) for name in names})

    def mention_late(self, column: str, record: Record) -> None:
        place = f"The field '{column}' (first seen in {record.shard.url})"
        if self.selection == "card":
            self.once.warn("late", f"{place} is not in the dataset card's features, so it is left out. See features=.")
        elif not self.selection:
            self.once.warn("late", f"{place} is not in the sampled features. It is delivered; features= declares it.")

    def damage(self, cause: str, shard: str, key: str | None, offset: int | None) -> ShardError:
        """The error for a field that cannot be decoded. It carries the policy to whichever step meets it."""
        if not self.skips:
            return ShardError(cause, shard=shard, key=key, offset=offset)
        error = SkippableError(cause, shard=shard, key=key, offset=offset)
        error.max_error_rate = self.max_error_rate
        return error

    def unfit(self, column: str, cause: Exception, shard: str, key: str | None, offset: int) -> ShardSafeError:
        """The error for a value that its declared feature cannot hold. When skipping, that counts as damage."""
        if self.skips:
            return self.damage(f"'{column}' does not fit its feature: {cause}.", shard, key, offset)
        if key is None:
            return misfit({}, column, cause, f"{shard}, offset {offset}")
        return misfit({"__key__": key}, column, cause, shard)

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        if self.threads:
            return self._results(context, Future.result, self._started(context, rows))
        return self._results(context, self.row_maker(context.visit), rows)

    def _started(self, context: Context, records: Iterator[Any]) -> Iterator[Future[Row] | CorruptRecord]:
        """Keeps `threads` records in flight. A row maker has state, so each of them has its own."""
        pool = context.session.pool("decode")
        makers = cycle([self.row_maker(context.visit) for _ in range(self.threads)])
        waiting: deque[Future[Row] | CorruptRecord] = deque()
        try:
            for record in records:
                corrupt = record is None or isinstance(record, CorruptRecord)
                waiting.append(record if corrupt else pool.submit(_decoded_ahead, next(makers), record))
                if len(waiting) == self.threads:
                    yield waiting.popleft()
        except Exception:  # a read failed: the records before it come first
            yield from waiting
            raise
        yield from waiting

    def _results(self, context: Context, make: Callable[[Any], Row], items: Iterator[Any]) -> Iterator[Row | None]:
        return self._skipping(context, make, items) if self.skips else map(make, items)

    def _skipping(self, context: Context, make: Callable[[Any], Row], items: Iterator[Any]) -> Iterator[Row | None]:
        for item in items:
            if item is None:  # lost with a damaged stretch, which another item reports
                yield None
                continue
            try:
                if isinstance(item, CorruptRecord):
                    raise item.error
                row = make(item)
            except ShardError as error:
                context.error_budget.skip(error, self.max_error_rate)
                yield None
            else:
                context.error_budget.read += 1
                yield row


def _decoded_ahead(make: RowMaker, record: Record) -> Row:
    """A field of a lazy row that fails stays pending, and so fails again only if it is needed."""
    row = make(record)
    with suppress(ShardError):
        decode_all(row)
    return row
