"""What earlier releases stored must keep its meaning. Add samples for a new version, and never change these."""

import json
import shutil
from pathlib import Path

import pytest
from support.shards import batches, by_rank, flat, load, numbers
from support.stored import DATASETS, LOADERS, write_data

from hf_shardsafe import DataLoader
from hf_shardsafe.sources.parquet import footers
from hf_shardsafe.storage.shard import traffic

SAMPLES = Path(__file__).parent / "samples"
STATES = json.loads((SAMPLES / "states-v1.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*no process group")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("version", [1, 2])
def test_an_index(data, tmp_path, scans, version):
    shutil.copytree(data / "small", tmp_path / "data")
    shutil.copytree(SAMPLES / f"index-v{version}", tmp_path / "data" / ".shardsafe")
    dataset = load(tmp_path / "data" / "*.tar", limits={"local_scan_bytes": 0})
    assert (len(dataset), flat(by_rank(dataset, 4)), scans) == (600, list(range(600)), [])


@pytest.mark.parametrize("name", ["blocks.tar.gz", "frames.tar.zst"])
def test_the_restart_points_of_a_version_2_index(scans, name):
    """The shards are samples too, since another release of a compressor would write other bytes."""
    path = SAMPLES / "restarts-v2" / name
    dataset = load(path, index=str(path.parent / "index"), limits={"local_scan_bytes": 0})
    last_rows, before = dataset.skip(140), traffic.total
    assert (numbers(iter(last_rows)), scans) == (list(range(140, 150)), [])
    assert traffic.total - before < 0.75 * path.stat().st_size


@pytest.mark.filterwarnings("error::hf_shardsafe.ShardSafeWarning")
def test_an_index_of_parquet_files(monkeypatch):
    """The files are samples too, since another release of pyarrow would write other bytes."""
    folder = SAMPLES / "row-groups-v1"
    dataset = load(folder / "*.parquet", "parquet", index=str(folder / "index"))
    with monkeypatch.context() as patch:
        patch.setattr(footers, "_fetch_footer", None)
        assert len(dataset) == 42
    assert flat(by_rank(dataset, 3)) == list(range(42))
    by_footers = load(folder / "*.parquet", "parquet", index="off")
    assert by_rank(dataset.shuffle(seed=0), 3) == by_rank(by_footers.shuffle(seed=0), 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_version_1_states(data, name):
    saved = STATES[name]
    dataset = DATASETS[name](data)
    dataset.load_state_dict(saved["dataset"])
    assert numbers(row for _, row in zip(range(20), dataset, strict=False)) == saved["rows"]
    loader = DataLoader(DATASETS[name](data), **LOADERS[saved["loader"]["order"]][-1])
    loader.load_state_dict(saved["loader"])
    assert batches(loader) == saved["batches"]
