"""Writing numbered records, and reading them back as numbers."""

import gzip
import json
import os
import random
import tarfile
from contextlib import contextmanager
from functools import partial

import datasets
from datasets.distributed import split_dataset_by_node

import hf_shardsafe
from support.shard_cases import pack


def members_of(number, payload=0):
    members = [(f"{number:06d}.cls", b"%d" % number), (f"{number:06d}.json", json.dumps({"n": number}).encode())]
    return members + [(f"{number:06d}.bin", random.Random(number).randbytes(payload))] * bool(payload)


def write_shards(
    folder, counts, first=0, payload=0, compress=False, fmt=tarfile.USTAR_FORMAT, name="shard", members=None
):
    """Records are numbered from `first` in their `cls`. Returns the shards' pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    members = members or partial(members_of, payload=payload)
    suffix = ".tar.gz" if compress else ".tar"
    for shard, count in enumerate(counts):
        data = pack([member for number in range(first, first + count) for member in members(number)], fmt)
        (folder / f"{name}-{shard:03d}{suffix}").write_bytes(gzip.compress(data, 1, mtime=0) if compress else data)
        first += count
    return str(folder / f"{name}-*{suffix}")


def change_unnoticed(shard, change):
    """Rewrite a file and keep its modification time."""
    before = shard.stat()
    shard.write_bytes(change(shard.read_bytes()))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def load(files, builder="webdataset", streaming=True, **options):
    files = files if isinstance(files, list | dict) else str(files)
    return hf_shardsafe.load_dataset(builder, data_files=files, split="train", streaming=streaming, **options)


@contextmanager
def unregistered():
    hf_shardsafe.unregister()
    yield
    hf_shardsafe.register()


def stock(files, streaming=True, **options):
    with unregistered():
        return datasets.load_dataset("webdataset", data_files=files, split="train", streaming=streaming, **options)


def numbers(rows):
    return [int(row["cls"]) for row in rows]


def batches(loader):
    return [batch["cls"].tolist() for batch in loader]


def flat(lists):
    return [item for items in lists for item in items]


def by_rank(dataset, world_size, epoch=None):
    parts = [split_dataset_by_node(dataset, rank, world_size) for rank in range(world_size)]
    for part in parts if epoch is not None else ():
        part.set_epoch(epoch)
    return [numbers(iter(part)) for part in parts]


def through_json(state):
    return json.loads(json.dumps(state))
