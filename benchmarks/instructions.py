"""Reading in order, in instructions, which repeat from run to run where the clock does not.

It needs valgrind. With AGAINST="COMMIT ...", the package is also measured as it was at those commits.
Valgrind does not see the kernel, which copies every byte once, so CPU time is printed too.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from measure import drain, require_same

REPOSITORY = Path(__file__).parents[1]
WORK = {"ustar": 12_000, "pax": 12_000, "jpeg": 6_000}
ROUNDS = 31
#: Valgrind would count each byte of a `rep movsb` as an instruction, so glibc is told to copy with vectors.
VECTOR_COPIES = "glibc.cpu.x86_rep_movsb_threshold=1000000000:glibc.cpu.x86_rep_stosb_threshold=1000000000"


def load(files):
    import datasets

    import hf_shardsafe

    dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True)
    return dataset.cast_column("jpg", datasets.Image(decode=False)) if "jpg" in dataset.features else dataset


def spdl(files):
    import spdl_loop

    return spdl_loop.read(files)


def instructions_of(read, files) -> int:
    """Callgrind writes its count to a new file in the working directory at each call of `getppid`."""
    os.getppid()
    drain(read(files))
    os.getppid()
    latest = max(Path().glob("count.*"), key=lambda path: int(path.suffix[1:]))
    return next(int(line.split()[1]) for line in latest.read_text().splitlines() if line.startswith("summary:"))


def count(read, shards) -> dict:
    """For each kind, the instructions of a record, and those that do not depend on the number of records."""
    for few, _ in shards.values():  # imports and caches, before counting begins
        drain(read(few))
    subprocess.run(["vgdb", f"--pid={os.getpid()}", "instrumentation", "on"], check=True, capture_output=True)
    counts = {}
    for kind, (few, many) in shards.items():
        third, whole = instructions_of(read, few), instructions_of(read, many)
        each = (whole - third) / (WORK[kind] - WORK[kind] // 3)
        counts[kind] = each, whole - each * WORK[kind]
    return counts


def cpu_seconds(rows) -> float:
    start = time.process_time()
    drain(rows())
    return time.process_time() - start


def rates(shards) -> dict:
    """For each kind, our rate over SPDL's, from `load_dataset` on and for a pass alone. Each is a median of turns."""
    found = {}
    for kind, (_, files) in shards.items():
        loaded = load(files)
        require_same({read.__name__: [(row["__key__"], row["json"]) for row in read(files)] for read in (load, spdl)})
        readers = partial(spdl, files), partial(load, files), loaded.__iter__
        turns = [list(map(cpu_seconds, readers)) for _ in range(ROUNDS)]
        found[kind] = [statistics.median(turn[0] / turn[ours] for turn in turns) for ours in (1, 2)]
    return found


def in_a_process(job: str, code: Path, shards: dict, root: Path) -> dict:
    """What `JOBS[job]` finds, with the package that lies in `code`."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(code), *sys.path])}
    environment.update(PYTHONHASHSEED="0", PYTHONWARNINGS="ignore", USE_TORCH="0")
    command = [sys.executable, __file__, job, json.dumps(shards)]
    if job != "rates":
        options = ["--instr-atstart=no", "--dump-before=getppid", "--callgrind-out-file=count"]
        command = ["valgrind", "--quiet", "--tool=callgrind", *options, *command]
        environment["GLIBC_TUNABLES"] = VECTOR_COPIES
    (folder := root / "counts").mkdir()
    found = json.loads(subprocess.check_output(command, env=environment, cwd=folder, timeout=1800))
    shutil.rmtree(folder)
    return found


def checked_out(commit: str, root: Path) -> Path:
    archive = root / "commit.zip"
    subprocess.run(["git", "-C", REPOSITORY, "archive", "-o", archive, commit, "hf_shardsafe"], check=True)
    shutil.unpack_archive(archive, root / "commits" / commit)
    return root / "commits" / commit


def run(root):
    import data

    if not shutil.which("valgrind"):
        print("\nInstructions are not counted: valgrind is not installed.")
        return
    shards = {kind: [data.shards(root, kind, n) for n in (records // 3, records)] for kind, records in WORK.items()}
    commits = {commit: checked_out(commit, root) for commit in os.environ.get("AGAINST", "").split()}
    print("\nInstructions for a record and for starting; then the rate over SPDL's, in instructions and in CPU time")
    theirs = in_a_process("count SPDL", REPOSITORY, shards, root)
    for kind, (each, start) in theirs.items():
        print(f"  {'SPDL':14}{kind:6}{each:8,.0f} + {start / 1e6:3.0f} million", flush=True)
    for name, code in {"hf_shardsafe": REPOSITORY, **commits}.items():
        timed = in_a_process("rates", code, shards, root)
        for kind, (each, start) in in_a_process("count ours", code, shards, root).items():
            counts = f"{each:8,.0f} + {start / 1e6:3.0f} million   {theirs[kind][0] / each:.2f}x a record"
            cpu = "CPU: {:.2f}x from load_dataset on, {:.2f}x in a pass".format(*timed[kind])
            print(f"  {name:14}{kind:6}{counts}   {cpu}", flush=True)


JOBS = {"rates": rates, "count ours": partial(count, load), "count SPDL": partial(count, spdl)}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]](json.loads(sys.argv[2]))))
