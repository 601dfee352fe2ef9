"""Points every library at a loopback Hub and a scratch cache, before any of them is imported."""

import atexit
import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from support.hub_mock import HubMock, Options

_HOME = tempfile.mkdtemp(prefix="hf_shardsafe-tests-")
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
_HUB = HubMock(_HOME).__enter__()
for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)
os.environ.update(_HUB.env, HF_HOME=_HOME, HF_DATASETS_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1", no_proxy="*")

import datasets  # noqa: E402

import hf_shardsafe  # noqa: E402
from hf_shardsafe.index import lookup  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or every full collection, also in each forked worker, would walk through all that the libraries have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder))
    yield folder
    hf_shardsafe.unregister()


@pytest.fixture
def hub(tmp_path):
    """Serves `hub.root` as the repo `hub.repo`, and over plain HTTP at `hub.files_url`."""
    _HUB.root, _HUB.options = tmp_path / "served", Options()
    _HUB.root.mkdir()
    _HUB.repo = f"org/repo{abs(hash(tmp_path))}"
    _HUB.reset()
    return _HUB


@pytest.fixture
def uneven(tmp_path):
    """The pattern of four shards of 50, 30, 20 and 3 records."""
    from support.shards import write_shards

    return write_shards(tmp_path / "uneven", [50, 30, 20, 3])


@pytest.fixture
def scans(monkeypatch):
    """The names of the shards that have been scanned."""
    scanned = []
    monkeypatch.setattr(lookup, "scan", lambda *args, real=lookup.scan: scanned.append(args[2].name) or real(*args))
    return scanned
