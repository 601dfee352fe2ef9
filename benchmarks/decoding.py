"""JPEGs decoded by two workers, in wall time. Only each image's key and one pixel leave the workers."""

import time

import data
import peers
import spdl_loop
import torch
from measure import drain, race, report, require_same

import hf_shardsafe

RECORDS, BATCH = 6_000, 100


def digest(row):
    return {"__key__": row["__key__"], "pixel": row["jpg"].getpixel((9, 9))[0]}


def digests(rows):
    return list(map(digest, rows))


def run(root):
    files = data.shards(root, "jpeg", RECORDS)
    images = [(f"{number:08d}", data.jpeg(number % 200)) for number in range(RECORDS)]
    options = {"batch_size": BATCH, "num_workers": 2, "collate_fn": digests}

    def alone(chosen):
        return ({"__key__": key, "jpg": peers.pixels(content)} for key, content in chosen)

    def loader(dataset):
        return torch.utils.data.DataLoader(dataset, **options)

    loaders = {
        "hf_shardsafe": lambda: hf_shardsafe.DataLoader(peers.ours(files, True), **options),
        "stock datasets": lambda: loader(peers.stock(files, True)),
        "webdataset": lambda: loader(peers.web(files, True)),
        "Energon": lambda: peers.nvidia(files, True, 2, digest, BATCH),
        "SPDL": lambda: loader(peers.InWorkers(lambda some: spdl_loop.read(some, peers.DECODED), files)),
        "Pillow alone, from memory": lambda: loader(peers.InWorkers(alone, images)),
    }

    def pairs(batch):
        rows = (
            [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
            if isinstance(batch, dict)
            else batch
        )
        return [(row["__key__"], int(row["pixel"])) for row in rows]

    require_same({name: sorted(pair for batch in make() for pair in pairs(batch)) for name, make in loaders.items()})
    seconds = race(
        {name: lambda make=make: drain(make()) for name, make in loaders.items()}, time.perf_counter, budget=12
    )
    report(f"jpeg: {RECORDS:,} records decoded by 2 workers, wall time", seconds, RECORDS)
