import random
import sys
import weakref
from collections import Counter
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.shards import flat, load, through_json, write_shards
from support.simulation import simulate

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning, bucket_batches
from hf_shardsafe.pipeline.held_rows import weighed
from hf_shardsafe.plan.buckets import BucketLimits, Buckets, Waiting

RECORDS = 900


def shape(row):
    return 0 if row["cls"] % 97 == 0 else 1 + row["cls"] % 7 // 2  # the first is rare


def seconds(row):
    return 1 + random.Random(int(row["cls"])).random() * 19


def seconds_of(numbers):
    return [seconds({"cls": number}) for number in numbers]


WAYS = {
    "key": {"key": shape, "batch_size": 8},
    "length": {"length": seconds, "max_total": 100, "buffer_size": 150},
    "both": {"key": shape, "length": seconds, "max_total": 100, "batch_size": 12, "buffer_size": 150},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("buckets"), [500, 300, 100])


@pytest.fixture
def dataset(files):
    return load(files, columns=["cls"])


def numbers_in(batches):
    return [batch["cls"] for batch in batches]


def test_batches_have_one_key_and_only_the_last_are_short(dataset):
    bucketed = bucket_batches(dataset, **WAYS["key"])
    batches = numbers_in(bucketed)
    assert sorted(flat(batches)) == list(range(RECORDS))
    assert {len({shape({"cls": number}) for number in batch}) for batch in batches} == {1}
    assert set(map(len, batches[:-5])) == {8}
    assert bucketed.features == dataset.batch(8).features
    assert next(iter(bucketed)).keys() == next(iter(dataset.batch(8))).keys()


@pytest.mark.parametrize("way", ["length", "both"])
def test_batches_have_like_lengths_within_the_limits(dataset, way):
    batches = numbers_in(bucket_batches(dataset, **{**WAYS[way], "buffer_size": None}))
    lengths = list(map(seconds_of, batches))
    assert sorted(flat(batches)) == list(range(RECORDS))
    assert max(map(sum, lengths)) <= 100
    assert sum(len(batch) * max(batch) for batch in lengths) < 1.35 * sum(flat(lengths))  # at random it is 1.7
    if way == "both":
        assert max(map(len, batches)) == 12
        assert {len({shape({"cls": number}) for number in batch}) for batch in batches} == {1}


def chosen(rows, limits):
    buckets = Buckets(limits)
    for row in rows:
        buckets.add(row)
        while choice := buckets.take():
            yield choice.rows
        assert len(buckets) < limits.buffer_size
        assert buckets.nbytes <= limits.buffer_bytes
    while choice := buckets.take(input_has_ended=True):
        yield choice.rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "max_total"),
    [
        (lambda rng: rng.uniform(1, 30), 100),
        (lambda rng: min(rng.gammavariate(6, 2), 35), 200),
        (lambda rng: min(int(rng.lognormvariate(6, 1)), 4096), 4096),
    ],
    ids=["clips", "read speech", "documents"],
)
def test_totals_average_90_percent_of_the_limit(draw, max_total):
    rng = random.Random(0)
    rows = [Waiting(draw(rng), arrival) for arrival in range(6000)]
    totals = [sum(row.length for row in batch) for batch in chosen(rows, BucketLimits(True, None, max_total, 1000, 1))]
    assert 0.9 < sum(totals) / len(totals) / max_total <= 1


@given(
    st.lists(st.tuples(st.integers(0, 10), st.integers(0, 3), st.integers(0, 40)), max_size=60),
    st.builds(BucketLimits, st.booleans(), st.integers(1, 6), st.integers(10, 30), st.integers(6, 20), st.just(150)),
    st.integers(0, 20),
)
def test_the_rows_that_are_left_give_the_batches_that_are_left(traits, limits, done):
    if not limits.by_length:
        limits = BucketLimits(False, limits.batch_size, None, limits.buffer_size, limits.buffer_bytes)
    rows = [Waiting(length * limits.by_length, n, key, nbytes) for n, (length, key, nbytes) in enumerate(traits)]
    whole = list(chosen(rows, limits))
    assert sorted(flat(whole)) == sorted(rows)
    given_out = set(flat(whole[:done]))
    assert list(chosen([row for row in rows if row not in given_out], limits)) == whole[done:]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("index", ["auto", "off"])
