"""What each shard of a long list costs a rank at start-up."""

import hashlib
import os
import pickle
import shutil

import pytest
from support.large_job import write_copies
from support.shards import by_rank, load, numbers, write_shards

from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.index.columns import ShardList
from hf_shardsafe.storage.shard import Shard, traffic

NEVER_SCAN = {"limits": {"local_scan_bytes": 0, "remote_scan_bytes": 0}}
SHARDS = 1000


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    write_copies(folder, SHARDS, records=2, payload=10_000)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "hub"])
def test_a_dataset_pickles_to_few_bytes_a_shard(many, hub, place):
    hub.root = many
    dataset = load(many / "*.tar" if place == "local" else f"hf://datasets/{hub.repo}/*.tar", **NEVER_SCAN)
    assert len(dataset.shuffle(seed=0)) == 2 * SHARDS
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 150 * SHARDS
    rows = pickle.loads(pickled).skip(1501).take(2)
    assert [(row["__url__"][-10:], row["__key__"]) for row in rows] == [
        ("000750.tar", "000001"),
        ("000751.tar", "000000"),
    ]


def test_loading_reads_only_the_sampled_shards(many):
    before = traffic.total
    assert len(load(many / "*.tar", **NEVER_SCAN)) == 2 * SHARDS
    index_bytes = (many / ".shardsafe" / "index.parquet").stat().st_size
    assert traffic.total - before - index_bytes < 20 * (many / "000000.tar").stat().st_size


def test_only_the_first_state_reads_the_shards(many):
    dataset = load(many / "*.tar", **NEVER_SCAN)
    first, before = dataset.state_dict(), traffic.total
    assert dataset.state_dict() == first
    assert dataset.shuffle(seed=0).state_dict()["shards"] == first["shards"]
    assert traffic.total == before


@pytest.fixture
def copied(tmp_path):
    """Indexed shards whose times have all changed since."""
    write_shards(tmp_path / "original", [2] * 20)
    assert main(["index", str(tmp_path / "original")]) == 0
    return shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copy)


def test_a_changed_shard_is_scanned_when_it_is_first_opened(copied):
    write_shards(copied, [2], first=500)
    dataset = load(copied / "*.tar", **NEVER_SCAN)
    with pytest.warns(ShardSafeWarning, match=r"stale for .*shard-000\.tar"):
        assert sorted(numbers(iter(dataset.shuffle(seed=0)))) == [*range(2, 40), 500, 501]


def test_one_whose_count_has_changed_is_an_error(copied):
    write_shards(copied, [3])
    with pytest.raises(ShardSafeError, match=r"shard-000\.tar does not match its index.*3 records, not 2"):
        by_rank(load(copied / "*.tar", **NEVER_SCAN), 2)


def test_a_few_touched_shards_are_put_right_at_load(copied, tmp_path):
    write_shards(tmp_path / "original", [3], first=500)
    with pytest.warns(ShardSafeWarning, match="stale for 1 changed shard"):
        assert len(load(tmp_path / "original" / "*.tar")) == 41


def test_a_list_in_columns_gives_the_shards_back():
    version = f"sha256:{hashlib.sha256().hexdigest()}"
    shards = [
        Shard("https://example.org/a.tar?signed=1"),
        Shard(os.fsdecode(b"/data/\xff.tar"), 0, "mtime:1"),
        Shard("hf://datasets/a/b/c.tar", 1 << 40, version, "hf://datasets/a/b@1/c.tar"),
        Shard("/data/x.tar", 2, "joined", parts=(Shard("/data/x.tar.0", 1), Shard("/data/x.tar.1", 1))),
    ] * 300
    listed = pickle.loads(pickle.dumps(ShardList(shards)))
    assert (list(listed), listed[-1], listed[1:7:2]) == (shards, shards[-1], shards[1:7:2])
