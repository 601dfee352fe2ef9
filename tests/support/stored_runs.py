"""The interrupted runs in tests/samples/runs, and how to continue them.

This uses public names only, so that the same code drives an old release (see record_runs.py) and today's package.
"""

import gzip
import io
import json
import multiprocessing
import shutil
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

import hf_shardsafe
from support.shard_cases import pack
from support.shards import flat, load, members_of, write_shards

RUNS = Path(__file__).parents[1] / "samples" / "runs"
COUNTS = [41, 0, 27, 3, 19]


def token_members(number):
    tokens = io.BytesIO()
    np.save(tokens, np.arange(10 * number, 10 * number + 1 + number % 5, dtype="<i4"))
    return [(f"{number:06d}.npy", tokens.getvalue())]


def write_data(folder):
    """A state holds marks of the shards' bytes, so these must never change."""
    write_shards(folder / "plain", COUNTS, members=lambda n: members_of(n, payload=3000 * (n % 5 == 0)))
    write_shards(folder / "other", [22, 15], first=100)
    write_shards(folder / "tiny", [2], first=200)
    write_shards(folder / "tokens", [30, 21], members=token_members)
    write_shards(folder / "counted", COUNTS)
    (folder / "counted" / "sizes.json").write_text(json.dumps({f"shard-{n:03d}.tar": c for n, c in enumerate(COUNTS)}))
    (folder / "broken").mkdir()
    damaged = [(f"{n}.cls", b"x" if n % 9 == 5 else b"%d" % n) for n in range(80)]
    (folder / "broken" / "shard-000.tar").write_bytes(pack(damaged))
    shutil.copytree(RUNS / "gzip", folder / "gzip")  # another release of zlib may write other bytes
    return folder


def read_samples(path):
    with gzip.open(path, "rt") as lines:
        return {sample["name"]: sample for sample in map(json.loads, lines)}


@cache
def loaded(data, name, **options):
    return load(data / name / "shard*", cache_dir=data / "cache", **options)


def records(data, name="plain", **options):
    return loaded(data, name, **options).select_columns("cls")


def shuffled(data, name="plain", **options):
    return records(data, name, **options).shuffle(seed=5, buffer_size=12)


def filtered(data, name="plain", **options):
    return shuffled(data, name, **options).filter(lambda row: row["cls"] % 3)


def skipping(data, **options):
    return shuffled(data, "broken", on_error="skip", max_error_rate=1, **options)


def lopsided(data, **options):
    """The last of three ranks runs out after a few rows."""
    return records(data, **options).filter(lambda row: row["cls"] < 64)


def packed(dataset):
    """Gives no, one or two rows for each."""

    def spread(batch):
        return {"cls": [number + 1000 * copy for number in batch["cls"] for copy in range(number % 3)]}

    return dataset.map(spread, batched=True, batch_size=7, features=dataset.features)


def numbered(dataset):
    return dataset.map(lambda row, index: {"cls": row["cls"] + 1000 * index}, with_indices=True)


def mix(first, second, strategy="first_exhausted"):
    return interleave_datasets([first, second], [0.6, 0.4], seed=1, stopping_strategy=strategy)


def blocks(data):
    documents = loaded(data, "tokens")
    return hf_shardsafe.token_blocks(documents, "npy", 3).shuffle(seed=2, buffer_size=8).rename_column("npy", "cls")


def subset(data):
    keys = [f"{number:06d}" for number in range(90) if number % 7 < 4]
    return hf_shardsafe.subset(loaded(data, "plain"), keys).shuffle(seed=3, buffer_size=8)


def buckets(dataset, **options):
    return hf_shardsafe.bucket_batches(dataset, buffer_size=8, **options)


class Topology(NamedTuple):
    world_size: int
    num_workers: int
    batch_size: int


USUAL, WITH_WORKERS, ELSEWHERE = Topology(3, 0, 2), Topology(2, 2, 2), Topology(2, 0, 5)


class Stage(NamedTuple):
    """`until` is a number of steps, or a text that the state comes to hold. A list has the steps of each rank."""

    topology: Topology = USUAL
    until: int | str | list[int] = 3


