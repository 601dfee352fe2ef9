"""With `num_streams`, a job's batches are one sequence on any cluster. The ranks here are threads."""

import random
from collections import Counter

import pytest
from datasets import interleave_datasets
from datasets.distributed import split_dataset_by_node
from support.shards import flat, load, write_shards
from support.simulation import Padding, simulate

from hf_shardsafe import DataLoader, ShardSafeError, bucket_batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:Rank . ends first", "ignore:These rows are not counted", "ignore:The dataset.s length"
)
STREAMS, BATCH_SIZE, RECORDS = 8, 4, 900
CLUSTERS = [(2, 3), (4, 2), (8, 1)]


def is_kept(number):
    return number < 300 or number % 7 == 0


def skewed(dataset):
    return dataset.filter(lambda row: is_kept(row["cls"]))


def in_random_order(batch):
    return {"cls": random.sample(batch["cls"], len(batch["cls"]))}


def endless_mix(dataset):
    return interleave_datasets([skewed(dataset).repeat(None), dataset.repeat(None)], [0.7, 0.3], seed=0)


KEPT = list(filter(is_kept, range(RECORDS)))
#: Each has its index option, its steps, and its numbers.
PIPELINES = {
    "counted": ("auto", lambda ds: ds, range(RECORDS)),
    "filter": ("auto", skewed, KEPT),
    "bytes": ("off", skewed, KEPT),
    "seeded batches": ("off", lambda ds: skewed(ds).map(in_random_order, batched=True, batch_size=11, seed=0), KEPT),
    "buckets": ("off", lambda ds: bucket_batches(skewed(ds), key=lambda row: row["cls"] % 3, batch_size=2), KEPT),
    "numbered rows": ("off", lambda ds: ds.filter(lambda row, _: is_kept(row["cls"]), with_indices=True), KEPT),
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    files = write_shards(folder, [RECORDS // 3] * 3)

    def build(index="auto", **options):
        return load(files, index=index, columns=["cls"], cache_dir=folder, **options).shuffle(seed=0, buffer_size=20)

    return build


def pinned(dataset, ranks=1, workers=1, **options):
    return simulate(dataset, ranks, workers, BATCH_SIZE, **{"num_streams": STREAMS, **options})


@pytest.mark.slow
@pytest.mark.parametrize(("index", "steps", "numbers"), PIPELINES.values(), ids=PIPELINES)
def test_one_sequence_with_each_record_once_and_padding_only_in_the_last_step(records, index, steps, numbers):
    dataset = steps(records(index))
    expected = pinned(dataset).sequence
    assert sorted(flat(expected)) == list(numbers)
    for ranks, workers in CLUSTERS:
        run = pinned(dataset, ranks, workers)
        assert run.sequence == expected
        assert run.steps == [-(-len(expected) // ranks)] * ranks
        assert not any(isinstance(batch, Padding) for batches in run.batches for batch in batches[:-1])
        assert run.store.values == {}

    # The last stop is among the new cuts at the epoch's end.
    first = pinned(dataset, 1, 2, steps=5)
    second = pinned(dataset, 4, 1, state=first.states[0], steps=(len(expected) - 10) // 4)
    third = pinned(dataset, 2, 2, state=second.states[0])
    assert first.sequence + second.sequence + third.sequence == expected


@pytest.mark.slow
@pytest.mark.parametrize("steps", [lambda ds: ds, skewed], ids=["counted", "filter"])
def test_the_remainder_policy_and_drop_last_only_touch_the_last_step(records, steps):
    whole = pinned(steps(records()).take(383)).sequence
    assert [len(batch) for batch in whole] == [BATCH_SIZE] * 95 + [3]
    kept = pinned(steps(records(remainder="keep")).take(383), 2, drop_last=True)
    assert (kept.sequence, kept.steps) == (pinned(steps(records()).take(383), drop_last=True).sequence, [48, 47])
    dropped = pinned(steps(records(remainder="drop")).take(383), 4, drop_last=True)
    assert (dropped.sequence, dropped.steps) == (kept.sequence[:92], [23] * 4)
    assert set(map(len, kept.sequence)) == {BATCH_SIZE}


@pytest.mark.slow
def test_an_endless_mix_needs_no_process_group(records):
    dataset = endless_mix(records("off"))
    expected = pinned(dataset, steps=320).sequence
    first = pinned(dataset, 4, 2, steps=35, group=False)
    rest = pinned(dataset, 2, 1, state=first.states, steps=90, group=False)
    assert first.sequence + rest.sequence == expected


@pytest.mark.slow
@pytest.mark.parametrize("steps", [lambda ds: ds, skewed], ids=["counted", "filter"])
@pytest.mark.parametrize("rows", [5, 90])
def test_with_steps_per_epoch_the_next_pass_fills_up_a_step(records, steps, rows):
    dataset = steps(records().take(rows))
    expected = pinned(dataset, steps_per_epoch=80).sequence
    numbers = sorted(row["cls"] for row in dataset)
    assert sorted(flat(expected)[: 2 * len(numbers)]) == sorted(2 * numbers)
    whole = pinned(dataset, 8, steps_per_epoch=10)
    assert (whole.sequence, whole.steps) == (expected, [10] * 8)
    first = pinned(dataset, 4, 2, steps_per_epoch=7)
    assert first.sequence + pinned(dataset, 2, state=first.states[0], steps_per_epoch=26).sequence == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counted", "bytes"])
def test_a_resume_with_another_number_of_streams_or_none_gives_each_record_once(records, name):
    index, steps, numbers = PIPELINES[name]
    seen, state = [], None
    for ranks, streams, taken in [(3, None, 4), (2, 8, 5), (3, 6, 5), (2, None, 3), (4, 4, None)]:
        run = pinned(steps(records(index)), ranks, num_streams=streams, state=state, steps=taken)
        seen, state = seen + run.rows_without_padding, run.states[0]
    assert sorted(seen) == list(numbers)


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
def test_a_resume_with_a_new_filter_is_one_sequence_too(records, index):
    firsts = [pinned(records(index), ranks, steps=12 // ranks) for ranks in (1, 4)]
    rests = [
        pinned(skewed(records(index)), ranks, state=first.states[0])
        for first, ranks in zip(firsts, (8, 2), strict=True)
    ]
    assert rests[0].sequence == rests[1].sequence
    assert sorted(filter(is_kept, flat(firsts[0].sequence + rests[0].sequence))) == KEPT


@pytest.mark.slow
def test_a_function_that_is_not_repeatable_loses_nothing_and_is_named(records):
    def pairs(batch):
        numbers = in_random_order(batch)["cls"]
        return {"cls": [numbers[at : at + 2] for at in range(0, len(numbers), 2)]}

    dataset = skewed(records()).select_columns("cls").map(pairs, batched=True, batch_size=40)
    with pytest.warns(UserWarning, match="gave other rows"), pytest.warns(UserWarning, match="num_streams cannot"):
        run = pinned(dataset, 4)
    assert (set(run.rows), len(set(run.steps))) == (set(KEPT), 1)


@pytest.mark.slow
def test_real_workers_give_the_same_sequence_as_the_main_process(records):
    def batches(dataset, **options):
        loader = DataLoader(dataset, BATCH_SIZE, num_streams=STREAMS, **options)
        return [[batch["cls"].tolist() for batch in loader] for _ in range(2)]

    for dataset in (records(), skewed(records("off"))):
        expected = batches(dataset)
        assert expected[0] == pinned(dataset).sequence != expected[1]
        assert batches(dataset, num_workers=3, persistent_workers=True, timeout=60) == expected


def test_counted_data_keeps_its_length_and_needs_no_process_group(records):
    loaders = [DataLoader(records(), 7, num_streams=STREAMS, rank=rank, world_size=4) for rank in range(4)]
    batches = [[batch["cls"].tolist() for batch in loader] for loader in loaders]
    assert [len(loader) for loader in loaders] == list(map(len, batches)) == [33] * 4
    assert flat(zip(*batches, strict=True))[:129] == simulate(records(), 1, 1, 7, num_streams=STREAMS).sequence
    assert Counter(flat(flat(batches))).keys() == set(range(RECORDS))


def test_a_shuffle_with_no_seed_is_the_same_in_every_run(records):
    def first_batch():
        return next(iter(DataLoader(records().shuffle(), 8, num_streams=2)))["cls"].tolist()

    assert first_batch() == first_batch()


def test_what_cannot_work_is_refused_with_the_fix(records):
    with pytest.raises(ShardSafeError, match=r"among 5 ranks\. It suits the world sizes 1, 2, 3, 4, 6, 12\."):
        DataLoader(records(), num_streams=12, rank=0, world_size=5)
    with pytest.raises(ShardSafeError, match="num_streams must be a positive integer"):
        DataLoader(records(), num_streams=0)
    with pytest.raises(ShardSafeError, match="not both"):
        DataLoader(records(), num_streams=2, global_order=True)
    with pytest.raises(ShardSafeError, match="pass num_streams="):
        DataLoader(skewed(records()), global_order=True)
    with pytest.raises(ShardSafeError, match="Give the loader the whole dataset"):
        DataLoader(split_dataset_by_node(records(), 0, 2).take(5), num_streams=2)
