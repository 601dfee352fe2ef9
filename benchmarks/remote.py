"""Shuffled epochs from a loopback Hub: with latency, for a consumer that takes 100 MB/s, and the CPU that they cost."""

from pathlib import Path

import data
import loopback
from support.hub_mock import HubMock

RECORDS, SHARDS, RATE = 24_000, 16, 100e6
CONSUMER = """
dataset = load(arguments["files"]).decode(False).shuffle(seed=0)
start, owed, size, keys = time.perf_counter(), 0, 0, set()
for row in dataset:
    keys.add(row["__key__"])
    size += len(row["jpg"]["bytes"])
    owed += len(row["jpg"]["bytes"]) / arguments["rate"]
    if owed > 0.02:  # a training step: time that is never won back after a wait
        time.sleep(owed)
        owed = 0
print([len(keys), size / (time.perf_counter() - start)])
"""
CPU = """
in_order = load(arguments["files"]).decode(False)
def seconds(dataset):
    start = time.process_time()
    assert sum(1 for _ in dataset) == arguments["records"]
    return time.process_time() - start
rounds = [(seconds(in_order), seconds(in_order.shuffle(seed=0))) for _ in range(9)]
print(list(map(min, zip(*rounds))))
"""


def with_latency(hub):
    rates = []
    for latency in (0, 0.05):
        hub.options.latency = latency
        hub.reset()
        count, rate = loopback.run_program(CONSUMER, hub, files=loopback.FILES, rate=RATE)
        if count != RECORDS:
            raise SystemExit("Records were lost.")
        rates.append(rate)
    hub.options.latency = 0
    requests = f"{hub.stats()['resolve']} resolver and {hub.stats()['cdn']} CDN requests"
    speeds = f"{rates[0] / 1e6:.0f} MB/s, and {rates[1] / 1e6:.0f} MB/s with 50 ms a request"
    return f"{speeds}: {rates[1] / rates[0]:.2f}x ({requests})"


def cpu_cost(hub):
    in_order, shuffled = loopback.run_program(CPU, hub, files=loopback.FILES, records=RECORDS)
    return f"{shuffled:.2f} s of CPU, and {in_order:.2f} s in order: {shuffled / in_order:.2f}x"


def run(root):
    folder = Path(data.shards(root, "jpeg", RECORDS, SHARDS)[0]).parent
    print(f"\njpeg: a shuffled epoch of {RECORDS:,} records in {SHARDS} shards from a loopback Hub")
    with HubMock(folder) as hub:
        for level in ("no index", "index"):
            if level == "index":
                loopback.index(folder)
            for measure in (with_latency, cpu_cost):
                print(f"  {level:9} {measure(hub)}", flush=True)
