import json
import os
import shutil
import subprocess
import sys

import pytest
from support.launch import JOBS, finish, start
from support.shards import flat, write_shards

pytestmark = pytest.mark.slow

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*arguments, check=True):
    return subprocess.run(["ip", *arguments], check=check, capture_output=True, timeout=20).returncode


@pytest.fixture
def hosts():
    """Two network namespaces joined by one link, with no way out."""
    names = [f"shardsafe-{os.getpid()}-{number}" for number in range(2)]
    if not shutil.which("ip") or ip("netns", "add", names[0], check=False):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            ip("netns", "delete", name, check=False)


def test_two_hosts_of_which_one_has_a_warm_cache(hosts, tmp_path):
    write_shards(tmp_path / "data", [70, 30, 3], payload=3000)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={ADDRESSES[0]}"]
    processes = [
        start(
            [
                "ip",
                "netns",
                "exec",
                host,
                *launcher,
                f"--node-rank={number}",
                JOBS / "two_hosts.py",
                tmp_path / "data",
                ADDRESSES[0],
            ],
            {"GLOO_SOCKET_IFNAME": "wire", "HF_DATASETS_CACHE": str(tmp_path / host)},
        )
        for number, host in enumerate(hosts)
    ]
    try:
        first, second = (json.loads(finish(process, 120).stdout.splitlines()[-1]) for process in processes)
    finally:
        for process in processes:
            process.terminate()
    for name in ("bytes", "scan", "build"):
        assert len(first[name]) == len(second[name])
        assert not set(flat(first[name])) & set(flat(second[name]))
        assert set(flat(first[name] + second[name])) == set(range(103))
