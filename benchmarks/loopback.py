"""Running a program in a fresh process, against a loopback Hub."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from support.hub_mock import HubMock

FILES = "hf://datasets/org/name/*.tar"
PRELUDE = """
import json, sys, time, hf_shardsafe
def memory(kind):
    "In MiB. VmHWM is the peak, and VmRSS the present."
    return int(next(line for line in open("/proc/self/status") if line.startswith(kind)).split()[1]) / 1024
def load(files, **options):
    return hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True, **options)
arguments = json.loads(sys.argv[1])
"""


def index(folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "hf_shardsafe", "index", folder], check=True, capture_output=True)


def run_program(program: str, hub: HubMock | None = None, **arguments):
    """What the program prints, as JSON. It finds `arguments`, `load` and `memory` defined."""
    online = {**hub.env, "HF_HUB_OFFLINE": "0"} if hub else {}
    command = [sys.executable, "-c", PRELUDE + program, json.dumps(arguments)]
    with TemporaryDirectory() as scratch:  # so that no run finds the signed links of the last
        environment = {**os.environ, **online, "TMPDIR": scratch}
        return json.loads(subprocess.check_output(command, env=environment, timeout=600))
