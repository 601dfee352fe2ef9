"""Whatever a function does with its chunk, and whatever filter comes below it, no record is lost."""

import random
from collections import Counter

import pytest
from support.shards import load, write_shards
from support.simulation import simulate

from hf_shardsafe import ShardSafeWarning, bucket_batches

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["auto", "off"])
def dataset(request, tmp_path_factory):
    return load(write_shards(tmp_path_factory.mktemp("rows"), [200, 400]), index=request.param).select_columns("cls")


def permuted(batch):
    return {"cls": random.SystemRandom().sample(batch["cls"], len(batch["cls"]))}


def test_a_chunk_that_comes_out_in_another_order_is_repeated_with_a_count(dataset):
    ds = dataset.map(permuted, batched=True, batch_size=100)
    before = simulate(ds, 1, batch_size=10, steps=3)
    with pytest.warns(ShardSafeWarning, match="repeats up to 30 rows"):
        after = simulate(ds, 1, batch_size=10, state=before.states[0])
    assert sorted(after.rows) == list(range(600))


@pytest.mark.parametrize("removed", [[], ["__key__"]], ids=["keyed", "with only the URL"])
def test_values_that_move_under_keys_that_stay_are_noticed_but_new_values_are_not(tmp_path, removed):
    def resumed(function):
        ds = load(files, columns=["__key__", "__url__", "cls"]).map(function, batched=True, remove_columns=removed)
        before = simulate(ds, 1, batch_size=10, steps=3)
        return before.rows + simulate(ds, 1, batch_size=10, state=before.states[0]).rows

    files = write_shards(tmp_path, [100])
    with pytest.warns(ShardSafeWarning, match="repeats up to 30 rows"):
        assert sorted(resumed(permuted)[30:]) == list(range(100))
    assert resumed(lambda batch: {"noise": [random.random() for _ in batch["cls"]]}) == list(range(100))


def test_a_column_of_sequences_that_decode_on_demand_is_not_read(dataset):
    class Video:
        def __len__(self):
            return 3

        def __getitem__(self, frame):
            pytest.fail("a frame was decoded")

    videos = dataset.map(lambda batch: {"video": [Video() for _ in batch["cls"]]}, batched=True, remove_columns="cls")
    assert sum(1 for _ in videos) == 600


@pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
def test_ranks_that_even_out_after_a_permuting_map_lose_nothing(dataset):
    run = simulate(dataset.filter(lambda row: row["cls"] < 300).map(permuted, batched=True), 2, batch_size=10)
    assert set(run.rows) == set(range(300))


HOLDERS = {
    "batched map": lambda ds: ds.map(lambda batch: batch, batched=True, batch_size=100),
    "buckets": lambda ds: bucket_batches(ds, key=lambda row: row["cls"] % 7, batch_size=4, buffer_size=60),
}


@pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (2, 3)])
def test_another_filter_below_loses_no_record_that_both_keep(dataset, holder, ranks, before, after):
    def keeping(step):
        return holder(dataset.filter(lambda row: row["cls"] % step == 0))

    first = simulate(keeping(before), 2, batch_size=2, steps=3)
    rest = simulate(keeping(after), ranks, batch_size=2, state=first.states[0])
    assert set(first.rows + rest.rows) >= {n for n in range(600) if n % before == 0 and n % after == 0}


@pytest.mark.filterwarnings("ignore:Rank . ends first")
@pytest.mark.parametrize("batched", [False, True])
def test_on_counted_rows_the_indices_are_the_datasets_own_on_any_topology(tmp_path, batched):
    def keep(rows, indices):
        return [index < 130 for index in indices] if batched else indices < 130

    counted = load(write_shards(tmp_path, [90, 150]), remainder="keep")
    for ds in (
        counted.filter(keep, with_indices=True, batched=batched, batch_size=16),
        counted.map(lambda _, at: {"cls": at}, with_indices=True, batched=batched).filter(lambda r: r["cls"] < 130),
    ):
        first = simulate(ds, 2, workers=2, steps=5)
        assert Counter(first.rows + simulate(ds, 3, state=first.states[0]).rows) == Counter(range(130))
