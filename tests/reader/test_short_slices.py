"""The ranks that share `take(n)` do not each read all of it."""

import json

import pytest
from support.launch import JOBS, torchrun
from support.shards import by_rank, flat, load, numbers, write_shards
from support.simulation import DictStore

from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.distributed import job
from hf_shardsafe.pipeline.slice import by_row
from hf_shardsafe.storage.shard import traffic

ROWS, RANKS = 900, 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    write_shards(folder, [1000, 1000], payload=20_000)
    return folder


@pytest.fixture
def one_store(monkeypatch):
    """The ranks take turns in this process, and find what the first has published."""
    store = job.JobStore(DictStore(), "job", True)
    monkeypatch.setattr(job, "job_store", lambda: store)


def is_kept(row):
    return row["cls"] % 3 > 0


def first_rows(files, kind):
    if kind == "no index":
        return load(files, index="off", remainder="keep").take(ROWS)
    dataset = load(files, index="build", remainder="keep")
    assert len(dataset) == 2000
    return dataset.filter(is_kept).take(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "remote"])
@pytest.mark.parametrize("kind", ["filter", "no index"])
def test_sixteen_ranks_read_about_twice_what_one_would(hub, folder, one_store, kind, place):
    hub.root = folder
    dataset = first_rows(folder / "*.tar" if place == "local" else f"{hub.files_url}/shard-{{000..001}}.tar", kind)
    before = traffic.total
    expected = numbers(iter(dataset))
    alone, before = traffic.total - before, traffic.total
    assert flat(by_rank(dataset, RANKS)) == expected
    assert traffic.total - before < 2.4 * alone


def test_without_a_process_group_the_cost_is_mentioned(folder):
    with pytest.warns(ShardSafeWarning, match="each of the 2 readers of take.. reads all 900"):
        assert sorted(flat(by_rank(first_rows(folder / "*.tar", "no index"), 2))) == list(range(ROWS))


def test_so_are_the_windows_of_a_shuffle(folder, one_store, monkeypatch):
    monkeypatch.setattr(by_row, "_WASTE_WORTH_A_WARNING", 1 << 20)
    dataset = load(folder / "*.tar", index="off", remainder="keep").shuffle(seed=0, buffer_size=100).take(60)
    with pytest.warns(ShardSafeWarning, match=r"each of the 2 readers .* window of up to 100 records: about 5 MB"):
        assert flat(by_rank(dataset, 2)) == numbers(iter(dataset))


@pytest.mark.slow
def test_real_ranks_share_a_take_and_the_reading_of_stats_files(hub, folder):
    write_shards(hub.root, [1] * 200)
    for number in range(200):
        (hub.root / f"shard-{number:03d}_stats.json").write_text(json.dumps({"successes": 1}))
    output = torchrun(3, JOBS / "shared_reading.py", folder, f"{hub.files_url}/shard-{{000..199}}.tar").stdout
    ranks = json.loads(output.splitlines()[-1])
    assert flat(rank["rows"] for rank in ranks) == [number for number in range(1350) if number % 3]
    assert sum(rank["bytes"] for rank in ranks) < 2.4 * (folder / "shard-000.tar").stat().st_size * 1.35
    assert [rank["length"] for rank in ranks] == [200] * 3
    assert 190 < sum(rank["stats_files"] for rank in ranks) <= 200
