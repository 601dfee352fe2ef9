"""The streaming dataset's behaviour: iterating, its length, its epoch and its saved position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hf_shardsafe import compat
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, ShardSafeError, warn
from hf_shardsafe.hf.dataset.spec import UNSPLIT, DatasetSpec
from hf_shardsafe.hf.dataset.stock_iterable import StockExamplesIterable
from hf_shardsafe.hf.ranks import confirm_same_data, send_pending
from hf_shardsafe.integrations.hooks import callers
from hf_shardsafe.loading import state
from hf_shardsafe.pipeline.indexed_shards import catalogs
from hf_shardsafe.pipeline.node import Consumer, IndexedNode
from hf_shardsafe.pipeline.rows import chunks
from hf_shardsafe.reader.context import reading
from hf_shardsafe.views.preview import dataset_html

#: Libraries hold back ranks and workers beyond `num_shards`, and this dataset divides any number of ways.
_AMPLE_SHARDS = 1024


class Iteration(compat.IterableDataset):
    def __init__(self, spec: DatasetSpec, info: Any, split: Any) -> None:
        self._spec = spec
        self._epoch_was_set, self._epoch_at_load = False, 0
        self._to_resume: dict[str, Any] | None = None
        self._current: Callable[[], dict[str, Any]] | None = None
        super().__init__(StockExamplesIterable(spec, self.num_shards), info, split, spec.format, spec.token_per_repo_id)
        self.stored_info().features = spec.features

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_current": None}

    @property
    def info(self) -> Any:
        if self._spec.borrowed and job.board():
            self._spec = self._spec.with_features(self._spec.borrowed.fetch())
            self.stored_info().features = self._spec.features
        return self.stored_info()

    @property
    def features(self) -> Any:
        features = self.info.features
        return features if features is None else features.copy()

    @property
    def num_shards(self) -> int:
        return max(sum(len(catalog.shards) for catalog in catalogs(self._spec.node)), _AMPLE_SHARDS, job.live()[1])

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's rows in an epoch. May scan the shards' headers, once. Raises TypeError where unknown."""
        send_pending()
        if (length := self._spec.length()) is None:
            raise TypeError(
                "This dataset's length is not known ahead: it has no index (run `hf-shardsafe index`), or a filter, "
                'a batched map, an endless repeat or on_error="skip" changes its count.'
            )
        return length

    def __repr__(self) -> str:
        features, files = self._spec.features, sum(len(c.shards) for c in catalogs(self._spec.node))
        names = "Unknown" if features is None else list(features)
        facts = f"    features: {names},\n    files: {files},\n    steps: {self._spec.node.signature()}"
        return f"IterableDataset({{\n{facts}\n}})"

    def _repr_html_(self) -> str:
        return dataset_html(self._spec)

    def set_epoch(self, epoch: int) -> None:
        spec = self._spec
        send_pending()
        if job.live()[1] > 1 and callers.accelerate_divides():
            if spec.whole_split != UNSPLIT:
                raise JobError(
                    "This dataset is already split among the ranks, and Accelerate is about to divide one rank's part "
                    "again, which would lose the rest. Give Accelerate and Trainer the whole dataset."
                )
            confirm_same_data(spec.node, None)
        self._epoch_was_set = True
        super().set_epoch(epoch)

    def _state(self, seeds: list[int] | None, epoch: int, consumer: Consumer | None, position: Any) -> dict[str, Any]:
        described = state.describe(self._spec.node, "dataset")
        reader = consumer and _reader(self._spec, consumer)
        return {
            **described,
            "seeds": seeds or described["seeds"],
            "epoch": epoch,
            "reader": reader,
            "position": position,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position of this process's latest iteration. It is exact under shuffle, and resumes by seeking."""
        if self._current:
            return self._current()
        return deepcopy(self._to_resume) if self._to_resume else self._state(None, self.epoch, None, None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Iterations start from this position until one of them reaches the end, or `set_epoch` names another epoch."""
        state.check(state_dict, self._spec.node, "dataset", "epoch", "reader", "position")
        self._to_resume, self._current = deepcopy(dict(state_dict)), None
        self._epoch_at_load = self.epoch

    @property
    def has_loaded_state(self) -> bool:
        return self._to_resume is not None and self._to_resume["position"] is not None

    def _start(self, consumer: Consumer) -> tuple[list[int] | None, int, Any]:
        saved = self._to_resume
        # A persistent worker learns of set_epoch only by the epoch's changing.
        if saved and (self._epoch_was_set or self.epoch != self._epoch_at_load) and saved["epoch"] != self.epoch:
            if saved["epoch"] > self.epoch:
                warn(
                    f"The loaded state is for epoch {saved['epoch']}, but set_epoch({self.epoch}) was called: not used."
                )
            saved = None
        if not saved:
            return None, self.epoch, None
        if saved["reader"] not in (None, reader := _reader(self._spec, consumer)):
            fix = "A dataset's state belongs to one reader. hf_shardsafe.DataLoader resumes on any topology."
            raise state.refusal("the reader", saved["reader"], reader, fix)
        return saved["seeds"], saved["epoch"], saved["position"]

    def _mention_uneven(self) -> None:
        spec = self._spec
        ranks = spec.whole_split[1]
        if (
            ranks > 1
            and spec.remainder != "keep"
            and not (isinstance(spec.node, IndexedNode) and (spec.line or spec.remainder == "pad"))
        ):
            uncounted = any(catalog.known.level == "bytes" for catalog in catalogs(spec.node))
            cause = (
                "The shards have no index, so they are cut by bytes" if uncounted else "A step changes the row count"
            )
            fix = "Run `hf-shardsafe index`, or use" if uncounted else "Use"
            message = f"{cause}: ranks may take different numbers of steps. {fix} hf_shardsafe.DataLoader."
            if uncounted and spec.asked_remainder:
                raise ShardSafeError(f'remainder="{spec.remainder}" cannot be kept to. {message}')
            if not job.worker()[0]:
                spec.once.warn("uneven", message)

    def _rows(self, output_format: OutputFormat) -> Iterator[Any]:
        spec, (worker, workers) = self._spec, job.worker()
        if spec.whole_split[1] == job.live()[1] > 1:
            confirm_same_data(spec.node, None)
        send_pending()
        self._mention_uneven()
        batch_size = (spec.batch_size or callers.torch_batch_size() or 1) if workers > 1 else 1
        consumer = Consumer(*spec.split, worker, workers, batch_size, spec.remainder)
        seeds, epoch, position = self._start(consumer)
        node = spec.decoded_for(output_format).node
        if spec.split != UNSPLIT and not worker:
            spec.length()  # logs the remainder
        with reading(epoch) as context:
            stream = (node.reseeded(seeds) if seeds else node).stream(context, consumer, position)
            where = stream.position
            self._current = lambda: self._state(seeds, epoch, consumer, where())
            try:
                yield from stream.rows
            finally:
                position = where()
                where = lambda: position  # noqa: E731 - lets go of the open files
        self._to_resume = None

    def __iter__(self) -> Iterator[Any]:
        self._current = None
        return self._spec.output_format.rows(self._rows(self._spec.output_format))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        output_format = self._spec.output_format
        present = output_format.for_batches()
        for rows in chunks(self._rows(output_format), batch_size if batch_size and batch_size > 0 else None):
            if not drop_last_batch or len(rows) == batch_size:
                yield present(rows)

    def to_stock(self, parts: int | None = None) -> Any:
        """The same rows in a stock dataset. A split that is still pending becomes the stock one."""
        spec = self._spec
        stock = self.as_stock(StockExamplesIterable(replace(spec, split=UNSPLIT, features=self.features), parts or 64))
        return stock if spec.split == UNSPLIT else compat.STOCK["split"](stock, *spec.split)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        spec = self.with_known_features()._spec.bound()
        files = max(1, sum(len(catalog.shards) for catalog in catalogs(spec.node)))
        return Iteration(spec, self.info, self.split).to_stock(files).push_to_hub(*args, **kwargs)


def _reader(spec: DatasetSpec, consumer: Consumer) -> dict[str, Any]:
    """What a position depends on. Ranks of a counted dataset advance alike, so one's state serves them all."""
    rank, world_size = spec.whole_split
    alike = spec.line is not None and (consumer.num_workers == 1 or consumer.remainder != "keep")
    return {
        "rank": None if alike else rank,
        "world_size": world_size,
        "worker": consumer.worker,
        "num_workers": consumer.num_workers,
        "batch_size": consumer.batch_size,
    }
