"""Reading with media left encoded, per CPU second, from the call that loads to the last record."""

import data
import peers
import spdl_loop
from datasets.distributed import split_dataset_by_node
from measure import drain, race, report, require_same

WORK = {"ustar": 12_000, "pax": 12_000, "jpeg": 6_000}


def run(root):
    for kind, records in WORK.items():
        files = data.shards(root, kind, records)
        readers = {
            "hf_shardsafe": peers.ours,
            "stock datasets": peers.stock,
            "webdataset": peers.web,
            "Energon": peers.nvidia,
            "SPDL": spdl_loop.read,
        }
        require_same({name: peers.essence(read(files)) for name, read in readers.items()})
        readers["SPDL, nothing decoded"] = lambda files: spdl_loop.read(files, None)
        seconds = race({name: lambda read=read, files=files: drain(read(files)) for name, read in readers.items()})
        report(f"{kind}: {records:,} records, CPU time", seconds, records)
    for kind, records in (("ustar", 400_000), ("jpeg", 64_000)):
        split_and_shuffled(data.shards(root, kind, records), kind, records)


def split_and_shuffled(files, kind, records):
    dataset = peers.ours(files)
    parts = [split_dataset_by_node(dataset.shuffle(seed=0), rank, 8) for rank in range(8)]
    require_same(
        {"in order": [row["__key__"] for row in dataset], "split": sorted(r["__key__"] for p in parts for r in p)}
    )
    runners = {"shuffled over 8 ranks": lambda: [drain(part) for part in parts], "in order": lambda: drain(dataset)}
    report(f"{kind}: {records:,} records, CPU time of all ranks", race(runners, budget=12), records)
