"""Records to rows: the part that every format shares."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Literal

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.conform import fitter
from hf_shardsafe.decode.inference import Shape, merge, to_feature
from hf_shardsafe.decode.tables import Row
from hf_shardsafe.errors import Once, ShardError
from hf_shardsafe.formats.base import CorruptRecord, Record
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.node import RowOp
from hf_shardsafe.reader.context import Context


def as_lists(value: Any) -> Any:
    """Arrays as stock rows have them: a list along the first axis."""
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value.item()
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, list) else value


def converter(feature: Any, token_per_repo_id: Any, *, decode: bool) -> Callable[[Any], Any]:
    """Gives a value the feature that the user chose for it."""
    fit, holder = fitter(feature, declared=True), datasets.Features({"value": feature})
    if getattr(feature, "shape", None):
        return lambda value: value if value is None else np.array(fit(value), feature.dtype)
    if not compat.require_decoding(feature):
        return fit
    if not decode:
        return (lambda value: value) if compat.Json and isinstance(feature, compat.Json) else fit
    return lambda value: holder.decode_example({"value": fit(value)}, token_per_repo_id=token_per_repo_id)["value"]


@dataclass(frozen=True)
class Decode(RowOp):
    """Only the `declared` columns are converted to their feature. All others are delivered as they were stored."""

    features: Any = field(default_factory=datasets.Features)
    declared: frozenset[str] = frozenset()
    #: With a selection, fields outside `features` are not read. Without, they are delivered with a warning.
    selection: Literal["", "chosen", "card"] = ""
    #: Arrays stay arrays unless this is "python", and media stays encoded for "arrow".
    target: Literal["python", "tensors", "arrow"] = "python"
    decode_media: bool = True
    #: Records to decode at a time. It reads ahead, so it is only for a line, whose position is not what was read.
    threads: int = 0
    limits: Limits = field(default_factory=Limits)
    skips: bool = False
    max_error_rate: float | None = None
    token_per_repo_id: Any = field(default=None, repr=False)
    once: Once = field(default_factory=Once)

    @abstractmethod
    def row_maker(self) -> Callable[[Record], Row]:
        """Raises ShardError for a record that is damaged, and SchemaError for one that does not fit."""

    @abstractmethod
    def shapes(self, record: Record) -> dict[str, Shape]:
        """What the record's fields hold, for inference."""

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        """Which members need reading, if not all."""
        return None

    def infer(self, records: Iterable[Record]) -> Any:
        shapes: dict[str, Shape] = {}
        for record in records:
            shapes = merge(shapes, self.shapes(record))
        return datasets.Features({name: to_feature(shapes[name]) for name in sorted(shapes, key=_ORIGIN.__contains__)})

    def mention_late(self, column: str, record: Record) -> None:
        place = f"The field '{column}' (first seen in {record.shard.url})"
        if self.selection == "card":
            self.once.warn("late", f"{place} is not in the dataset card's features, so it is left out. See features=.")
        elif not self.selection:
            self.once.warn("late", f"{place} is not in the sampled features. It is delivered; features= declares it.")

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Any]:
        make: Callable[[Any], Row] = self.row_maker()
        if self.threads:
            make, rows = Future.result, self._begun(context, rows)
        return self._skipping(context, make, rows) if self.skips else map(make, rows)

    def _begun(self, context: Context, records: Iterator[Any]) -> Iterator[Future[Row] | CorruptRecord]:
        """A row maker has state, so each record in flight has its own."""
        pool, makers = context.session.pool("decode"), cycle([self.row_maker() for _ in range(self.threads)])
        begun = (item if isinstance(item, CorruptRecord) else pool.submit(next(makers), item) for item in records)
        waiting: deque[Future[Row] | CorruptRecord] = deque()
        try:
            for item in begun:
                waiting.append(item)
                if len(waiting) == self.threads:
                    yield waiting.popleft()
        except Exception:  # a read failed: the records before it come first
            yield from waiting
            raise
        yield from waiting

    def _skipping(
        self, context: Context, make: Callable[[Record], Row], records: Iterator[Any]
    ) -> Iterator[Row | None]:
        for record in records:
            try:
                if isinstance(record, CorruptRecord):
                    raise record.error
                row = make(record)
            except ShardError as error:
                context.error_budget.skip(error, self.max_error_rate)
                yield None
            else:
                context.error_budget.read += 1
                yield row


_ORIGIN = ("__key__", "__url__")
