"""Makes the data, runs the peers side by side, checks that they agree, and prints ratios.

python benchmarks/run.py [SECTION ...]
"""

import argparse
import os
import platform
import sys
import tempfile
import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

SECTIONS = [
    "reading",
    "instructions",
    "decoding",
    "photos",
    "transforms",
    "starting",
    "memory",
    "shuffling",
    "planning",
    "states",
    "agreement",
    "streams",
    "remote",
    "clips",
    "large_jobs",
    "tfrecords",
    "text_files",
    "tables",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    sections = parser.parse_args().sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown sections: {sorted(unknown)}")
    warnings.simplefilter("ignore")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the loopback Hub
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            HF_HOME=f"{folder}/home",
            HF_HUB_OFFLINE="1",
            HF_UPDATE_DOWNLOAD_COUNTS="0",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_DATASETS_DISABLE_PROGRESS_BARS="1",
            OMP_NUM_THREADS="1",
            OPENBLAS_NUM_THREADS="1",
        )
        peers = ", ".join(
            f"{name} {version(name)}" for name in ("datasets", "webdataset", "megatron-energon", "spdl-io", "datago")
        )
        print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {peers}")
        for section in sections:
            import_module(section).run(Path(folder))


if __name__ == "__main__":
    main()
