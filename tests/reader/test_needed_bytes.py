"""What a pass does not need is not fetched."""

import json
import random
import tarfile

import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shards import by_rank, flat, load, members_of, numbers, write_shards

from hf_shardsafe.cli.main import main
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.shard import traffic

NEVER_SCAN = {"limits": {"local_scan_bytes": 0, "remote_scan_bytes": 0}}
RECORDS, PAYLOAD = 60, 1 << 20


def with_payload_first(number):
    return members_of(number, PAYLOAD)[::-1]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_shards(folder, [40, 20], fmt=tarfile.PAX_FORMAT, members=with_payload_first)
    assert main(["index", str(folder)]) == 0
    return folder


@pytest.fixture
def served(hub, large):
    hub.root = large
    return f"hf://datasets/{hub.repo}/shard-*.tar"


SELECTIONS = {
    "columns": lambda files: load(files, columns=["json"]),
    "select_columns": lambda files: load(files).select_columns(["json"]),
    "remove_columns": lambda files: load(files).remove_columns("bin"),
}


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_small_columns_of_large_records(hub, served, selection, shuffled):
    whole, dataset = load(served), SELECTIONS[selection](served)
    if shuffled:
        whole, dataset = whole.shuffle(seed=0), dataset.shuffle(seed=0)
    expected = numbers(iter(whole))
    hub.reset()
    assert [row["json"]["n"] for row in iter(dataset)] == expected
    assert hub.stats()["body_bytes"] < 0.02 * RECORDS * PAYLOAD
    assert hub.stats()["cdn"] <= 2.2 * RECORDS
    assert hub.stats().get("resolve", 0) <= 3


@pytest.mark.parametrize("shuffled", [False, True])
def test_local_reads_pass_over_large_members_too(large, shuffled):
    dataset = load(large / "*.tar", columns=["cls"])
    before = traffic.total
    assert sorted(numbers(iter(dataset.shuffle(seed=0) if shuffled else dataset))) == list(range(RECORDS))
    assert traffic.total - before < 0.02 * RECORDS * PAYLOAD


def test_a_server_that_ignores_range_is_not_asked_for_each_record(hub, served):
    hub.options.ignore_range = True
    dataset = load(served, columns=["cls"])
    hub.reset()
    assert numbers(iter(dataset)) == list(range(RECORDS))
    assert hub.stats()["cdn"] < 8


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("every", "share"), [(10, 0.15), (1, 1.05)])
def test_a_filter_on_metadata(hub, served, shuffled, every, share):
    dataset = load(served).shuffle(seed=0) if shuffled else load(served)
    dataset = dataset.filter(lambda row: row["json"]["n"] % every == 0)
    hub.reset()
    found = {row["cls"]: row["bin"] == random.Random(row["cls"]).randbytes(PAYLOAD) for row in iter(dataset)}
    assert found == dict.fromkeys(range(0, RECORDS, every), True)
    assert hub.stats()["body_bytes"] < share * RECORDS * PAYLOAD


def source_of(dataset):
    return next(node for node in dataset._spec.node.walk() if isinstance(node, IndexedShards))


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.filterwarnings("ignore:.*inflates what comes before")
def test_any_records_can_be_selected(hub, compress, on_error):
    write_shards(hub.root, [90, 0, 1, 59], compress=compress, members=lambda n: members_of(n, n * 7919 % 20_000))
    source = source_of(load(f"hf://datasets/{hub.repo}/shard-*", on_error=on_error))

    @settings(max_examples=10)
    @given(st.lists(st.lists(st.integers(0, 149), max_size=20), max_size=3), st.booleans())
    def check(chunks, ascending):
        chunks = [sorted(chunk) for chunk in chunks] if ascending else chunks
        with reading() as context:
            records = source.select(context, (np.array(chunk, np.int64) for chunk in chunks))
            assert [int(record.key) for record in records] == flat(chunks)

    check()


@pytest.mark.slow
def test_ranks_that_share_the_first_records_read_them_once(tmp_path):
    files = write_shards(tmp_path, [700] * 4, payload=10_000)
    assert len(load(files)) == 2800
    parts = [split_dataset_by_node(load(files, remainder="keep").take(900), rank, 8) for rank in range(8)]
    before = traffic.total
    assert flat(numbers(iter(part)) for part in parts) == list(range(900))
    assert traffic.total - before < 1.05 * (tmp_path / "shard-000.tar").stat().st_size * 900 / 700


@pytest.mark.slow
def test_a_shard_that_a_foreign_count_cuts_is_scanned_by_its_headers(hub):
    """Four readers to a shard, as 8,192 workers are to the 2,176 shards of a large img2dataset download."""
    counts = [200, 190, 210]
    write_shards(hub.root, counts, payload=100_000)
    for number, count in enumerate(counts):
        (hub.root / f"shard-00{number}_stats.json").write_text(json.dumps({"successes": count}))
    dataset = load(f"hf://datasets/{hub.repo}/*.tar", remainder="keep", **NEVER_SCAN)
    hub.reset()
    assert flat(by_rank(dataset, 11)) == list(range(600))
    assert hub.stats()["body_bytes"] < 1.2 * 600 * 100_000
