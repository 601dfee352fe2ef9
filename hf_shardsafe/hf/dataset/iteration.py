"""The streaming dataset's behaviour: iterating, its length, its epoch and its saved position."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hf_shardsafe import compat
from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import UNSPLIT, RankInfo
from hf_shardsafe.distributed.spawning import with_functions
from hf_shardsafe.errors import JobError, ShardSafeError, StateError, warn
from hf_shardsafe.hf.dataset.own_pass import OwnPass
from hf_shardsafe.hf.dataset.saved_position import SavedPosition, reader_of, reader_refusal
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.stock_iterable import StockExamplesIterable
from hf_shardsafe.hf.ranks import send_pending
from hf_shardsafe.integrations import callers, dataset_hooks
from hf_shardsafe.integrations.accelerate import loaders as accelerate_loaders
from hf_shardsafe.loading.consistency import confirm_same_data
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.chunks import chunked
from hf_shardsafe.pipeline.indexed import by_index
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import is_cut_by_bytes, reads_stock_stream, shard_count
from hf_shardsafe.pipeline.streaming import Consumer, Row, dump_position
from hf_shardsafe.plan.padding_last import last_batch_size
from hf_shardsafe.plan.runs import END
from hf_shardsafe.reader.context import reading
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.stopping import closed_at_exit
from hf_shardsafe.views.preview import dataset_html

if TYPE_CHECKING:
    from typing_extensions import Self

#: Libraries hold back ranks and workers beyond `num_shards`, and this dataset divides any number of ways.
_AMPLE_SHARDS = 1024


@dataclass
class _Pass:
    """One iteration, as `state_dict()` sees it."""

    start: SavedPosition
    node: Node
    counts_rows: bool
    progress: OwnPass
    finished: bool = False

    def position(self) -> SavedPosition:
        if self.counts_rows:
            given = int(self.start.position or 0) + self.progress.rows
            return replace(self.start, position=given, finished=self.finished)
        return replace(self.start, position=dump_position(self.progress.position()), finished=self.finished)


def _refuse_second_split(spec: DatasetSpec) -> None:
    if spec.whole_split != UNSPLIT:
        raise JobError(
            "This dataset is already split among the ranks, and Accelerate is about to divide one rank's part "
            "again, which would lose the rest. Give Accelerate and Trainer the whole dataset."
        )


class Iteration(compat.IterableDataset):
    """The base of `StreamingDataset`: it reads the rows that its `DatasetSpec` describes."""

    def __init__(self, spec: DatasetSpec, info: Any, split: Any) -> None:
        self._spec = spec
        self._epoch_was_set = False
        #: Only set on the part that Accelerate has made for this rank.
        self._before_accelerate: Iteration | None = None
        self._to_resume: tuple[SavedPosition, Node] | None = None
        self._latest_pass: _Pass | None = None
        self._is_read_by_loader = False
        super().__init__(StockExamplesIterable(spec, self.num_shards), info, split, spec.format, spec.token_per_repo_id)
        self.stored_info().features = spec.features

    def __getstate__(self) -> Any:
        return with_functions({**super().__getstate__(), "_latest_pass": None})

    def derived(self, spec: DatasetSpec, node: Node | None = None) -> Self:
        """A new dataset in this one's epoch, from `spec`, with `node` as its pipeline. Every method ends with this."""
        dataset = type(self)(replace(spec, node=node or spec.node), self.stored_info(), self.split)
        dataset._epoch_was_set = self._epoch_was_set
        if self.epoch:
            compat.IterableDataset.set_epoch(dataset, self.epoch)
        return dataset

    @property
    def info(self) -> Any:
        if self._spec.borrowed and job.job_store():
            self._spec = self._spec.with_features(self._spec.borrowed.fetch())
            self.stored_info().features = self._spec.features
        return self.stored_info()

    @property
    def features(self) -> Any:
        features = self.info.features
        return features if features is None else features.copy()

    @property
    def num_shards(self) -> int:
        return max(shard_count(self._spec.node), _AMPLE_SHARDS, job.live().world_size)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's rows in an epoch. May scan the shards' headers, once. Raises TypeError where unknown."""
        send_pending()
        if (length := self._spec.length()) is None:
            cause = 'a filter, a batched map, an endless repeat, token_blocks or on_error="skip" changes its count'
            if reads_stock_stream(self._spec.node):
                cause = "a stock dataset cannot be counted"
            elif is_cut_by_bytes(self._spec.node):
                cause = "it has no index (run `hf-shardsafe index`)"
            raise TypeError(f"This dataset's length is not known ahead: {cause}.")
        return length

    def __repr__(self) -> str:
        features, files = self._spec.features, shard_count(self._spec.node)
        names = "Unknown" if features is None else list(features)
        facts = f"    features: {names},\n    files: {files},\n    steps: {self._spec.node.signature()}"
        return f"IterableDataset({{\n{facts}\n}})"

    def _repr_html_(self) -> str:
        return dataset_html(self._spec)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of a shuffle.

        Args:
            epoch: A loaded position is only used if it lies in this epoch.

        Example:
            >>> ds.set_epoch(ds.epoch + 1)
        """
        send_pending()
        self._check_dividing_wrapper()
        dataset_hooks.begin_pass(self)
        self._epoch_was_set = True
        super().set_epoch(epoch)

    def _check_dividing_wrapper(self) -> None:
        if job.live().world_size > 1 and callers.dividing_wrapper() is not None:
            _refuse_second_split(self._spec)
            confirm_same_data(self._spec.node)

    def _split_for_accelerate(self, part: RankInfo) -> DatasetSpec:
        """The spec of one data-parallel rank. Under tensor parallelism there are fewer of those than processes."""
        _refuse_second_split(self._spec)
        confirm_same_data(self._spec.node)
        return self._spec.split_again(*part)

    def accelerate_shares(self) -> accelerate_loaders.Shares | None:
        """The whole dataset and this rank's unpadded share. None unless Accelerate split it among all processes."""
        if self._before_accelerate is None or self._spec.split != job.live():
            return None
        exact = Iteration(replace(self._spec, asked_remainder="keep"), self.stored_info(), self.split)
        return accelerate_loaders.Shares(self._before_accelerate, exact)

    def rows_read(self) -> accelerate_loaders.RowsRead:
        """How many rows this process gave in its latest iteration, and how many of them were repeats."""
        latest = self._latest_pass and self._latest_pass.progress
        return accelerate_loaders.RowsRead(latest.rows, latest.stand_ins()) if latest else accelerate_loaders.RowsRead()

    def row_counts(self) -> accelerate_loaders.RowCounts | None:
        """How the rows are split among the ranks, and their number if it is known. None for an endless dataset."""
        spec = self._spec
        if spec.node.is_endless:
            return None
        counts = accelerate_loaders.RowCounts(*spec.split, spec.remainder, spec.node.is_indexed)
        if not spec.is_counted:
            return counts
        with Session() as session:
            batchings = [step for step in spec.node.walk() if isinstance(step, Batch) and not step.drops_short_chunk]
            has_short_row = any(
                step.is_indexed and by_index(step.child).length(session) % step.size for step in batchings
            )
            return replace(counts, total=by_index(spec.node).length(session), has_short_row=has_short_row)

    def note_read_by_loader(self) -> None:
        """Make `state_dict()` raise until the dataset itself is iterated again, since it cannot know the position."""
        self._is_read_by_loader = True

    def state_dict(self) -> State:
        """The position of this process's latest iteration, as JSON. It is exact under shuffle, and resumes by seeking.

        After an error, it lies before the row that raised. Under `hf_shardsafe.DataLoader`, use the loader's state.

        Example:
            >>> rows = iter(ds)
            >>> next(rows)
            >>> state = ds.state_dict()
        """
        if self._is_read_by_loader:
            raise StateError(
                "hf_shardsafe.DataLoader has read this dataset, and keeps the position itself. "
                "Save loader.state_dict(), and resume with loader.load_state_dict()."
            )
        if self._latest_pass:
            return self._latest_pass.position().stored(self._spec, self._latest_pass.node)
        position, node = self._to_resume or (SavedPosition(self.epoch, self._spec.node.seeds()), self._spec.node)
        return position.stored(self._spec, node)

    def load_state_dict(self, state_dict: State) -> None:
        """Iterations start from this position until one of them reaches the end, or `set_epoch` names another epoch.

        Args:
            state_dict: From the same rank and worker. Unless `set_epoch` was called, its epoch becomes `ds.epoch`.

        Example:
            >>> ds.load_state_dict(state)
        """
        position, node = SavedPosition.restored(state_dict, self._spec)
        self._to_resume, self._latest_pass = (position, node), None
        self._is_read_by_loader = False
        if not self._epoch_was_set:
            super().set_epoch(position.epoch)

    @property
    def has_loaded_state(self) -> bool:
        return self._to_resume is not None and self._to_resume[0].reader is not None

    def _start(self, consumer: Consumer) -> tuple[SavedPosition, Node]:
        reader = reader_of(self._spec, consumer)
        if self._to_resume:
            saved, node = self._to_resume
            if saved.epoch > self.epoch:
                warn(f"The loaded state is for epoch {saved.epoch}, but set_epoch({self.epoch}) was called: not used.")
            elif saved.epoch == self.epoch:
                if saved.reader is None:
                    saved = replace(saved, last_batch=self._last_batch_to_pad())
                elif saved.reader != reader:
                    raise reader_refusal(saved.reader, reader)
                return replace(saved, reader=reader), node.with_seeds(saved.seeds)
        start = SavedPosition(self.epoch, self._spec.node.seeds(), reader, last_batch=self._last_batch_to_pad())
        return start, self._spec.node

    def _last_batch_to_pad(self) -> int:
        """The size of every rank's last batch if the padding must come last, for `gather_for_metrics`. Else 0."""
        spec = self._spec
        if not (self._before_accelerate and spec.is_counted and spec.remainder == "pad"):
            return 0
        with Session() as session:
            total = by_index(spec.node).length(session)
        return total and last_batch_size(total, spec.split.world_size, callers.torch_batch_size() or 1)

    def _mention_uneven(self) -> None:
        spec = self._spec
        stays_level = spec.is_counted or (spec.node.is_indexed and spec.remainder == "pad") or spec.node.is_endless
        if spec.whole_split.world_size == 1 or spec.remainder == "keep" or stays_level:
            return
        cause, fix, uncounted = "A step changes the row count", "Use", True
        if reads_stock_stream(spec.node):
            cause = "A stock dataset cannot be counted"
        elif uncounted := is_cut_by_bytes(spec.node):
            cause, fix = "The shards have no index, so they are cut by bytes", "Run `hf-shardsafe index`, or use"
        message = (
            f"{cause}: ranks may take different numbers of steps, and then hang in a collective. "
            f"{fix} hf_shardsafe.DataLoader, whose ranks take over each other's unread rows."
        )
        if uncounted and spec.asked_remainder:
            raise ShardSafeError(f'remainder="{spec.remainder}" cannot be kept to. {message}')
        if not job.worker().id:
            spec.once.warn("uneven", message)

    def _consumer(self) -> Consumer:
        spec, worker = self._spec, job.worker()
        batch_size = self._batch_size() if worker.num_workers > 1 else 1
        return Consumer(*spec.split, worker.id, worker.num_workers, batch_size, spec.remainder)

    def _batch_size(self) -> int:
        """The batch size of the loader that reads this dataset. Shares are cut so that only one batch is short."""
        stated, seen = self._spec.batch_size, callers.torch_batch_size()
        if seen and (ranks := getattr(callers.dividing_wrapper(), "num_processes", 0)):
            return seen * ranks  # an IterableDatasetShard takes a batch for each rank at a time
        saved_reader = self._to_resume and self._to_resume[0].reader
        continues_as_stated = saved_reader and saved_reader["batch_size"] == stated
        if seen and self._before_accelerate and not continues_as_stated:
            return seen
        return stated or seen or 1

    @closed_at_exit
    def _rows(self, output_format: OutputFormat, batch_size: int = 1) -> Iterator[Row]:
        self._is_read_by_loader = False
        spec = self._spec
        send_pending()
        if spec.whole_split.world_size == job.live().world_size > 1:
            confirm_same_data(spec.node)
        self._check_dividing_wrapper()
        self._mention_uneven()
        consumer = self._consumer()
        start, node = self._start(consumer)
        if spec.split != UNSPLIT and not consumer.worker:
            spec.length()  # logs the remainder
        decoded = replace(spec, node=node).node_to_read(output_format)
        shuffled_for = start.shuffled_for or spec.split.world_size
        with reading(start.epoch, shuffled_for, is_rest=bool(start.position)) as context:
            progress = OwnPass(decoded, context, start.start(decoded, context, consumer), batch_size)
            self._latest_pass = this_pass = _Pass(start, node, spec.is_counted, progress)
            yield from progress
        this_pass.finished, self._to_resume = True, None

    def __iter__(self) -> Iterator[Any]:
        self._latest_pass, self._is_read_by_loader = None, False
        return self._spec.output_format.rows(self._rows(self._spec.output_format))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Iterate over batches, each with a list or an array for every column.

        Args:
            batch_size: The rows in each.
            drop_last_batch: Leave out a last batch that is short.

        Example:
            >>> for batch in ds.iter(32):
            ...     print(batch["__key__"])
        """
        output_format = self._spec.output_format
        present = output_format.for_batches()
        size = batch_size if batch_size and batch_size > 0 else None
        for rows in chunked(self._rows(output_format, size or END), size):
            if not drop_last_batch or len(rows) == batch_size:
                yield present(rows)
