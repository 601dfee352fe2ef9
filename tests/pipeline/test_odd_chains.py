"""Chains that the random ones do not draw."""

from itertools import islice

import pytest
from datasets.distributed import split_dataset_by_node
from support.shards import by_rank, flat, load, numbers, write_shards

from hf_shardsafe import ShardSafeError, ShardSafeWarning

INDEXES = ["auto", "off"]


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_endless_filter_serves_a_reader_whose_share_has_no_match(tmp_path, index, shuffled):
    dataset = load(write_shards(tmp_path, [20, 20]), index=index)
    dataset = (dataset.shuffle(seed=0) if shuffled else dataset).repeat(None).filter(lambda row: row["cls"] < 5)
    for rank in range(4):
        rows = numbers(islice(split_dataset_by_node(dataset, rank, 4), 10))
        assert len(rows) == 10
        assert set(rows) <= set(range(5))


@pytest.mark.parametrize("index", INDEXES)
def test_an_endless_filter_with_no_match_at_all_gives_up(tmp_path, index):
    dataset = load(write_shards(tmp_path, [4, 4]), index=index).repeat(None).filter(lambda row: False)
    with pytest.warns(ShardSafeWarning, match="kept no row"), pytest.raises(ShardSafeError, match="never give one"):
        next(iter(split_dataset_by_node(dataset, 1, 2)))


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("skipped", [10, 30, 45])
def test_skip_on_a_shard_that_is_listed_twice(tmp_path, index, skipped):
    write_shards(tmp_path, [30])
    with pytest.warns(ShardSafeWarning, match="more than once"):
        dataset = load([str(tmp_path / "shard-000.tar")] * 2, index=index, remainder="keep").skip(skipped)
    expected = [*range(30), *range(30)][skipped:]
    assert numbers(dataset) == expected
    assert sorted(flat(by_rank(dataset, 3))) == sorted(expected)
