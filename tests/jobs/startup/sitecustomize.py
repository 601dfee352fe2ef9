"""Runs in every process that the tests launch.

A gloo thread that is alive when Python shuts down aborts the process, but only on a busy machine. Reporting the
thread makes that a failure every time.
"""

import atexit
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

# Collecting during the imports and at exit takes a quarter of a short process's time.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


@atexit.register
def report_gloo_threads():
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if "gloo_runloop" in name.read_text():
                print(f"gloo outlives rank {os.environ.get('RANK')}", file=sys.stderr)
                return
