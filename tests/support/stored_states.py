"""The datasets behind tests/samples/states-v2.json, and what is recorded of each."""

import json
import zlib
from itertools import islice

from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node

import hf_shardsafe
from support import stored
from support.shard_cases import pack
from support.shards import load, write_shards
from support.simulation import simulate
from support.stored import shuffled

SAVED_ON, OTHER_TOPOLOGY = (3, 2, 4), (2, 1, 5)


def write_data(folder):
    stored.write_data(folder)
    write_shards(folder / "packed", [200, 100], compress=True)
    (folder / "broken.tar").write_bytes(pack([(f"{n}.cls", b"x" if n % 9 == 5 else b"%d" % n) for n in range(200)]))
    return folder


def skipping(folder):
    return load(folder / "broken.tar", on_error="skip", max_error_rate=1, index="off")


def skipping_mix(folder):
    return interleave_datasets([skipping(folder), skipping(folder).map(dict)], [0.3, 0.7], seed=1)


def filtered(folder, **options):
    return shuffled(folder, **options).filter(lambda row: row["cls"] % 3)


DATASETS = {
    **{name: make for name, make in stored.DATASETS.items() if name != "global"},
    "gzip": lambda folder: shuffled(folder, "packed", index="off"),
    "rebalanced": lambda folder: load(folder / "small" / "*.tar").filter(lambda row: row["cls"] < 210),
    "endless": lambda folder: filtered(folder, index="off").repeat(None),
    "skipping mix": skipping_mix,
    "streams joined": lambda folder: concatenate_datasets([filtered(folder), shuffled(folder, "large")]),
    "take after filter": lambda folder: filtered(folder).take(150),
    "skip after filter": lambda folder: filtered(folder).skip(150),
    "take from endless": lambda folder: filtered(folder).repeat(None).take(300),
    "buckets": lambda folder: hf_shardsafe.bucket_batches(filtered(folder), key=lambda r: r["cls"] % 5, batch_size=2),
}


def checksum(value):
    return zlib.crc32(json.dumps(value).encode())


def part_of(dataset):
    return split_dataset_by_node(dataset, 1, 3)


def save(make, folder):
    part = part_of(make(folder))
    part.set_epoch(1)
    rows = iter(part)
    list(islice(rows, 9))
    return {"dataset": part.state_dict(), "loader": simulate(make(folder), *SAVED_ON, steps=5, epoch=1).states[0]}


def what_is_left(make, folder, states):
    """In the same batches on the same topology. On another, a plan fixes the batches, and else only the records."""
    part = part_of(make(folder))
    part.load_state_dict(states["dataset"])
    same = simulate(make(folder), *SAVED_ON, state=states["loader"], steps=4)
    left = {"dataset": checksum([row["cls"] for row in islice(part, 100)]), "same topology": checksum(same.batches)}
    if make is not DATASETS["endless"]:
        other = simulate(make(folder), *OTHER_TOPOLOGY, state=states["loader"])
        is_planned = states["loader"]["order"] == "planned"
        left["other topology"] = checksum(other.batches if is_planned else sorted(other.rows_without_padding))
    return left
