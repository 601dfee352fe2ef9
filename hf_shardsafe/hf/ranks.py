"""What the ranks of a job tell each other about their datasets."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets

from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, printable, redact
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.compose import SkipPast, Slice
from hf_shardsafe.pipeline.flows import Dealt
from hf_shardsafe.pipeline.indexed_shards import catalogs
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.shuffle import Shuffled
from hf_shardsafe.plan.hashing import digest

_unsent: dict[str, bytes] = {}
_split_so_far: dict[object, list[str]] = defaultdict(list)


def send_pending() -> None:
    """A trainer often starts the process group after the dataset is loaded."""
    if _unsent and (board := job.board()):
        while _unsent:
            load, features = _unsent.popitem()
            board.put(f"features/{load}/{job.live()[0]}", features)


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
        """None where there is no job, or no rank has files."""
        send_pending()
        if (board := job.board()) is None:
            return None
        features = None
        for rank in range(job.live()[1]):
            if (found := board.wait(f"features/{self.load}/{rank}", self.seconds)) is None:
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
        if (board := job.board()) is None:
            raise JobError("pool_ranks=True needs a process group. Call torch.distributed.init_process_group first.")
        pool = board.under("pool", job.next_ordinal("pool"))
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


def deciding_seeds(node: Node) -> list[int]:
    """Seeds that decide which records a step holds, and not just their order."""
    slices = (Slice, Dealt, SkipPast, Shuffled)
    steps = [step for step in node.walk() if isinstance(step, slices)]
    steps = [step for step in steps if not (getattr(step, "parts", None) and isinstance(step.inputs[0], Shuffled))]
    return [shuffle.seed for step in steps for shuffle in step.inputs[0].shuffles()]


def raise_conflict(board: job.JobStore) -> None:
    if conflict := board.peek("conflict"):
        raise JobError(conflict.decode())


def _knowledge(catalog: Catalog) -> str:
    known = catalog.known
    stated = {} if known.stats else {number: count for number, (count, _) in known.counts.items()}
    indexed = sorted(known.entries) if known.level == "counts" else []
    return f"{known.level} {digest(sorted(stated.items()), indexed)[:6]}"


def confirm_same_data(node: Node, members: Sequence[int] | None) -> None:
    """Ranks that split a dataset must hold the same one. The first leaves a digest; nobody waits."""
    send_pending()
    if (board := job.board()) is None:
        return
    sources, rank, group = catalogs(node), job.live()[0], digest(members)

    def confirm(topic: object, value: str, description: str, problem: str) -> None:
        # Each value takes a number only once, so a rank may split the same dataset again on its own.
        if value not in (earlier := _split_so_far[group, topic]):
            earlier.append(value)
        mine = printable(f"{value} rank {rank} has {description}")
        first, _, theirs = board.under("split", group, topic).settle(earlier.index(value), mine).partition(" ")
        if first != value:
            board.put("conflict", (message := f"{problem} ({mine.partition(' ')[2]}; {theirs})").encode())
            raise JobError(message)

    files = [shard for catalog in sources for shard in catalog.shards]
    confirm(
        "listing",
        listing := digest([(catalog.identity, catalog.listed_bytes) for catalog in sources]),
        f"{len(files)} file(s)" + (f" from {redact(files[0].url)}" if files else ""),
        "The ranks hold different file lists, and splitting those again would lose most records. "
        "Give every rank the same data_files, or pass pool_ranks=True to unite per-rank lists.",
    )
    confirm(
        listing,
        digest(levels := list(map(_knowledge, sources))),
        ", ".join(levels),
        "The ranks see different indexes or counts for the same files, so their parts would not fit together. "
        "Make the same .shardsafe folder and sidecars visible on every machine.",
    )
    parts = [step.settings() for step in node.walk() if getattr(step, "parts", None) or getattr(step, "fixed", None)]
    confirm(
        f"{listing}/parts",
        digest(parts),
        f"the shard() calls {parts}",
        "The ranks hold different parts of the dataset, and are splitting them again. On rank i, "
        "shard(world_size, i) is the rank split itself; for the same part on every rank, use take() or skip().",
    )
    if seeds := deciding_seeds(node):
        confirm(
            f"{listing}/seeds",
            digest(seeds),
            f"the seeds {seeds}",
            "The ranks shuffled with different seeds before take() or skip(), so they disagree on which records "
            "that selects. Use one seed on every rank.",
        )
