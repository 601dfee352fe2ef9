"""Ends while it holds an iterator of every kind, each in the middle of its pass."""

import sys
from pathlib import Path

import datasets
import torch
from support.hub_mock import HubMock
from support.shards import load, write_shards

import hf_shardsafe


async def later(row):
    return row


def pipelines(files):
    dataset = load(files)
    yield dataset
    yield dataset.iter(4)
    yield dataset.shuffle(seed=0, buffer_size=50).filter(bool).map(dict, batched=True, batch_size=5)
    yield load(files, index="off").shuffle(seed=0, buffer_size=50)
    yield dataset.decode(num_threads=2)
    yield dataset.map(later)
    yield hf_shardsafe.bucket_batches(dataset, key=lambda row: 0, batch_size=2)
    yield datasets.interleave_datasets([dataset, dataset.repeat(None)])
    yield dataset.to_stock()
    yield torch.utils.data.DataLoader(dataset, 4)
    yield hf_shardsafe.DataLoader(dataset, 4)
    yield hf_shardsafe.DataLoader(dataset.filter(bool), 4)
    yield hf_shardsafe.DataLoader(dataset, 4, steps_per_epoch=9)


folder = Path(sys.argv[1])
plain, compressed = write_shards(folder / "plain", [2000]), write_shards(folder / "gzip", [2000], compress=True)
hub = HubMock(folder / "plain").__enter__()
remote = f"{hub.files_url}/shard-000.tar"
with_workers = [hf_shardsafe.DataLoader(load(files), 4, num_workers=1) for files in (plain, remote)]
iterators = []
for rows in [*with_workers, load(compressed), *pipelines(plain), *pipelines(remote)]:
    iterators.append(iter(rows))
    next(iterators[-1])
print("all begun")
