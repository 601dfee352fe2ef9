"""A split whose repeated records stand at the very end, once the ranks' last batches are put in a row.

Accelerate's `gather_for_metrics` can only cut rows off that end. With 53 records on 4 ranks and batches of 5, each
rank delivers 14. The usual split gives the ranks 14, 13, 13 and 13 records of their own; this one, 14, 14, 14 and 11.
"""

from __future__ import annotations

from hf_shardsafe.plan.schedule import Read, Schedule, Topology, quota


def last_batch_size(total: int, world_size: int, batch_size: int) -> int:
    """The size of the last batch, which padding makes the same on every rank."""
    return (quota(total, world_size, 0, "pad") - 1) % batch_size + 1


def records_in_last_step(total: int, world_size: int, last_batch: int) -> int:
    """How many records the last batches of all ranks hold together, not counting padding."""
    return total - (quota(total, world_size, 0, "pad") - last_batch) * world_size


def padded_last(total: int, topology: Topology, last_batch: int, rank: int, worker: int) -> list[Read]:
    """What a worker reads when the padding stands last. Its batches have the same sizes as in the usual split."""
    schedule = Schedule(total, topology, shorten=False)
    records = records_in_last_step(total, topology.world_size, last_batch)
    padding_before = max(rank * last_batch - records, 0)
    padding = max((rank + 1) * last_batch - records, 0) - padding_before

    sizes = schedule.delivered(rank)
    last_worker = (schedule.steps(rank) - 1) % topology.num_workers
    sizes[last_worker] -= padding
    start = rank * schedule.quota(rank) - padding_before + int(sizes[:worker].sum())
    stop = start + int(sizes[worker])
    reads = [Read((start, stop), start, stop)] if start < stop else []
    if worker == last_worker:
        repeated = range(stop - padding, stop)  # the nearest records, so no other file is opened as a rule
        reads += [Read((at % total, at % total + 1), at % total, at % total + 1) for at in repeated]
    return reads
