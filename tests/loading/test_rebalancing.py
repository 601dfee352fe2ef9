"""Ranks that run out take over unread rows, so equal steps cost almost nothing. The ranks here are threads."""

import random
import re
from collections import Counter

import pytest
from support.shards import flat, load, members_of, write_shards
from support.simulation import Padding, simulate

from hf_shardsafe import ShardSafeError, bucket_batches

pytestmark = pytest.mark.filterwarnings("ignore:Rank . ends first", "ignore:.*is compressed, so each reader")
RANKS, BATCH_SIZE, RECORDS = 4, 8, 3200
GLOBAL_BATCH = RANKS * BATCH_SIZE


def few_are_kept_late(row):
    return row["cls"] < 1000 or row["cls"] % 13 == 0


def first_are_large(number):
    return members_of(number, payload=20_000 * (number < 400))


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Gives the dataset of a kind and a remainder, and its numbers."""
    folder = tmp_path_factory.mktemp("lopsided")
    uneven = write_shards(folder / "uneven", [400] * 8, members=first_are_large)
    packed = write_shards(folder / "packed", [640] * 5, compress=True)

    def build(kind, remainder):
        options = {"remainder": remainder, "columns": ["cls"], "cache_dir": folder}
        if kind == "filter":
            kept = [number for number in range(RECORDS) if few_are_kept_late({"cls": number})]
            return load(uneven, **options).filter(few_are_kept_late), kept
        return load(uneven if kind == "sizes" else packed, index="off", **options), list(range(RECORDS))

    return build


def logged(caplog, verb):
    return sum(map(int, re.findall(rf"{verb} (\d+) rows", caplog.text)))


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
@pytest.mark.parametrize(("kind", "workers"), [("sizes", 1), ("sizes", 3), ("gzip", 1), ("gzip", 2), ("filter", 2)])
def test_waste_is_small_and_is_logged_exactly(lopsided, caplog, kind, workers, remainder):
    dataset, rows = lopsided(kind, remainder)
    run = simulate(dataset, RANKS, workers, BATCH_SIZE)
    seen, expected = Counter(run.rows), Counter(rows)
    repeated, lost = (seen - expected).total(), (expected - seen).total()
    bound = len(rows) / 100 + 2 * GLOBAL_BATCH
    assert repeated <= (bound if remainder == "pad" else 0)
    assert lost <= (bound if remainder == "drop" else 0)
    assert max(run.steps) - min(run.steps) <= (remainder == "keep")
    assert (logged(caplog, "repeated"), logged(caplog, "left out")) == (repeated, lost)
    assert run.store.values == {}


@pytest.mark.slow
def test_the_run_is_repeatable_and_a_checkpoint_may_fall_on_any_step(tmp_path):
    dataset = load(write_shards(tmp_path, [90, 90]), columns=["cls"]).filter(lambda row: row["cls"] < 70)
    whole = simulate(dataset, 3, 2, 3)
    assert "redistributions" in whole.states[0]["details"]
    for steps in range(1, whole.steps[0]):
        first = simulate(dataset, 3, 2, 3, steps=steps)
        rest = simulate(dataset, 3, 2, 3, state=first.states[0])
        assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_drop_last_gives_only_whole_batches_and_unites_the_leftovers(lopsided, caplog, remainder):
    dataset, rows = lopsided("filter", remainder)
    run = simulate(dataset, RANKS, 3, BATCH_SIZE, drop_last=True)
    assert set(map(len, flat(run.batches))) == {BATCH_SIZE}
    assert len(set(run.steps)) == 1
    lost = len(set(rows) - set(run.rows_without_padding))
    assert lost == logged(caplog, "left out") < 2 * GLOBAL_BATCH


def test_padding_does_not_search_the_dataset_again(tmp_path):
    looked_at = []
    dataset = load(write_shards(tmp_path, [1000, 1000]), columns=["cls"])
    run = simulate(dataset.filter(lambda row: looked_at.append(1) or row["cls"] > 1800), 4, 1, 8)
    assert len(run.rows) > len(run.rows_without_padding) == 199
    assert len(looked_at) < 2100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_error_rate_is_not_judged_by_a_scrap_that_changed_hands(tmp_path):
    files = write_shards(tmp_path, [4000], members=lambda n: [(f"{n}.cls", b"x" if n % 100 == 50 else b"%d" % n)])
    dataset = load(files, on_error="skip", max_error_rate=0.03).filter(lambda row: row["cls"] >= 700)
    assert set(simulate(dataset, 4, 4, 8).rows) == {number for number in range(700, 4000) if number % 100 != 50}


def test_the_log_says_so_where_it_counts_batches(lopsided, caplog):
    dataset, _ = lopsided("filter", "pad")
    run = simulate(bucket_batches(dataset, key=lambda row: row["cls"] % 5, batch_size=32), RANKS, 1, 1)
    assert f"repeated {sum(isinstance(batch, Padding) for batch in flat(run.batches))} batches" in caplog.text


def in_pairs_at_random(batch):
    pairs = [batch["cls"][at : at + 2] for at in range(0, len(batch["cls"]), 2)]
    return {"cls": random.sample(pairs, len(pairs))}


@pytest.mark.slow
@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.shuffle(seed=0, buffer_size=70)], ids=["", "shuffled"])
def test_a_packer_that_is_not_repeatable_loses_nothing_and_is_named(lopsided, then):
    dataset, rows = lopsided("filter", "pad")
    dataset = dataset.select_columns("cls")
    with pytest.warns(UserWarning, match=r"gave other rows.* repeats up to \d+ rows.* map\(seed=0\)"):
        run = simulate(then(dataset.map(in_pairs_at_random, batched=True, batch_size=140)), RANKS, 1, 2)
    assert (set(run.rows), len(set(run.steps))) == (set(rows), 1)
    seeded = simulate(then(dataset.map(in_pairs_at_random, batched=True, batch_size=140, seed=0)), RANKS, 1, 2)
    assert sorted(seeded.rows_without_padding) == rows


@pytest.mark.slow
def test_random_augmentation_in_batches_is_no_such_case(lopsided):
    def noisy(batch):
        return {"cls": list(batch["cls"]), "noise": [random.random() for _ in batch["cls"]]}

    dataset, rows = lopsided("filter", "pad")
    dataset = dataset.map(noisy, batched=True, batch_size=100, remove_columns=dataset.column_names)
    for chain in (dataset, dataset.shuffle(seed=0, buffer_size=70)):
        assert sorted(simulate(chain, RANKS, 1, 2).rows_without_padding) == rows


@pytest.mark.slow
def test_a_rank_reads_a_few_bytes_a_step_on_any_world_size(tmp_path):
    dataset = load(write_shards(tmp_path, [50]), columns=["cls"]).repeat(None)

    def bytes_for_a_rank_and_step(ranks):
        short, long = (simulate(dataset, ranks, steps=steps).store.bytes_read for steps in (10, 30))
        return (long - short) / ranks / 20

    assert max(map(bytes_for_a_rank_and_step, (2, 16))) < 50


def test_where_rows_cannot_move_the_warning_says_what_happens(tmp_path):
    uncounted = load(write_shards(tmp_path, [60]), index="off")
    dataset = uncounted.filter(lambda row, index: row["cls"] < 25, with_indices=True)
    with pytest.warns(UserWarning, match=r"after filter\(with_indices=True\) on uncounted rows\. So it repeats rows"):
        run = simulate(dataset, 3)
        state = simulate(dataset, 3, steps=1).states[0]
    assert (set(run.rows), len(set(run.steps))) == (set(range(25)), 1)
    with pytest.raises(
        ShardSafeError, match=r"After filter\(with_indices=True\) on uncounted rows, only the same topology"
    ):
        simulate(dataset, 2, state=state)


def test_with_no_group_the_warning_says_what_may_happen(tmp_path):
    dataset = load(write_shards(tmp_path, [60])).filter(lambda row: row["cls"] < 25)
    with pytest.warns(UserWarning, match="different numbers of steps"):
        assert simulate(dataset, 3, group=False).steps == [5, 2, 0]
