"""A loader's state for 100,000 shards, and the work of a resume after many others."""

import json
import os
import tarfile
import time
import uuid
from itertools import islice
from random import Random

from support.shard_cases import pack
from support.shards import load, members_of, write_shards
from support.simulation import simulate

import hf_shardsafe

SHARDS, ADDED = 100_000, 1000
WORLD_SIZES = [8, 5, 7, 4, 6, 3, 8, 8]
STEPS = 30


def write_sparse(folder, names, counts):
    """Each has one record with about a gigabyte of zeros, which take no room. A sidecar states other counts."""
    folder.mkdir(exist_ok=True)
    for name in names:
        draw = Random(name)
        number, zeros = draw.randrange(10**6), tarfile.TarInfo()
        zeros.name, zeros.size = f"{number:06d}.bin", 512 * draw.randrange(1_900_000, 2_000_000)
        (folder / name).write_bytes(pack(members_of(number))[:1024] + zeros.tobuf(tarfile.USTAR_FORMAT))
        os.truncate(folder / name, 1536 + zeros.size + 1024)
        counts[name] = draw.randrange(9000, 10_000)
    (folder / "sizes.json").write_text(json.dumps(counts))


def cpu_seconds(call):
    began = time.process_time()
    result = call()
    return result, time.process_time() - began


def large_state(folder, names):
    def loader():
        dataset = load(folder / "*.tar", columns=["cls"]).shuffle(seed=0)
        return hf_shardsafe.DataLoader(dataset, 32, rank=0, world_size=1024)

    counts = {}
    write_sparse(folder, names[:SHARDS], counts)
    before = loader()
    state, first = cpu_seconds(before.state_dict)
    later = min(cpu_seconds(before.state_dict)[1] for _ in range(5))
    # The counts are made up, so the steps are written into the state and not taken.
    history = ["world_size=1024 num_workers=8 batch_size=32 remainder=pad drop_last=false steps=9000"]
    state = {**state, "history": history, "details": "shuffled_for=1024"}
    write_sparse(folder, names[SHARDS:], counts)
    after = loader()
    _, resume = cpu_seconds(lambda: after.load_state_dict(state))
    sizes = [len(json.dumps(one)) / 1e6 for one in (state, after.state_dict())]
    print(f"  {folder.name:16}{sizes[0]:7.2f} MB{first:9.1f} s{later * 1e3:8.2f} ms{resume:12.1f} s{sizes[1]:10.2f} MB")


def documents_for_each_resume(folder):
    calls = []

    def tokenize(batch):
        calls[-1] += len(batch["cls"])
        return batch

    dataset = load(write_shards(folder, [5000] * 8)).select_columns("cls").shuffle(seed=0, buffer_size=200)
    dataset, state = dataset.map(tokenize, batched=True, batch_size=100), None
    for ranks in WORLD_SIZES:
        calls.append(0)
        state = simulate(dataset, ranks, 2, 8, state, STEPS).states[0]
    return [round(count / ranks) for count, ranks in zip(calls, WORLD_SIZES, strict=True)]


def run(root):
    print(f"\nA state for {SHARDS:,} shards, and a resume with {ADDED:,} more")
    print(f"  {'names':16}      size  first call   later calls   the resume   size then")
    total, draw = SHARDS + ADDED, Random(0)
    large_state(root / "numbered", [f"train-{number:06d}.tar" for number in range(total)])
    large_state(root / "random", list(islice(iter(lambda: f"{uuid.UUID(int=draw.getrandbits(128))}.tar", ""), total)))
    print(f"\nDocuments that a rank's batched map gets for {STEPS} steps, on the world sizes {WORLD_SIZES} in turn")
    print(f"  {documents_for_each_resume(root / 'documents')}")
