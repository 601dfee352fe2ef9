"""Steps after loading, and the build that `streaming=False` makes, per CPU second."""

import data
import peers
from measure import drain, race, report, require_same

RECORDS = 12_000
STEPS = {
    ".map": lambda dataset: dataset.map(lambda row: {"length": len(row["txt"])}),
    ".batch(64)": lambda dataset: dataset.batch(64),
    '.with_format("torch")': lambda dataset: dataset.with_format("torch"),
}
LOADS = {"hf_shardsafe": peers.ours, "stock datasets": peers.stock}


def run(root):
    files = data.shards(root, "ustar", RECORDS)
    for title, step in STEPS.items():
        require_same({name: list(iter(step(load(files)))) for name, load in LOADS.items()})
        seconds = race({name: lambda load=load, step=step: drain(step(load(files))) for name, load in LOADS.items()})
        report(f"ustar: {title}, CPU time", seconds, RECORDS)
    builds = {
        name: lambda load=load: load(files, streaming=False, download_mode="force_redownload")
        for name, load in LOADS.items()
    }
    require_same({name: build().to_list() for name, build in builds.items()})
    report("ustar: the non-streaming build, CPU time", race(builds), RECORDS)
