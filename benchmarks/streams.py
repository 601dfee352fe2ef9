"""What `num_streams` and rebalancing cost, in CPU time and in bytes, on unindexed shards with a skewed filter.

The first shard keeps a tenth of its records, and the last nine tenths. The ranks of a job are threads here.
"""

import os
from functools import partial

from data import small_record, write_tar
from measure import drain
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe.storage.shard import traffic

BATCH_SIZE, STREAMS = 64, 16


def members(numbers):
    for number in numbers:
        yield f"{number:08d}.cls", b"%d" % number
        yield f"{number:08d}.txt", small_record(number)["txt"] * 6


def skewed(root, shards, each, copies=1):
    """The dataset and its bytes. Each shard is there `copies` times, as links, which spares the disk."""
    files = []
    for shard in range(shards):
        names = [root / f"skewed-{shards}-{each}" / f"{shard:03d}-{copy}.tar" for copy in range(copies)]
        write_tar(names[0], members(range(shard * each, (shard + 1) * each)))
        for name in names[1:]:
            os.link(names[0], name)
        files += map(str, names)
    dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True, index="off")
    kept = dataset.shuffle(seed=0).filter(lambda row: row["cls"] * 7919 % 1000 < 100 + 800 * row["cls"] / shards / each)
    return kept, sum(map(os.path.getsize, files))


def one_rank(dataset, workers, streams):
    """Returns the bytes that were read."""
    loader = hf_shardsafe.DataLoader(dataset, BATCH_SIZE, num_workers=workers, num_streams=streams, collate_fn=len)
    drain(loader)
    return loader.stats()["bytes_read"]


def job(dataset, streams):
    before = traffic.total
    simulate(dataset, 4, 2, BATCH_SIZE, num_streams=streams, most_steps=10**6)
    return traffic.total - before


def cpu_seconds():
    """Of this process, and of its workers that have ended."""
    return sum(os.times()[:4])


def compare(title, read, stored_bytes):
    print(f"\n{title}: {stored_bytes / 1e6:,.0f} MB")
    first = None
    for streams in (None, STREAMS):
        start = cpu_seconds()
        fetched, seconds = read(streams) / stored_bytes, cpu_seconds() - start
        first = first or seconds
        figures = f"{seconds:6.1f} CPU s   {first / seconds:4.0%} of the speed   {fetched:.2f}x the bytes"
        print(f"  num_streams={streams!s:5}{figures}", flush=True)


def run(root):
    one_rank(skewed(root, 2, 100)[0], 0, 2)  # so that no figure holds torch's import
    small, small_bytes = skewed(root, 16, 500)
    compare("8,000 records, 4 ranks with 2 workers each", partial(job, small), small_bytes)
    large, large_bytes = skewed(root, 24, 10_000, copies=8)
    compare("1.9 million records, 4 ranks with 2 workers each", partial(job, large), large_bytes)
    compare("The same on one rank with 2 workers", partial(one_rank, large, 2), large_bytes)
    compare("The same on one rank with no workers", partial(one_rank, large, 0), large_bytes)
