"""One of 1,024 ranks, with 8 workers, on 2,176 remote shards: how well its batches mix, and what it fetches."""

from support.hub_mock import HubMock
from support.large_job import SHARDS, read_one_rank, replace_index_by_counts, write_copies
from support.shards import load


def run(root):
    print(f"\nOne of 1,024 ranks x 8 workers on {SHARDS:,} shards over HTTP")
    print(f"  {'':52}shards in a batch of 32   fetched   requests   shards read")
    for records, payload in ((5000, 100_000), (10_000, 20_000)):
        folder = root / f"large-job-{payload}"
        record_bytes = write_copies(folder, SHARDS, records, payload)
        with HubMock(folder) as hub:
            for kind in ("shuffled, index", "shuffled, no index", "in order, counts"):
                if kind.endswith("counts"):
                    replace_index_by_counts(folder, records)
                index = "off" if kind.endswith("no index") else "auto"
                dataset = load(f"{hub.files_url}/{{000000..{SHARDS - 1:06d}}}.tar", index=index)
                cost = read_one_rank(hub, dataset.shuffle(seed=0) if "shuffled" in kind else dataset, record_bytes)
                work = f"{records:6,} records of {payload // 1000:3} KB a shard, {kind}"
                figures = f"{cost.shards_in_a_batch:21.1f}{cost.fetched:9.2f}x{cost.requests:11,}{cost.shards_read:14}"
                print(f"  {work:54}{figures}", flush=True)
