"""Scenarios for a job of four ranks. Each rank writes what it saw; the tests judge it."""

import json
import sys
import warnings
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from scenarios import trained
from support.shards import batches, load, numbers, through_json

from hf_shardsafe import DataLoader, ShardSafeError, token_blocks
from hf_shardsafe.distributed import job
from hf_shardsafe.hf import ranks
from hf_shardsafe.index import lookup

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
FILES = sorted(map(str, folder.glob("uneven/*.tar")))
THREE = FILES[:3]
SCENARIOS = []
scenario = SCENARIOS.append
scanned = []
lookup.scan = lambda *args, real=lookup.scan: scanned.append(args[2].url) or real(*args)


@contextmanager
def main_process_first():
    if rank:
        dist.barrier()
    yield
    if not rank:
        dist.barrier()


def lopsided(row):
    return row["cls"] < 40 or row["cls"] % 10 == 0


def early(row):
    return row["cls"] < 30


@scenario
def one_scan():
    dataset = split_dataset_by_node(load(FILES), rank, world)
    return {
        "steps": trained(torch.utils.data.DataLoader(dataset, 4, num_workers=2 * (rank % 2))),
        "scanned": scanned[:],
    }


@scenario
def shared_scan():
    scanned.clear()
    dataset = load(FILES, index="build", cache_dir=str(folder / f"cache{rank}"))
    return {"steps": trained(DataLoader(dataset, batch_size=4)), "scanned": scanned[:]}


@scenario
def empty_rank():
    with main_process_first():
        train = load(THREE[(rank - 1) % world :: world]).shuffle(seed=0).rename_column("json", "meta")
        validation = load([str(folder / "other.tar")] * (rank == 2))
    built = load(THREE[rank::world], streaming=False)
    return [list(train.features), list(validation.features), len(list(train)), list(built.features), len(built)]


@scenario
def features_wanted_too_early():
    with main_process_first():
        dataset = load(THREE[:rank], limits={"features_seconds": 0.5})
        try:
            return list(dataset.features)
        except ShardSafeError as error:
            return str(error)


@scenario
def pooled():
    dataset = load(THREE[rank::world], pool_ranks=True)
    built = load(THREE[rank::world], pool_ranks=True, streaming=False)
    return [list(dataset.features), trained(DataLoader(dataset, batch_size=5)), numbers(built)]


@scenario
def seeds_differ():
    loader = DataLoader(load(FILES).shuffle(seed=rank, buffer_size=10), batch_size=4)
    first = iter(loader)
    before = [next(first)["cls"].tolist() for _ in range(3)]
    state = through_json(loader.state_dict())
    resumed = DataLoader(load(FILES).shuffle(seed=rank, buffer_size=10), batch_size=3, num_workers=2)
    resumed.load_state_dict(state)
    return {"steps": before + trained(resumed), "state": state}


def agreed(remainder, keep=lopsided, **options):
    return DataLoader(load(FILES, remainder=remainder).filter(keep), batch_size=4, **options)


@scenario
def filtered():
    result = {remainder: trained(agreed(remainder)) for remainder in ("pad", "drop")}
    result["bytes"] = trained(DataLoader(load(FILES, index="off"), batch_size=4))
    return {**result, "keep": batches(agreed("keep")), "borrowed": trained(agreed("pad", early))}


@scenario
def filtered_resume():
    loader, steps, states = agreed("pad", num_workers=2), [], []
    for batch in loader:
        steps.append(batch["cls"].tolist())
        states.append(through_json(loader.state_dict()))
    rests = {}
    for done in (1, 3):
        resumed = agreed("pad", num_workers=2)
        resumed.load_state_dict(states[done - 1])
        rests[done] = trained(resumed)
    return {"steps": steps, "states": states, "rests": rests}


def doubled(batch):
    return {"cls": [number + 1000 * copy for number in batch["cls"] for copy in range(2)]}


