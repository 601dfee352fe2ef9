"""Making sure that the ranks which split a dataset hold the same one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.store import JobStore
from hf_shardsafe.errors import JobError, printable, redact
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.slice.rules import fixed_part, selecting_seeds
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.plan.hashing import digest

_split_so_far: dict[object, list[str]] = defaultdict(list)


def raise_conflict(store: JobStore) -> None:
    if conflict := store.peek("conflict"):
        raise JobError(conflict.decode())


def confirm_same_data(node: Node, members: Sequence[int] | None = None) -> None:
    """Raise if another rank has split a different dataset. Each compares its digest with the first, so none waits."""
    if (store := job.job_store()) is None:
        return
    sources, rank, group = sources_of(node), job.live().rank, digest(members)

    def confirm(topic: object, value: str, description: str, problem: str) -> None:
        # Each value takes a number only once, so a rank may split the same dataset again on its own.
        if value not in (earlier := _split_so_far[group, topic]):
            earlier.append(value)
        mine = printable(f"{value} rank {rank} has {description}")
        first, _, theirs = store.under("split", group, topic).settle(earlier.index(value), mine).partition(" ")
        if first != value:
            store.put("conflict", (message := f"{problem} ({mine.partition(' ')[2]}; {theirs})").encode())
            raise JobError(message)

    files = [shard for source in sources for shard in source.shards]
    confirm(
        "listing",
        listing := digest([(source.identity, source.stored_bytes) for source in sources]),
        f"{len(files)} file(s)" + (f" from {redact(files[0].url)}" if files else ""),
        "The ranks hold different file lists, and splitting those again would lose most records. "
        "Give every rank the same data_files, or pass pool_ranks=True to unite per-rank lists.",
    )
    confirm(
        listing,
        digest(levels := [source.knowledge for source in sources]),
        ", ".join(levels),
        "The ranks see different indexes or counts for the same files, so their parts would not fit together. "
        "Make the same .shardsafe folder and sidecars visible on every machine.",
    )
    parts = list(filter(None, map(fixed_part, node.walk())))
    confirm(
        f"{listing}/parts",
        digest(parts),
        f"the shard() calls {parts}",
        "The ranks hold different parts of the dataset, and are splitting them again. On rank i, "
        "shard(world_size, i) is the rank split itself; for the same part on every rank, use take() or skip().",
    )
    if seeds := selecting_seeds(node):
        confirm(
            f"{listing}/seeds",
            digest(seeds),
            f"the seeds {seeds}",
            "The ranks shuffled with different seeds before take() or skip(), so they disagree on which records "
            "that selects. Use one seed on every rank.",
        )
