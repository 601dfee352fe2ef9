"""A shuffled epoch from a loopback Hub with and without latency, for a consumer that takes 100 MB/s."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import data

RECORDS, SHARDS, RATE = 24_000, 16, 100e6
CONSUMER = """
import json, time, datasets, hf_shardsafe
files = "hf://datasets/org/name/*.tar"
dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True)
dataset = dataset.decode(False).shuffle(seed=0)
start, owed, size, keys = time.perf_counter(), 0, 0, set()
for row in dataset:
    keys.add(row["__key__"])
    size += len(row["jpg"]["bytes"])
    owed += len(row["jpg"]["bytes"]) / RATE
    if owed > 0.02:  # a training step: time that is never won back after a wait
        time.sleep(owed)
        owed = 0
print(json.dumps([len(keys), size / (time.perf_counter() - start)]))
"""


def run(root):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.hub_mock import HubMock

    folder = Path(data.shards(root, "jpeg", RECORDS, SHARDS)[0]).parent
    print(f"\njpeg: a shuffled epoch of {RECORDS:,} records in {SHARDS} shards from a loopback Hub, wall time")
    with HubMock(folder) as hub:
        for level in ("no index", "index"):
            if level == "index":
                subprocess.run([sys.executable, "-m", "hf_shardsafe", "index", folder], check=True, capture_output=True)
            rates = []
            for latency in (0, 0.05):
                hub.options.latency = latency
                hub.reset()
                command = [sys.executable, "-c", CONSUMER.replace("RATE", str(RATE))]
                environment = {**os.environ, **hub.env, "HF_HUB_OFFLINE": "0"}
                environment["TMPDIR"] = tempfile.mkdtemp(dir=root)  # so that no run finds the links of the last
                count, rate = json.loads(subprocess.check_output(command, env=environment, timeout=300))
                if count != RECORDS:
                    raise SystemExit("Records were lost.")
                rates.append(rate)
            requests = f"{hub.stats()['resolve']} resolver and {hub.stats()['cdn']} CDN requests"
            speeds = f"{rates[0] / 1e6:.0f} MB/s, and {rates[1] / 1e6:.0f} MB/s with 50 ms a request"
            print(f"  {level:9} {speeds}: {rates[1] / rates[0]:.2f}x ({requests})")
