"""What the ranks of a job tell each other while they load: their features and their file lists."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import datasets

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError
from hf_shardsafe.limits import Limits

_unsent: dict[str, bytes] = {}


def send_pending() -> None:
    """A trainer often starts the process group after the dataset is loaded."""
    if _unsent and (store := job.job_store()):
        while _unsent:
            load, features = _unsent.popitem()
            store.put(f"features/{load}/{job.live().rank}", features)


def announce_features(split: object, features: Any) -> str:
    """Tell ranks with no files what this load found (None: nothing), without waiting. Returns the load's name."""
    load = f"{split}/{job.next_ordinal('load', str(split))}"
    _unsent[load] = json.dumps(features.to_dict() if features else None).encode()
    while len(_unsent) > 256:  # no job, it seems
        del _unsent[next(iter(_unsent))]
    send_pending()
    return load


@dataclass(frozen=True)
class BorrowedFeatures:
    """The features of the first rank that has any, fetched when first needed, after the edits made since."""

    load: str
    seconds: float
    edits: tuple[Callable[[Any], Any], ...] = field(default=(), repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.load, self.seconds)  # a worker has no store to ask, and no row to describe

    def fetch(self) -> Any:
        """The features of the first rank that has files. None where there is no job, or no such rank."""
        send_pending()
        if (store := job.job_store()) is None:
            return None
        features = None
        for rank in range(job.live().world_size):
            if (found := store.wait(f"features/{self.load}/{rank}", self.seconds)) is None:
                raise JobError(
                    f"This rank has no files, and rank {rank} did not load its dataset within {self.seconds:g} s, "
                    "so the features are unknown. Use them after every rank has called load_dataset (outside "
                    "main_process_first), pass features=, or raise limits={'features_seconds': ...}."
                )
            if described := json.loads(found):
                features = datasets.Features.from_dict(described)
                break
        for edit in self.edits if features else ():
            features = edit(features)
        return features


def pooled(files: dict[str, list[str]], limits: Limits) -> dict[str, list[str]]:
    """The union of all ranks' lists, sorted, so that it is the same for any way of dealing them out."""
    rank, world_size = job.live()
    everyone = [files]
    if world_size > 1:
        if (store := job.job_store()) is None:
            raise JobError("pool_ranks=True needs a process group. Call torch.distributed.init_process_group first.")
        pool = store.under("pool", job.next_ordinal("pool"))
        pool.put(rank, json.dumps(files).encode())
        everyone = []
        for other in range(world_size):
            if (found := pool.wait(other, limits.wait_seconds)) is None:
                raise JobError(
                    f"pool_ranks=True is a collective call, and rank {other} did not make it within "
                    f"{limits.wait_seconds:g} s. Call it on every rank, outside main_process_first."
                )
            everyone.append(json.loads(found))
    splits = dict.fromkeys(split for lists in everyone for split in lists)
    return {split: sorted({url for lists in everyone for url in lists.get(split, [])}) for split in splits}
