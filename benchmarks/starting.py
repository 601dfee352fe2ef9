"""The index scan, and the time to the first record."""

import tarfile
import time

import data
import peers
from measure import race, report, require_same

from hf_shardsafe.formats.base import ParseOptions
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.index.scan import scan
from hf_shardsafe.storage.local import describe_local
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig


def our_count(files):
    with Session() as session:
        return sum(
            scan(session, StorageConfig(), describe_local(file), Tar(), ParseOptions()).records for file in files
        )


def tarfile_count(files):
    keys = set()
    for file in files:
        with tarfile.open(file) as archive:
            keys.update(member.name.partition(".")[0] for member in archive)
    return len(keys)


def run(root):
    for kind, records in (("ustar", 12_000), ("pax", 12_000), ("jpeg", 6_000)):
        files = data.shards(root, kind, records)
        scans = {
            "hf_shardsafe": lambda files=files: our_count(files),
            "tarfile": lambda files=files: tarfile_count(files),
        }
        require_same({name: count() for name, count in scans.items()})
        report(f"{kind}: index scan with the files in the page cache, CPU time", race(scans), records)
    folder = data.shards(root, "ustar", 20_000, 10_000)[0].rpartition("/")[0]
    loads = {"hf_shardsafe": peers.ours, "stock datasets": peers.stock}
    firsts = {name: lambda load=load: next(iter(load(f"{folder}/*.tar"))) for name, load in loads.items()}
    require_same({name: first() for name, first in firsts.items()})
    report(
        "10,000 shards: load_dataset and the first record, wall time",
        race(firsts, time.perf_counter),
        10_000,
        "shards/s",
    )
