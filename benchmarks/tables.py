"""Preparing a subset and a join of 10 million rows, and what they add to a worker's memory.

No table of metadata is published, so the first subset or join on a machine also has to read the keys from the shards.
That is measured as "keys", and the later cases find them cached. It needs 15 GB of disk and over 3 GB of memory, and
takes several minutes. `python benchmarks/tables.py RECORDS` runs it at another size.
"""

import json
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

RECORDS = 10_000_000
SHARDS = 100
ROWS_READ = 100_000
DIGITS = 9
CHECKSUM = slice(148, 154)


def write_shard(path, numbers):
    """Records of one member, 000000123.cls, whose label is the key's last digit. `tarfile` would take minutes."""
    header = tarfile.TarInfo("0" * DIGITS + ".cls")
    header.size = 1
    first = header.tobuf(tarfile.USTAR_FORMAT)
    records = np.tile(np.frombuffer(first + b"0".ljust(512, b"\0"), np.uint8), (len(numbers), 1))
    digits = numbers[:, None] // 10 ** np.arange(DIGITS)[::-1] % 10
    checksums = int(first[CHECKSUM], 8) + digits.sum(axis=1)
    records[:, :DIGITS] = digits + ord("0")
    records[:, CHECKSUM] = checksums[:, None] // 8 ** np.arange(6)[::-1] % 8 + ord("0")
    records[:, 512] = digits[:, -1] + ord("0")
    path.write_bytes(records.tobytes() + bytes(1024))


def make_data(folder, records):
    (folder / "shards").mkdir(parents=True)
    for shard, numbers in enumerate(np.array_split(np.arange(records), SHARDS)):
        write_shard(folder / "shards" / f"{shard:03d}.tar", numbers)
    numbers = np.random.default_rng(0).permutation(records)
    keys = pc.ascii_lpad(pa.array(numbers).cast(pa.string()), DIGITS, "0")
    captions = pc.binary_join_element_wise("a photo of the thing that has the number", keys, " ")
    table = pa.table({"key": keys, "caption": captions, "number": numbers})
    pq.write_table(table, folder / "all.parquet")
    pq.write_table(table.filter(numbers % 2 == 0), folder / "half.parquet")
    pyarrow.csv.write_csv(table, folder / "all.csv")


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def peak_megabytes():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def checked_peak(rows):
    """Runs in the worker."""
    assert all(row["cls"] == row.get("number", int(row["__key__"])) % 10 for row in rows)
    return peak_megabytes()


def measure(folder, case):
    """One case, in a process of its own. The worker is forked from it, and so inherits what preparing left behind."""
    import hf_shardsafe

    _ = hf_shardsafe.join, hf_shardsafe.metadata, hf_shardsafe.subset  # imports are not part of preparing
    steps = {
        "plain": lambda ds: ds,
        "metadata": lambda ds: hf_shardsafe.metadata(ds) and ds,
        "keys": lambda ds: hf_shardsafe.subset(ds, ["0" * DIGITS]) and ds,
        "subset": lambda ds: hf_shardsafe.subset(ds, f"{folder}/half.parquet", on="key"),
        "join": lambda ds: hf_shardsafe.join(ds, f"{folder}/all.parquet", on="key"),
        "join csv": lambda ds: hf_shardsafe.join(ds, f"{folder}/all.csv", on="key"),
    }
    loaded = hf_shardsafe.load_dataset(f"{folder}/shards", split="train", streaming=True, cache_dir=f"{folder}/cache")
    wall, cpu = time.perf_counter(), cpu_seconds()
    dataset = steps[case](loaded)
    figures = {"wall": time.perf_counter() - wall, "cpu": cpu_seconds() - cpu, "main": peak_megabytes()}
    cpu = cpu_seconds()
    steps[case](loaded)
    figures["cached"] = cpu_seconds() - cpu
    loader = hf_shardsafe.DataLoader(dataset.shuffle(seed=0), 1000, num_workers=1, collate_fn=checked_peak)
    figures["worker"] = max(islice(loader, ROWS_READ // 1000))
    for _ in range(2):  # the first round warms the process up
        cpu = cpu_seconds()
        read = sum(1 for _ in islice(dataset.shuffle(seed=0), ROWS_READ))
    print(json.dumps({**figures, "rate": read / (cpu_seconds() - cpu)}))


def in_new_process(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, check=True, timeout=1800
    ).stdout


def run(root, records=RECORDS):
    folder = root / "tables"
    make_data(folder, records)
    in_new_process("-m", "hf_shardsafe", "index", folder / "shards")
    plain = json.loads(in_new_process(__file__, folder, "plain"))
    print(f"\n{records:,} indexed records; a plain worker peaks at {plain['worker']:.0f} MB")
    print(f"  {'':10}{'first time':>24}{'peak':>10}{'cached':>9}{'worker':>10}   shuffled reading")
    for case in ("keys", "subset", "join", "join csv", "metadata"):
        found = json.loads(in_new_process(__file__, folder, case))
        times = f"{found['wall']:8.1f} s ({found['cpu']:5.1f} s CPU){found['main']:7,.0f} MB{found['cached']:7.2f} s"
        added = found["worker"] - plain["worker"]
        rate = f"{found['rate']:,.0f} rows/s, {found['rate'] / plain['rate']:.2f}x plain"
        print(f"  {case:10}{times}{added:+7.0f} MB   {rate}", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(scratch), *map(int, sys.argv[1:]))
