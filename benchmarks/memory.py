"""Peak resident memory of a fresh process: over many records, with large records, and with many shards."""

import data
import loopback
from support.hub_mock import HubMock
from support.large_job import write_copies, write_sparse_tar

EPOCHS = """
dataset = load(arguments["files"], cache_dir=arguments["cache"])
loaded, dataset = memory("VmHWM"), dataset.shuffle(seed=0)
for epoch in range(arguments["epochs"]):
    dataset.set_epoch(epoch)
    for row in dataset:
        pass
print([loaded, memory("VmHWM")])
"""
LARGE_RECORDS = """
import torch  # or the first dataset would import it
from hf_shardsafe.storage.shard import traffic
before = memory("VmRSS")
dataset = load(arguments["files"], index=arguments["index"])
read_at_load, keys = traffic.total, set()
for row in dataset.shuffle(seed=0):
    keys.add(row["__key__"])
    del row
print([len(keys), read_at_load, memory("VmHWM") - before])
"""
MANY_SHARDS = """
import pickle, torch
dataset = load(arguments["files"]).shuffle(seed=0)
pickled = len(pickle.dumps(dataset))
loader = torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=1, collate_fn=lambda _: memory("VmRSS"))
print([pickled, max(resident for resident, _ in zip(loader, range(100)))])
"""


def many_records(root):
    print("\nustar: peak resident memory")
    base = None
    for records, epochs in ((40_000, 1), (400_000, 1), (40_000, 10)):
        files = data.shards(root, "ustar", records)
        loaded, peak = loopback.run_program(EPOCHS, files=files, cache=f"{root}/cache{epochs}", epochs=epochs)
        base = base or peak
        work, growth = (
            f"{records:7,} records, {epochs:2} epoch(s)",
            f"{peak - loaded:4.0f} MiB of it after load_dataset",
        )
        print(f"  {work}: {peak:5.0f} MiB ({growth})   {peak / base:.3f}x the first")


def large_records(root):
    print("\nA shuffled epoch from a loopback Hub: peak resident memory over that before load_dataset")
    for megabytes, records in ((0.1, 10_000), (1, 2000), (50, 32), (200, 8)):
        folder, each = root / f"records-of-{megabytes}", records // 4
        for shard in range(4):
            write_sparse_tar(folder / f"{shard}.tar", [int(megabytes * 1e6)] * each, first=shard * each)
        loopback.index(folder)
        with HubMock(folder) as hub:
            for index, name in (("auto", "index"), ("off", "no index")):
                count, read, peak = loopback.run_program(LARGE_RECORDS, hub, files=loopback.FILES, index=index)
                if count != records:
                    raise SystemExit("Records were lost.")
                loading = f"load_dataset read {read / 1e6:.1f} MB"
                print(
                    f"  {records:6,} records of {megabytes:4} MB, {name:8}: {peak:5.0f} MiB   ({loading})", flush=True
                )


def many_shards(root):
    print("\nIndexed local shards: the pickle of a shuffled dataset, and a forked worker's resident memory")
    base = None
    for count in (10, 100_000):
        write_copies(root / f"copies-{count}", count, records=100, payload=100)
        pickled, resident = loopback.run_program(MANY_SHARDS, files=f"{root}/copies-{count}/*.tar")
        base = base or resident
        print(f"  {count:7,} shards: {pickled:9,} bytes, {resident:4.0f} MiB ({resident - base:.0f} MiB more)")


def run(root):
    many_records(root)
    large_records(root)
    many_shards(root)
