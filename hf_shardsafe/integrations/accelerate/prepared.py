"""`Accelerator.prepare` for `hf_shardsafe.DataLoader`.

Left alone, Accelerate makes a plain loader of the same dataset, without our states, options and equal steps. It can be
told to leave a loader as it is, but then tells that loader nothing of its devices or its mesh. So
`Accelerator.prepare_data_loader` is wrapped once one of our loaders is made. It acts on no other.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import wraps
from typing import Any
from weakref import ref

from accelerate import Accelerator, DistributedType
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from torch.utils import data

from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import RankInfo
from hf_shardsafe.errors import ShardSafeError, StateError
from hf_shardsafe.integrations.accelerate.gathering import Count, gather_by_count

_wrapped: set[type] = set()


def keep_through_prepare(loader_class: type) -> None:
    """From now on, `prepare` gives a `PreparedLoader` for each loader of this class."""
    if loader_class in _wrapped:
        return
    _wrapped.add(loader_class)
    stock = Accelerator.prepare_data_loader

    @wraps(stock)
    def prepare(accelerator: Any, data_loader: Any, device_placement: Any = None, *args: Any, **options: Any) -> Any:
        needs_own_loader = accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM)
        if issubclass(type(data_loader), loader_class) and not needs_own_loader:
            on_device = accelerator.device_placement if device_placement is None else device_placement
            data_loader = PreparedLoader(data_loader, accelerator, on_device=on_device)
        return stock(accelerator, data_loader, device_placement, *args, **options)

    Accelerator.prepare_data_loader = prepare


def _data_parallel_rank(accelerator: Any) -> RankInfo:
    """This process's data-parallel rank on Accelerate's mesh, which Accelerate only shows by splitting a dataset."""
    probe = data.DataLoader(data.ChainDataset([]))
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    split = prepare_data_loader(probe, dispatch_batches=False, torch_device_mesh=mesh).dataset
    return RankInfo(getattr(split, "process_index", 0), getattr(split, "num_processes", 1))


class _Source:
    """Our loader as the base of a prepared one, which fetches a batch ahead of the one that it hands out.

    It has no `state_dict`, since Accelerate would call that at every step on every rank.
    """

    def __init__(self, loader: Any, prepared: Any) -> None:
        self.loader, self._prepared = loader, ref(prepared)
        self._count: Count | None = None

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def collate_fn(self, rows: Any) -> Any:
        """The loader's collate function, as a method, by which `read_through_original` recognises a copy."""
        return self.loader.collate_fn(rows)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and end an iteration that is still open. Accelerate calls this before every pass."""
        self.loader._stop_running()
        if epoch != self.loader.epoch:
            self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        if job.live().world_size > 1:
            gather_by_count(self._prepared(), lambda: self._count)
        batches = self._one_behind(iter(self.loader))
        self.loader._running = ref(batches)  # so that a new iteration, or a loaded state, ends this one
        return batches

    def _one_behind(self, batches: Any) -> Generator[Any, None, None]:
        """Yield `batches`, and keep the loader's state and `Count` one behind, at the batch that the user has."""
        loader = self.loader
        epochs, trail = loader._epochs, loader._trail
        handed_out = fetched = epochs.opening()
        fetched_count = None
        try:
            with closing(batches):
                for batch in batches:
                    handed_out, fetched = fetched, epochs.bookmark()
                    trail.looked_back_at = handed_out
                    rows, records = loader._passes.latest_rows
                    lengths = (rows, loader.batch_size) if loader.batch_size else ()
                    self._count, fetched_count = fetched_count, Count(records, lengths)
                    yield batch
        except BaseException:
            self._count = None
            if epochs.bookmark().epoch == fetched.epoch:  # else the user has chosen another epoch meanwhile
                epochs.go_back_to(handed_out)
            raise
        finally:
            trail.looked_back_at = None
        self._count = fetched_count
        epochs.is_set_by_user = False  # a prepared loader advances its epoch even after `set_epoch`


class PreparedLoader(DataLoaderShard):  # type: ignore[misc]
    """Accelerate's loader around ours. It moves batches to the device, and tells `accumulate` of an epoch's end."""

    _is_accelerate_prepared = True

    def __init__(self, loader: Any, accelerator: Any, *, on_device: bool) -> None:
        device = accelerator.device if on_device else None
        super().__init__(loader.dataset, device, _drop_last=loader.drop_last, _non_blocking=accelerator.non_blocking)
        ranks = loader._assignment.keep_level(_data_parallel_rank(accelerator)).world_size
        if accelerator.split_batches and loader.batch_size:
            whole_size = vars(loader).setdefault("_size_before_split", loader.batch_size)
            if whole_size % ranks:
                raise ShardSafeError(f"With split_batches, batch_size={whole_size} must divide among {ranks} ranks.")
            vars(loader)["batch_size"] = whole_size // ranks  # torch forbids setting it
        self.base_dataloader = _Source(loader, self)
        self.use_stateful_dataloader = accelerator.use_stateful_dataloader  # then `save_state` includes it
        self._ranks = ranks

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.base_dataloader.loader)

    @property
    def iteration(self) -> int:
        """Accelerate's name for the epoch, which our loader counts by itself."""
        return int(self.base_dataloader.loader.epoch)

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        pass

    @property
    def total_batch_size(self) -> int:
        return int((self.batch_size or 1) * self._ranks)

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader.set_epoch(epoch)

    def state_dict(self) -> Any:
        return self.base_dataloader.loader.state_dict()


def read_through_original(copy: Any) -> bool:
    """Make a copy of a `PreparedLoader`, as `skip_first_batches` gives, read our loader. Returns whether it is one."""
    source = getattr(copy.collate_fn, "__self__", None)
    if not isinstance(source, _Source):
        return False
    source.set_epoch(copy.iteration)
    if copy.skip_batches and source.loader._passes.is_resuming and source.loader._epochs.opening().is_within_epoch:
        raise StateError("The loader continues from its loaded state already. Leave out skip_first_batches.")
    copy.base_dataloader = _Source(source.loader, copy)
    return True
