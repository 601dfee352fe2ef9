"""How long a reader waits for a server, and how soon it can be stopped."""

import signal
import socket
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from support.launch import free_port
from support.shards import load, numbers, write_shards

from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage import retry
from hf_shardsafe.storage.failures import status_error

URL = "https://host/a.tar?signature=secret"


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a retry sleeps."""
    clock = SimpleNamespace(now=0.0, strftime=lambda _: str(clock.now), monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 0.001)
    monkeypatch.setattr(retry, "time", clock)
    return clock


def attempts_made(limits, answered, error):
    calls = []

    def fail():
        calls.append(None)
        raise error

    with pytest.raises(OSError, match="giving up"):
        retry.RetryPolicy(URL, Limits.from_option(limits), answered=answered).run(fail)
    return len(calls)


@pytest.mark.parametrize(("limits", "seconds"), [({}, 900), ({"outage_seconds": 3}, 3), ({"outage_seconds": 99}, 99)])
def test_an_outage_is_waited_for_as_long_as_asked_and_mentioned(clock, limits, seconds):
    with pytest.warns(ShardSafeWarning, match=f"HTTP 503.*up to {seconds} s") as caught:
        attempts_made(limits, {"https://host"}, status_error(URL, 503, {}))
    assert seconds <= clock.now < seconds + 1
    assert seconds / 90 <= len(caught) <= seconds / 60 + 1
    assert not any("secret" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore:.*not being served")
@pytest.mark.parametrize(
    ("limits", "answered", "error", "attempts"),
    [
        ({"retries": 2}, {"https://host"}, ConnectionResetError(), 3),
        ({"retries": 200}, {"https://host"}, ConnectionResetError(), 201),
        ({}, {"https://other"}, ConnectionResetError(), 9),
        ({}, set(), ConnectionRefusedError(), 4),
        ({}, set(), socket.gaierror(socket.EAI_NONAME, ""), 4),
        ({}, set(), socket.gaierror(socket.EAI_AGAIN, ""), 9),
        ({}, {"https://host"}, KeyError(), 9),
    ],
)
def test_other_failures_are_counted(clock, limits, answered, error, attempts):
    assert attempts_made(limits, answered, error) == attempts


@pytest.mark.filterwarnings("ignore:.*not being served")
@pytest.mark.parametrize(
    ("headers", "least"),
    [
        ({"RateLimit": '"resolvers";r=0;t=7'}, 7),
        ({"Retry-After": "9"}, 9),
        ({"Retry-After": "in a minute"}, 0),
        ({}, 58),
    ],
)
def test_rate_limits_are_obeyed_with_jitter(clock, headers, least):
    pauses, headers = [], headers or {"Retry-After": formatdate(time.time() + 60, usegmt=True)}
    for _ in range(5):
        clock.now = 0
        retry.RetryPolicy(URL, Limits()).failed(status_error(URL, 429, headers))
        pauses.append(clock.now)
    assert len(set(pauses)) == 5
    assert all(least <= pause <= least * 1.3 + 1 for pause in pauses)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_reading_goes_on_after_an_outage(hub, monkeypatch, scheme):
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(retry, "_QUIET_SECONDS", 0.05)
    write_shards(hub.root, [20])
    url = f"hf://datasets/{hub.repo}" if scheme == "hf" else hub.files_url
    dataset = load(f"{url}/shard-000.tar", index="off")
    hub.options.error_every = 1

    def recover():
        while hub.options.error_every and hub.stats().get("errors", 0) < 30:
            time.sleep(0.01)
        hub.options.error_every = 0

    threading.Thread(target=recover, daemon=True).start()
    with pytest.warns(ShardSafeWarning, match="HTTP 503.*up to 900 s"):
        assert numbers(dataset) == list(range(20))
    assert hub.stats()["errors"] >= 30


def test_retries_are_bounded(hub, quick_retries):
    write_shards(hub.root, [2])
    hub.options.error_every = 1
    with pytest.raises(OSError, match=r"shard-000\.tar: giving up after 4 attempts \(HTTP 503\)"):
        load(f"{hub.files_url}/shard-000.tar", limits={"retries": 3})
    assert hub.stats()["files"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["api", "resolve", "cdn"])
def test_a_silent_hub_does_not_hang_a_load(hub, quick_retries, kind):
    write_shards(hub.root, [2])
    vars(hub.options).update(silent=True, error_on=kind)
    with pytest.raises(OSError, match="giving up after 2 attempts"):
        load(f"hf://datasets/{hub.repo}/*.tar", limits={"retries": 1, "stall_seconds": 0.2})
    hub.options.silent = False


def test_a_wrong_port_is_no_outage(quick_retries):
    with pytest.raises(OSError, match=r"4 attempts \(connection refused\)"):
        load(f"http://127.0.0.1:{free_port()}/a.tar")


STUCK = """
import signal, sys
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

signal.signal(signal.SIGINT, signal.default_int_handler)
address = sys.argv[1]
storage = StorageConfig(storage_options={"s3": {"key": "id", "secret": "hush", "endpoint_url": f"http://{address}"}})
shards = [Shard(url, 10) for url in (f"http://{address}/a", f"https://{address}/b", "s3://bucket/c")]
never_closed = Session()
never_closed.each(lambda shard: never_closed.read(shard, storage, 0, 10), shards, parallel=True)
with Session() as session:
    list(session.each(lambda shard: session.read(shard, storage, 0, 10), shards, parallel=True))
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_process_that_waits_for_a_silent_server():
    """It waits for headers, for a TLS handshake and inside s3fs, each with a timeout far longer than the test's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        command = [sys.executable, "-c", STUCK, f"127.0.0.1:{server.getsockname()[1]}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                connections = [server.accept()[0] for _ in range(6)]
                process.send_signal(signal.SIGINT)
                assert "KeyboardInterrupt" in process.communicate(timeout=15)[1]
            finally:
                process.kill()
    for connection in connections:
        connection.close()
