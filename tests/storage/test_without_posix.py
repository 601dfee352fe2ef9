"""Loading and exploring need none of the calls that Windows lacks."""

import pytest
from support.launch import python
from support.shards import write_shards

PROGRAM = """
import builtins, os, signal, sys, types

MODULES = {"fcntl", "grp", "posix", "pwd", "resource", "termios"}
NAMES = set(
    "fork register_at_fork pread preadv pwrite getuid geteuid getgid sysconf sched_getaffinity killpg setsid uname "
    "posix_fadvise memfd_create statvfs chown O_NOFOLLOW O_CLOEXEC O_DIRECTORY SIGKILL SIGALRM SIGHUP alarm".split()
)
refused = set()

def is_refused(name, hidden):
    "Only to the package. Other libraries choose their ways by the platform's name, and would fail."
    if name in hidden and sys._getframe(2).f_globals.get("__name__", "").startswith("hf_shardsafe"):
        refused.add(name)
        return True

class WithoutPosix(types.ModuleType):
    def __getattribute__(self, name):
        if is_refused(name, NAMES):
            raise AttributeError(name)
        return super().__getattribute__(name)

def import_without_posix(name, *arguments, real=builtins.__import__, **options):
    if is_refused(name, MODULES):
        raise ImportError(name)
    return real(name, *arguments, **options)

os.__class__ = signal.__class__ = WithoutPosix
builtins.__import__ = import_without_posix

import datasets
import hf_shardsafe
from hf_shardsafe.cli.main import main

folder, repo = sys.argv[1:]
hf_shardsafe.register()
datasets.config.USE_PARQUET_EXPORT = False
for indexed in (False, True):
    assert not indexed or main(["index", folder, "--jobs", "1"]) == 0
    for files in (f"{folder}/*.tar", f"hf://datasets/{repo}/*.tar"):
        dataset = datasets.load_dataset("webdataset", data_files=files, split="train", streaming=True)
        assert sorted(row["cls"] for row in dataset.shuffle(seed=0)) == list(range(len(dataset))) == list(range(300))
        assert dataset.state_dict() and hf_shardsafe.explain(dataset, world_size=2)
        assert hf_shardsafe.browse(dataset)[123]["cls"] == 123
assert main(["inspect", folder]) == main(["verify", folder]) == 0
assert {"register_at_fork", "pread", "getuid"} <= refused, refused
"""


@pytest.mark.slow
def test_with_the_posix_only_calls_hidden(hub):
    write_shards(hub.root, [200, 100])
    python("-c", PROGRAM, hub.root, hub.repo, env={"HF_HUB_OFFLINE": "0"})
