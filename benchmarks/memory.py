"""Peak resident memory of a fresh process that scans, shuffles and reads."""

import subprocess
import sys

import data

PROGRAM = """
import sys, hf_shardsafe
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
epochs, cache, *files = sys.argv[1:]
dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True, cache_dir=cache)
loaded, dataset = peak(), dataset.shuffle(seed=0)
for epoch in range(int(epochs)):
    dataset.set_epoch(epoch)
    for row in dataset:
        pass
print(loaded, peak())
"""


def run(root):
    print("\nustar: peak resident memory")
    base = None
    for records, epochs in ((40_000, 1), (400_000, 1), (40_000, 10)):
        command = [
            sys.executable,
            "-c",
            PROGRAM,
            str(epochs),
            f"{root}/cache{epochs}",
            *data.shards(root, "ustar", records),
        ]
        loaded, peak = map(int, subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.split())
        base = base or peak
        growth = f"{(peak - loaded) / 1024:4.0f} MiB of it after load_dataset"
        work = f"{records:7,} records, {epochs:2} epoch(s)"
        print(f"  {work}: {peak / 1024:5.0f} MiB ({growth})   {peak / base:.3f}x the first")
