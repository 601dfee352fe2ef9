"""Running real processes under a timeout."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def start(command, env=None, cwd=None):
    paths = os.pathsep.join([str(ROOT / "tests"), str(JOBS / "startup"), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **_OFFLINE, "PYTHONPATH": paths, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=240, check=True):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun passes this on to its ranks
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"hung: {process.args}\n{process.communicate(timeout=10)[1][-6000:]}") from None
    assert not check or process.returncode == 0, f"{out[-2000:]}\n{err[:6000]}\n...\n{err[-8000:]}"
    assert not check or "gloo outlives" not in err, "End the job with a destroyed and unreferenced process group."
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(*arguments, check=True, **options):
    return finish(start([sys.executable, *arguments], **options), check=check)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, restarts=0, **options):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    return python(*launcher, *arguments, **options)


def outcomes_of(folder, ranks):
    """A function that gives each rank's "value", "error" or "warnings" for a scenario of tests/jobs/scenarios.py."""
    results = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]

    def outcomes(name, part="value"):
        assert part != "value" or not [rank[name]["error"] for rank in results if "error" in rank[name]]
        return [rank[name].get(part) for rank in results]

    return outcomes
