"""`hf_shardsafe.DataLoader`: torch's interface around `loading.epochs`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import ref

try:
    import torch
    from torch.utils import data
except ImportError as error:
    raise ImportError("hf_shardsafe.DataLoader needs PyTorch. Install the package with its [torch] extra.") from error

from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.distributed.job import checked_split
from hf_shardsafe.distributed.spawning import with_functions
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf.dataset.streaming import any_stream, spec_of
from hf_shardsafe.hf.stock_tree import share_epoch
from hf_shardsafe.integrations.lightning.loop import is_evaluating
from hf_shardsafe.integrations.torch.assignment import RankAssignment
from hf_shardsafe.integrations.torch.workers import TorchWorkers
from hf_shardsafe.loading.bookmarks import Trail
from hf_shardsafe.loading.epochs import Epochs, LoaderOptions
from hf_shardsafe.loading.fixed_epochs import FixedEpochs
from hf_shardsafe.loading.stats import LoaderStats


class DataLoader(data.DataLoader[Any]):
    """A torch DataLoader that gives each rank its share of the records, and all ranks the same number of steps.

    An iteration starts at the beginning of its epoch, or at the position given to `load_state_dict`.
    The epoch advances once its last batch has been handed out, unless `set_epoch` has been called.

    Args:
        dataset: A streaming dataset, ours or a stock one. It need not be split.
        rank, world_size: Which share to read. Processes that name the same rank get the same batches.
            Without them, the share comes from `group`, else from the process group, else from the environment.
        group: The data-parallel process group, under tensor or pipeline parallelism.
        global_order: Make each step's batches together hold the same records for any world size and worker count,
            at the cost of random reads.
        num_streams: Divide the data into so many streams, whatever the cluster. The job's batches, step by step in the
            order of the ranks, are then one sequence for any worker count and any world size that divides it.
        steps_per_epoch: Give epochs of this length, each continuing where the last one stopped.
        allow_missing: Let a resume go on although shards or sources of the saved run are gone or rewritten.
        *args, **torch_options: As for `torch.utils.data.DataLoader`.

    Example:
        >>> loader = hf_shardsafe.DataLoader(ds.shuffle(seed=0), batch_size=32, num_workers=4)
        >>> for batch in loader:
        ...     state = loader.state_dict()
        >>> loader.load_state_dict(state)  # on any world size, worker count and batch size
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        global_order: bool = False,
        num_streams: int | None = None,
        steps_per_epoch: int | None = None,
        allow_missing: bool = False,
        **torch_options: Any,
    ) -> None:
        given, dataset = dataset, any_stream(dataset, "hf_shardsafe.DataLoader")
        share_epoch(given, dataset)
        spec = spec_of(dataset, "hf_shardsafe.DataLoader")
        if (rank is None) != (world_size is None) or (rank is not None and group is not None):
            raise ShardSafeError("Pass both rank and world_size, or group, or none of them.")
        if not torch_options.get("in_order", True):
            raise ShardSafeError("in_order=False would make the position unknowable. Leave it out.")
        if dataset.has_loaded_state:
            raise ShardSafeError(
                "This loader does not use a dataset's own state. Save and load the loader's state_dict()."
            )
        for name, number in {"steps_per_epoch": steps_per_epoch, "num_streams": num_streams}.items():
            if number is not None and (type(number) is not int or number < 1):
                raise ShardSafeError(f"{name} must be a positive integer, not {number!r}.")
        if num_streams and global_order:
            raise ShardSafeError("Pass num_streams or global_order, not both: each fixes an order of its own.")
        if num_streams:
            spec = spec.alike_on_any_cluster()
        if steps_per_epoch and spec.remainder == "keep":
            warn('With steps_per_epoch, all ranks must end a pass together: remainder="keep" is taken as "pad".')
            spec = replace(spec, asked_remainder="pad")
        if not args and spec.batch_size:
            torch_options.setdefault("batch_size", spec.batch_size)
        super().__init__(dataset, *args, **torch_options)
        explicit = None if rank is None or world_size is None else checked_split(rank, world_size)
        self._assignment = RankAssignment(spec, explicit, group)
        self._stats = LoaderStats()
        self._workers = TorchWorkers(spec.output_format, self._stats)
        # Under these names, Lightning finds the arguments when it makes a loader again in order to predict.
        self.rank, self.world_size, self.group = rank, world_size, group
        self.global_order, self.num_streams, self.steps_per_epoch = global_order, num_streams, steps_per_epoch
        self.allow_missing = allow_missing
        self._dataset_epoch = dataset.epoch
        self._passes = Epochs(self._assignment, self._workers, self._options(), dataset.epoch)
        self._epochs = FixedEpochs(self._passes, steps_per_epoch, dataset.epoch) if steps_per_epoch else self._passes
        self._trail = Trail()
        self._running: Callable[[], Generator[Any, None, None] | None] = type(None)
        if "accelerate" in sys.modules:
            from hf_shardsafe.integrations.accelerate.prepared import keep_through_prepare

            keep_through_prepare(DataLoader)

    def __getstate__(self) -> object:
        return with_functions({**self.__dict__, "_running": type(None)})

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this before it makes a plain loader of the dataset, where we could not step in."""
        in_use = {
            "steps_per_epoch": self.steps_per_epoch,
            "global_order": self.global_order,
            "num_streams": self.num_streams,
            "loaded state": self._passes.is_resuming,
        }
        if lost := [name for name, value in in_use.items() if value]:
            raise ShardSafeError(
                f"Accelerate would rebuild this loader as a plain one, without its {' and '.join(lost)}. Import "
                "accelerate before you make the loader. Under XLA or Megatron-LM, leave the loader out of prepare()."
            )
        return False

    def _options(self) -> LoaderOptions:
        workers, batch_size = self.num_workers or 1, self.batch_size or 1
        return LoaderOptions(
            workers, batch_size, self.drop_last, self.global_order, self.num_streams, self.allow_missing
        )

    def _catch_up(self) -> None:
        """Take in what was changed from outside: Lightning sets `worker_init_fn`, and users call `ds.set_epoch`."""
        self._workers.configure(self)
        self._passes.options = self._options()
        dataset: Any = self.dataset
        if dataset.epoch != self._dataset_epoch:
            self._dataset_epoch = dataset.epoch
            self.set_epoch(dataset.epoch)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank. Raises TypeError where they are agreed at run time."""
        self._catch_up()
        steps = self._epochs.steps()
        if steps is None:
            raise TypeError(
                "This loader's steps are agreed at run time, because the dataset's length is not known ahead. "
                "For epochs of a fixed length, pass steps_per_epoch=."
            )
        return steps

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration delivers, as in `while loader.epoch < 10: ...`."""
        self._catch_up()
        return (self._trail.looked_back_at or self._epochs).epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order of a shuffle. From then on, it no longer advances by itself.

        Args:
            epoch: A loaded position is kept if it lies in this epoch. With `steps_per_epoch`, this only sets the count.

        Example:
            >>> for epoch in range(loader.epoch, 10):
            ...     loader.set_epoch(epoch)
            ...     train(loader)
        """
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> State:
        """The position after the batches handed out so far, as JSON. Rank 0 can get and save it alone.

        Example:
            >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        bookmark = self._trail.looked_back_at or self._epochs.bookmark()
        return self._passes.state_dict(bookmark.progress)

    def load_state_dict(self, state_dict: State | Sequence[State]) -> None:
        """Continue from a saved position by seeking, on any world size, worker count and batch size.

        The filters, maps, weights and shards may have changed too: each source goes on where it was.

        Args:
            state_dict: One rank's state, given to every rank. Where the ranks did not move in step, as in batch
                inference, give every rank the list of all their states, in the order of the ranks.

        Example:
            >>> loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
        """
        self._catch_up()
        self._stop_running()
        self._epochs.load_state_dict(state_dict)

    def stats(self) -> dict[str, Any]:
        """This rank's figures since the loader was made, as JSON: what it delivered, and where the time went.

        `waited_seconds` of `elapsed_seconds` is how long the loop waited for batches. `stage_seconds` has the workers'
        time in reading, decoding, each function and collating. docs/training.md explains all keys.

        Example:
            >>> stats = loader.stats()
            >>> slowest = max(stats["stage_seconds"], key=stats["stage_seconds"].get)
        """
        return self._stats.summary(self._assignment.latest.node)

    def _stop_running(self) -> None:
        if running := self._running():
            running.close()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._stop_running()
        self._catch_up()
        dataset: Any = self.dataset
        dataset.note_read_by_loader()
        if isinstance(self._epochs, FixedEpochs) and self._assignment.is_outdated:
            self._epochs.regroup(was_alone=self._assignment.latest.channel is None)
        self._running = ref(running := self._trail.iteration(self._epochs, self._batches))
        return running

    def _batches(self) -> Generator[Any, None, None]:
        self._catch_up()
        # A validation that is limited to its first batches means to get the same ones again.
        batches = self._epochs.batches(notice_replays=torch.is_grad_enabled(), evaluating=is_evaluating())
        yield from self._stats.awaited(batches, self._passes)