def test_equal_steps_and_a_resume_on_any_topology(files, way, index):
    source = load(files, columns=["cls"], index=index).shuffle(seed=1, buffer_size=50)
    dataset = bucket_batches(source, **WAYS[way])
    whole, first = simulate(dataset, 3, 1, 1), simulate(dataset, 3, 1, 1, steps=9)
    rest = simulate(dataset, 3, 1, 1, state=first.states[0])
    assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches
    assert len(set(whole.steps)) == 1

    second = simulate(dataset, 2, 2, 1, state=first.states[0], steps=7)
    third = simulate(dataset, 4, 1, 1, state=second.states[0])
    assert len(set(third.steps)) == 1
    assert Counter(first.rows + second.rows + third.rows_without_padding) == Counter(range(RECORDS))


@pytest.mark.slow
def test_real_workers_give_tensors_and_resume(dataset):
    bucketed = bucket_batches(dataset.with_format("torch"), key=lambda row: row["cls"] % 3, batch_size=16)
    loader = DataLoader(bucketed.shuffle(seed=0), batch_size=None, num_workers=2)
    before = [batch["cls"] for batch in islice(loader, 10)]
    resumed = DataLoader(bucketed.shuffle(seed=0), batch_size=None)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert {(batch.shape, len((batch % 3).unique())) for batch in before} == {((16,), 1)}
    assert sorted(torch.cat(before + numbers_in(resumed)).tolist()) == list(range(RECORDS))


def test_a_column_can_be_the_key_and_later_steps_work(dataset):
    with_size = dataset.map(lambda row: {"size": np.array([row["cls"] % 2, 1])})
    bucketed = bucket_batches(with_size, key="size", batch_size=4).map(lambda b: {"n": random.random()}, seed=0)
    assert numbers_in(bucketed.take(2)) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert [row["n"] for row in bucketed.take(3)] == [row["n"] for row in bucketed.take(3)]


def test_an_endless_dataset_gives_no_short_batch(dataset):
    bucketed = bucket_batches(dataset.repeat(None), **WAYS["key"])
    assert set(map(len, numbers_in(islice(bucketed, 300)))) == {8}


@pytest.mark.parametrize(
    ("limits", "buffer_size", "words"),
    [({}, 20, "holds 20 waiting rows.*raise buffer_size="), ({"buffer_bytes": 10**6}, None, "1 MB.*buffer_bytes")],
)
def test_memory_is_bounded_and_short_batches_are_announced(files, limits, buffer_size, words):
    pulled = count()
    heavy = load(files, limits=limits).map(lambda row: {"pulled": next(pulled), "data": np.zeros(50_000, np.uint8)})
    with pytest.warns(ShardSafeWarning, match=words):
        first = next(iter(bucket_batches(heavy, key="cls", batch_size=4, buffer_size=buffer_size)))
    assert (first["cls"], next(pulled)) == ([0], 20)