@dataclass
class Run:
    dataset: Callable
    stages: tuple[Stage, ...] = (Stage(),)
    loader_options: dict = field(default_factory=dict)
    #: Steps that each rank applies to its own part.
    after_split: Callable | None = None
    #: Whether the rest can be read on another topology, unless version 1 began an agreed epoch.
    moves: bool = True
    #: How many batches of an endless run are compared.
    limit: int | None = None
    #: The dataset of the first stage, where the run has changed after it.
    before: Callable | None = None

    @property
    def topology(self):
        return self.stages[-1].topology

    def loader(self, data, topology, rank):
        dataset = self.part(data, rank, topology.world_size) if self.after_split else self.dataset(data)
        dataset.set_epoch(1)
        options = {**topology._asdict(), **self.loader_options}
        return hf_shardsafe.DataLoader(dataset, rank=rank, collate_fn=numbers_in, **options)

    def part(self, data, rank=1, world_size=3):
        part = split_dataset_by_node(self.dataset(data), rank, world_size)
        return self.after_split(part) if self.after_split else part


WORKERS = (Stage(WITH_WORKERS),)
THREE_TOPOLOGIES = (Stage(WITH_WORKERS, 3), Stage(Topology(4, 0, 1), 2), Stage(USUAL, 1))

SINCE_VERSION_1 = {
    "shuffled": Run(shuffled, THREE_TOPOLOGIES),
    "global order": Run(shuffled, THREE_TOPOLOGIES, {"global_order": True}),
    "sidecar counts": Run(lambda d: shuffled(d, "counted")),
    "gzip": Run(lambda d: shuffled(d, "gzip")),
    "token blocks": Run(blocks),
    "counted mix": Run(lambda d: mix(shuffled(d), shuffled(d, "other"), "all_exhausted")),
    "counted batches": Run(lambda d: shuffled(d).batch(3).shuffle(seed=1, buffer_size=4)),
    "counted take from endless": Run(lambda d: shuffled(d, "other").repeat(None).take(90)),
    "filter": Run(filtered),
    "skipping": Run(skipping),
    "bytes": Run(lambda d: shuffled(d, index="off"), WORKERS),
    "bytes in order": Run(lambda d: records(d, index="off")),
    "gzip bytes": Run(lambda d: shuffled(d, "gzip", index="off")),
    "batched map": Run(lambda d: packed(shuffled(d))),
    "rows shuffled in memory": Run(lambda d: packed(records(d)).shuffle(seed=3, buffer_size=9)),
    "batches": Run(lambda d: filtered(d).batch(2)),
    "numbered rows": Run(lambda d: numbered(filtered(d)), moves=False),
    "take": Run(lambda d: filtered(d).take(45), WORKERS),
    "skip after a filter": Run(lambda d: filtered(d).skip(11)),
    "skip of bytes": Run(lambda d: records(d, index="off").skip(11)),
    "skip after a batched map": Run(lambda d: packed(records(d)).skip(11)),
    "shard": Run(lambda d: shuffled(d, index="off").shard(2, 1)),
    "shard in order": Run(lambda d: records(d, index="off").shard(2, 1)),
    "take in order": Run(lambda d: lopsided(d).take(45)),
    "batches after a split": Run(
        lambda d: shuffled(d, index="off"), after_split=lambda part: part.skip(1).batch(2), moves=False
    ),
    "take after a split": Run(filtered, after_split=lambda part: part.take(14), moves=False),
    "filter after a split": Run(shuffled, after_split=lambda part: part.filter(lambda row: row["cls"] % 3)),
    "concatenation, first part": Run(lambda d: concatenate_datasets([filtered(d), shuffled(d, "other")])),
    "concatenation, second part": Run(
        lambda d: concatenate_datasets([filtered(d, "other"), shuffled(d, index="off")]), (Stage(until=6),)
    ),
    "repeat, second lap": Run(lambda d: filtered(d, "other").repeat(3), (Stage(until=6),)),
    "endless": Run(lambda d: filtered(d, "other").repeat(None), (Stage(WITH_WORKERS, 9),), limit=20),
    "endless, fewer records than ranks": Run(lambda d: records(d, "tiny").repeat(None), limit=6),
    "take from endless": Run(lambda d: filtered(d, "other").repeat(None).take(70)),
    "mix until one ends": Run(lambda d: mix(filtered(d), shuffled(d, "other"))),
    "mix until all end": Run(lambda d: mix(filtered(d), filtered(d, "other"), "all_exhausted"), WORKERS),
    "mix in turns": Run(lambda d: interleave_datasets([filtered(d), records(d, "other", index="off")])),
    "shuffled concatenation": Run(
        lambda d: concatenate_datasets([filtered(d), records(d, "other")]).shuffle(seed=2, buffer_size=10)
    ),
    "endless mix": Run(lambda d: mix(filtered(d).repeat(None), shuffled(d, "other").repeat(None)), limit=20),
}