@scenario
def packed_on_three_topologies():
    dataset = load(FILES, index="off").select_columns("cls").shuffle(seed=0, buffer_size=8).filter(lopsided)
    dataset = dataset.map(doubled, batched=True, batch_size=3)
    seen, states = [], [None]
    for world_size, num_workers, batch_size, steps in [(3, 2, 2, 3), (2, 0, 5, 2), (4, 1, 3, None)]:
        group = dist.new_group(list(range(world_size)))
        if rank < world_size:
            loader = DataLoader(dataset, batch_size, num_workers=num_workers, group=group)
            if states[0]:
                loader.load_state_dict(states[0])
            running = iter(loader)
            seen.append(batches(islice(running, steps)))
            states = [through_json(loader.state_dict())]
            dist.barrier(group)
            running.close()
        dist.broadcast_object_list(states)
    return seen


@scenario
def workers_differ():
    return trained(agreed("pad", num_workers=2 * (rank == 1)))


@scenario
def leaves_a_fixed_epoch():
    loader = agreed("pad", steps_per_epoch=2)
    return [batches(islice(loader, 1 if rank == 2 else None)), trained(loader)]


@scenario
def leaves_early():
    loader, steps = agreed("pad"), 0
    for _ in loader:
        steps += 1
        if (rank, steps) == (2, 2):
            break
    return [steps, len(trained(loader))]


@scenario
def fails():
    return len(batches(agreed("pad", lambda row: 1 / (row["cls"] != 61))))


@scenario
def replicas():
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    dataset = load(FILES).shuffle().filter(lopsided)
    by_group = batches(DataLoader(dataset, batch_size=4, group=groups[rank % 2]))
    explicit = batches(DataLoader(dataset, batch_size=4, rank=rank // 2, world_size=2))
    stated_twice = batches(DataLoader(split_dataset_by_node(dataset, rank // 2, 2), 4, rank=rank // 2, world_size=2))
    return [by_group, explicit, stated_twice]


@scenario
def some_ranks_only():
    if rank == 0:
        alone = len(batches(agreed("pad", rank=0, world_size=1)))
    ends = batches(agreed("pad", rank=rank // 3, world_size=2)) if rank in (0, 3) else []
    return [alone if rank == 0 else None, len(ends), len(trained(agreed("pad")))]


@scenario
def nested():
    node = split_dataset_by_node(load(FILES), rank // 2, 2)
    return [
        trained(DataLoader(split_dataset_by_node(node, rank % 2, 2), batch_size=4)),
        trained(DataLoader(node, batch_size=4, rank=rank % 2, world_size=2)),
        trained(DataLoader(split_dataset_by_node(load(FILES), rank, world), batch_size=4)),
    ]


@scenario
def tokens():
    loader = DataLoader(token_blocks(load(str(folder / "tokens.tar")), "npy", 10), batch_size=2, drop_last=True)
    return [len(loader), [batch["npy"].tolist() for batch in loader]]


@scenario
def lists_split_again():
    return batches(DataLoader(load(FILES[rank::world]), batch_size=4))


@scenario
def same_shard_everywhere():
    return len(DataLoader(load(FILES[:2]).shard(world, 0)))


@scenario
def levels_differ():
    return len(split_dataset_by_node(load(FILES[1:], index="off" if rank else "auto").take(0), rank, world).features)


@scenario
def seeds_before_skip():
    return len(split_dataset_by_node(load(FILES).shuffle(seed=rank).skip(5), rank, world))


results = {}
for run in SCENARIOS:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = {"value": run()}
        except (ShardSafeError, ZeroDivisionError) as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
    results[run.__name__] = {**outcome, "warnings": [str(w.message) for w in caught if "Shard" in w.category.__name__]}
    dist.barrier()
    job.job_store().erase("conflict")  # a real job would have ended
    dist.barrier()
assert not ranks._unsent
(folder / f"rank{rank}.json").write_text(json.dumps(results))
dist.destroy_process_group()