LARGE = 100_000
HOLDERS = {
    "list": lambda: [{"text": "Hello"}, {"text": "x" * LARGE}],
    "object": lambda: SimpleNamespace(parts=[bytes(LARGE)]),
    "slice in an object": lambda: SimpleNamespace(part=np.ones(LARGE, np.uint8)[:10]),
    "array of objects": lambda: np.array([None, bytes(LARGE)], object),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_a_value_keeps_alive_counts(files, holder):
    pulled = count()
    heavy = load(files, limits={"buffer_bytes": 10 * LARGE})
    heavy = heavy.map(lambda row: {"pulled": next(pulled), "value": HOLDERS[holder]()})
    next(iter(bucket_batches(heavy, length="cls", batch_size=4)))
    assert next(pulled) == 10


def test_a_waiting_slice_lets_go_of_its_array(files):
    def slices(row):
        return {"array": np.full(LARGE, row["cls"])[:2], "nested": [{"tensor": torch.full([LARGE], row["cls"])[:2]}]}

    sliced = load(files, limits={"buffer_bytes": LARGE}).take(30).map(slices)
    (batch,) = bucket_batches(sliced, length="cls", batch_size=30)
    tensors = [nested[0]["tensor"] for nested in batch["nested"]]
    assert [array[0] for array in batch["array"]] == [tensor[0] for tensor in tensors] == list(range(30))
    assert all(array.base is None for array in batch["array"])
    assert {tensor.untyped_storage().nbytes() for tensor in tensors} == {16}


SLICES = {
    "tensor of an array": lambda array: torch.from_numpy(array[:2]),
    "array of a tensor": lambda array: torch.from_numpy(array)[:2].numpy(),
    "memoryview": lambda array: memoryview(array)[:2],
    "Arrow": lambda array: pa.array(array)[:2],
}


@pytest.mark.parametrize("cut", SLICES.values(), ids=SLICES)
def test_the_array_behind_a_slice_of_another_library_is_let_go_or_counted(cut):
    array = np.arange(LARGE)
    whole, nbytes = weakref.ref(array), array.nbytes
    row, size = weighed({"value": cut(array)})
    del array
    assert np.asarray(row["value"]).tolist() == [0, 1]
    assert size >= nbytes if whole() is not None else size < 100


@pytest.mark.slow
@pytest.mark.parametrize("keys", [1, 10**6])
def test_a_larger_buffer_takes_no_more_work(keys):
    rows = [Waiting(1 + n * 7919 % 500, n, n % keys) for n in range(2000)]

    def lines_run(buffer_size):
        lines, before = count(), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            list(chosen(rows, BucketLimits(True, None, 2048, buffer_size, 1)))
        finally:
            sys.settrace(before)
        return next(lines)

    assert lines_run(1000) < 1.3 * lines_run(100)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"length": "cls", "max_total": 40}, r"length 41 alone is over max_total=40.*shard-000.tar, record '000041'"),
        ({"length": lambda row: None, "max_total": 40}, "must be a number from 0, not None.*record '000000'"),
        ({"key": lambda row: float("nan"), "batch_size": 2}, "not nan"),
        ({"key": lambda row: {}, "batch_size": 2}, "not {}"),
        ({"key": "size", "batch_size": 2}, "no column 'size'"),
        ({"batch_size": 2}, "needs key="),
        ({"key": "cls"}, "needs batch_size="),
        ({"key": "cls", "max_total": 5}, "needs length="),
        ({"key": "cls", "batch_size": 0}, "positive integer"),
        ({"key": "cls", "batch_size": 8, "buffer_size": 4}, "at least one batch"),
    ],
)
def test_errors(dataset, options, words):
    with pytest.raises(ShardSafeError, match=words):
        list(bucket_batches(dataset, **options))


def test_a_resume_notices_steps_that_are_not_repeatable(dataset):
    rng = random.Random(0)
    bucketed = bucket_batches(dataset.filter(lambda row: rng.random() < 0.5), **WAYS["key"])
    state = simulate(bucketed, 1, 1, 1, steps=5).states[0]
    with pytest.warns(ShardSafeWarning, match=r"gave other rows.* repeats up to \d+ rows"):
        assert simulate(bucketed, 1, 1, 1, state=state).steps[0] > 40


def test_a_costly_resume_is_announced(dataset):
    bucketed = bucket_batches(
        dataset, key=lambda row: row["cls"] * (row["cls"] % 128 == 1), batch_size=2, buffer_size=20
    )
    state = simulate(bucketed, 1, 1, 1, steps=300).states[0]
    with pytest.warns(ShardSafeWarning, match=r"reads 60\d rows again to find the 5"):
        simulate(bucketed, 1, 1, 1, state=state, steps=1)
