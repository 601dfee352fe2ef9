"""One of 1,024 ranks, with 8 workers, on 2,176 remote shards."""

import pytest
from support.large_job import RANKS, SHARDS, read_one_rank, replace_index_by_counts, write_copies
from support.shards import load

from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.index import lookup

pytestmark = pytest.mark.slow


def links(hub, shards=SHARDS):
    return f"{hub.files_url}/{{000000..{shards - 1:06d}}}.tar"


@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize(("records", "payload"), [(2400, 3000), (700, 40_000)])
def test_a_shuffled_batch_draws_on_many_shards(hub, index, records, payload):
    record_bytes = write_copies(hub.root, SHARDS, records, payload)
    cost = read_one_rank(hub, load(links(hub), index=index, remainder="keep").shuffle(seed=0), record_bytes)
    assert cost.rows == pytest.approx(SHARDS * records / RANKS, rel=0.05)
    assert cost.shards_in_a_batch >= 8
    assert cost.fetched < 1.25
    assert cost.shards_read <= 96 + 8  # each costs a resolver call on the Hub: docs/remote.md has the budget


def test_another_tools_counts_cost_little_more_than_the_records(hub):
    record_bytes = write_copies(hub.root, SHARDS, 300, 25_000)
    replace_index_by_counts(hub.root, 300)
    assert read_one_rank(hub, load(links(hub)), record_bytes).fetched < 1.5


def test_a_scan_that_takes_the_whole_shard_is_mentioned(hub, monkeypatch):
    monkeypatch.setattr(lookup, "_SCAN_WORTH_A_WARNING", 1 << 20)
    write_copies(hub.root, 2, 500, 2000)
    replace_index_by_counts(hub.root, 500)
    with pytest.warns(ShardSafeWarning, match=r"Only the count of .*000000\.tar is known.* all 2 MB"):
        assert len(list(iter(load(links(hub, 2)).shard(4, 1)))) == 250