REBALANCED = (Stage(until="redistributions"),)
SINCE_VERSION_2 = {
    "steps per epoch": Run(shuffled, (Stage(until=19),), {"steps_per_epoch": 7}, limit=20),
    "steps per epoch, agreed": Run(filtered, (Stage(until=14),), {"steps_per_epoch": 4}, limit=12),
    "global steps per epoch": Run(shuffled, loader_options={"steps_per_epoch": 2, "global_order": True}, limit=20),
    "drop_last": Run(lambda d: shuffled(d, remainder="drop"), THREE_TOPOLOGIES, {"drop_last": True}),
    "drop_last, agreed": Run(filtered, loader_options={"drop_last": True}),
    "subset": Run(subset),
    "filtered subset": Run(lambda d: subset(d).filter(lambda row: row["cls"] % 3)),
    "filtered token blocks": Run(lambda d: blocks(d).filter(lambda row: row["cls"][0] % 3)),
    "filtered sidecar counts": Run(lambda d: filtered(d, "counted")),
    "filtered gzip": Run(lambda d: filtered(d, "gzip")),
    "filtered counted mix": Run(lambda d: mix(shuffled(d), shuffled(d, "other")).filter(lambda row: row["cls"] % 3)),
    "counted concatenation": Run(lambda d: concatenate_datasets([shuffled(d), shuffled(d, "other").repeat(2)])),
    "skipping bytes": Run(lambda d: skipping(d, index="off")),
    "buckets by key": Run(lambda d: buckets(shuffled(d), key=lambda row: row["cls"] % 3, batch_size=3), WORKERS),
    "buckets by length": Run(
        lambda d: buckets(shuffled(d, index="off"), length=lambda row: 1 + row["cls"] % 5, max_total=7)
    ),
    "rebalanced": Run(lopsided, REBALANCED),
    "rebalanced bytes": Run(lambda d: lopsided(d, index="off"), REBALANCED),
    "rebalanced chunks": Run(lambda d: packed(lopsided(d)), REBALANCED),
    "in the padding": Run(lambda d: records(d).filter(lambda row: row["cls"] < 85), (Stage(until="repeated="),)),
    "in the padding, with rows left": Run(lambda d: numbered(lopsided(d)), (Stage(until=5),), moves=False),
    "moved filter": Run(filtered, THREE_TOPOLOGIES),
    "moved bytes": Run(lambda d: shuffled(d, index="off"), THREE_TOPOLOGIES),
    "moved gzip bytes": Run(lambda d: shuffled(d, "gzip", index="off"), THREE_TOPOLOGIES),
    "moved chunks": Run(lambda d: packed(records(d)).shuffle(seed=3, buffer_size=9), THREE_TOPOLOGIES),
    "moved buckets": Run(
        lambda d: buckets(shuffled(d), key=lambda row: row["cls"] % 3, batch_size=2), THREE_TOPOLOGIES
    ),
    "moved take": Run(lambda d: records(d).filter(lambda row: row["cls"] % 3).take(50), THREE_TOPOLOGIES),
    "moved repeat": Run(lambda d: filtered(d, "other").repeat(3), THREE_TOPOLOGIES),
    "moved endless, laps apart": Run(
        lambda d: records(d, "tiny").repeat(None), (Stage(Topology(2, 2, 8), 1), Stage(USUAL, 1)), limit=6
    ),
    "moved mix": Run(lambda d: mix(filtered(d), filtered(d, "other"), "all_exhausted"), THREE_TOPOLOGIES),
    "each rank's state": Run(lambda d: shuffled(d, remainder="keep"), (Stage(until=[5, 0, 2]),)),
    "each rank's state, agreed": Run(lambda d: packed(shuffled(d, remainder="keep")), (Stage(until=[5, 0, 99]),)),
    "before the first batch": Run(filtered, (Stage(until=0),)),
    "after the last batch": Run(shuffled, (Stage(until=15),), limit=4),
}


def part_of(data, numbers, **options):
    files = [str(data / "plain" / f"shard-{number:03d}.tar") for number in numbers]
    return load(files, cache_dir=data / "cache", **options).select_columns("cls").shuffle(seed=5, buffer_size=12)


def packed_tokens(dataset):
    documents = dataset.map(lambda row: {"cls": [10 * row["cls"] + token for token in range(1 + row["cls"] % 7)]})
    return hf_shardsafe.token_blocks(documents, "cls", 5)


