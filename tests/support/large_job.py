"""Datasets of thousands of shards that take no room, and one rank of a large job that reads them."""

import json
import os
import tarfile
from typing import NamedTuple

import numpy as np
from datasets.distributed import split_dataset_by_node

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.index.manifest import encode_index
from hf_shardsafe.index.scan import scan
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig

SHARDS, RANKS, WORKERS, BATCH = 2176, 1024, 8, 32
_MOST_LINKS = 10_000  # that a file system allows to one file


def write_sparse_tar(path, sizes, first=0):
    """A record for each size: a member of that many zeros, which take no room on the disk, and a label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for number, size in enumerate(sizes, first):
            for field, length in (("bin", size), ("txt", 8)):
                header = tarfile.TarInfo(f"{number:06d}.{field}")
                header.size = length
                file.write(header.tobuf())
                file.seek(length + -length % 512, os.SEEK_CUR)
        file.write(bytes(1024))


def write_copies(folder, shards, records, payload):
    """Hard links to one shard, and their index. Payloads vary by half. Returns the stored bytes of a mean record."""
    sizes = np.random.default_rng(0).integers(payload // 2, payload * 3 // 2 + 1, records).tolist()
    entries = []
    for number in range(shards):
        path = folder / f"{number:06d}.tar"
        if number % _MOST_LINKS:
            os.link(folder / f"{number - 1:06d}.tar", path)
        else:
            write_sparse_tar(path, sizes)
            with Session() as session:
                entry = scan(session, StorageConfig(), describe_local(str(path)), Tar(), ParseOptions())
        entries.append((path.name, entry, entry.pages))
    (folder / ".shardsafe").mkdir()
    for name, content in encode_index(entries, Tar.name).items():
        (folder / ".shardsafe" / name).write_bytes(content)
    return entry.size / records


def replace_index_by_counts(folder, records):
    (folder / ".shardsafe" / "index.parquet").unlink()
    (folder / "sizes.json").write_text(json.dumps({shard.name: records for shard in folder.glob("*.tar")}))


class RankCost(NamedTuple):
    rows: int
    shards_in_a_batch: float
    #: Over the stored bytes of the rows.
    fetched: float
    requests: int
    shards_read: int


def read_one_rank(hub, dataset, record_bytes, rank=517):
    """An epoch of one of 1,024 ranks, with 8 real workers."""
    import torch

    part = split_dataset_by_node(dataset, rank, RANKS)
    hub.reset()
    loader = torch.utils.data.DataLoader(part, BATCH, num_workers=WORKERS, collate_fn=_urls, timeout=120)
    batches = list(loader)
    rows, stats = sum(map(len, batches)), hub.stats()
    mixing = np.mean([len(set(batch)) for batch in batches if len(batch) == BATCH])
    fetched = stats["body_bytes"] / (rows * record_bytes)
    return RankCost(rows, float(mixing), fetched, stats["requests"], len(set().union(*batches)))


def _urls(rows):
    return [row["__url__"] for row in rows]