def weighted(data, weight, then=lambda source: source, strategy="all_exhausted_without_replacement", **options):
    sources = [then(shuffled(data, name, **options)) for name in ("plain", "other")]
    return interleave_datasets(sources, [weight, 1 - weight], seed=1, stopping_strategy=strategy)


def changed(before, after, **options):
    return Run(after, (Stage(WITH_WORKERS, 3), Stage(USUAL, 1)), before=before, **options)


def by_key(dataset):
    return buckets(dataset, key=lambda row: row["cls"] % 3, batch_size=2)


def endless(source):
    return source.repeat(None)


VERSION_3 = {
    **{name: SINCE_VERSION_1[name] for name in ("shuffled", "bytes", "batched map", "take", "mix until all end")},
    **{name: SINCE_VERSION_2[name] for name in ("moved chunks", "moved buckets", "subset", "rebalanced")},
    "packed tokens": Run(lambda d: packed_tokens(shuffled(d)), moves=False),
    "streams": Run(shuffled, loader_options={"num_streams": 6}),
    "streams, agreed": Run(filtered, loader_options={"num_streams": 6}),
    "shards added": changed(lambda d: part_of(d, [0, 4]), shuffled),
    "index appeared": changed(lambda d: part_of(d, [0, 2], index="off"), filtered),
    "shard gone": changed(shuffled, lambda d: part_of(d, [0, 3, 4]), loader_options={"allow_missing": True}),
    "batched map removed": changed(lambda d: packed(shuffled(d, index="off")), lambda d: shuffled(d, index="off")),
    "other weights": changed(lambda d: weighted(d, 0.7), lambda d: weighted(d, 0.2)),
    "other weights, until all end": changed(
        lambda d: weighted(d, 0.7, strategy="all_exhausted"), lambda d: weighted(d, 0.5, strategy="all_exhausted")
    ),
    "other weights below buckets": changed(lambda d: by_key(weighted(d, 0.7)), lambda d: by_key(weighted(d, 0.2))),
    "other weights below packing": changed(
        lambda d: packed_tokens(weighted(d, 0.7)), lambda d: packed_tokens(weighted(d, 0.2)), moves=False
    ),
    "other weights, endless": changed(
        lambda d: weighted(d, 0.7, endless), lambda d: weighted(d, 0.2, endless), limit=20
    ),
}
ALL_RUNS = {**SINCE_VERSION_1, **SINCE_VERSION_2, **VERSION_3}
RECORDED = {1: SINCE_VERSION_1, 2: {**SINCE_VERSION_1, **SINCE_VERSION_2}, 3: VERSION_3}


def numbers_in(value):
    """Of a row, a batch, or a batch of batches."""
    if isinstance(value, dict):
        return numbers_in(value["cls"])
    return flat(map(numbers_in, value)) if isinstance(value, list | np.ndarray) else [int(value)]


def batches_of(loader, run):
    """To the end of the epoch, or of as many epochs as an endless run's limit takes."""
    if run.limit is None:
        return list(loader)
    return list(islice((batch for _ in range(run.limit) for batch in loader), run.limit))


def resumed_rank(run, data, state, topology, rank):
    loader = run.loader(data, topology, rank)
    loader.load_state_dict(state)
    return batches_of(loader, run)


def is_agreed(state):
    return (state[0] if isinstance(state, list) else state)["order"] == "agreed"


def loader_rest(run, data, state, topology):
    """Each rank's batches where a plan fixes them, and else the job's records.

    The ranks have no process group here, so none of them pads.
    """
    ranks = [resumed_rank(run, data, state, topology, rank) for rank in range(topology.world_size)]
    return sorted(flat(flat(ranks))) if is_agreed(state) else ranks


def dataset_rest(run, data, state):
    part = run.part(data)
    part.load_state_dict(state)
    return numbers_in(list(islice(part, run.limit)))


def in_process_group(world_size, function):
    """What `function(rank)` gives in each of so many forked processes, which are joined by gloo."""

    def main(rank, folder):
        try:
            meeting = {"init_method": f"file://{folder}/store", "timeout": timedelta(seconds=120)}
            dist.init_process_group("gloo", rank=rank, world_size=world_size, **meeting)
            Path(folder, f"{rank}.json").write_text(json.dumps(function(rank)))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            Path(folder, f"{rank}.error").write_text(traceback.format_exc())
            raise

    with tempfile.TemporaryDirectory() as folder:
        forking = multiprocessing.get_context("fork")
        processes = [forking.Process(target=main, args=(rank, folder)) for rank in range(world_size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        assert not (errors := [path.read_text() for path in Path(folder).glob("*.error")]), "\n".join(errors)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(world_size)]
