"""A resume after each kind of change. test_random_changes.py combines them."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, interleave_datasets
from datasets.distributed import split_dataset_by_node
from support.shard_cases import npy, pack
from support.shards import flat, load, members_of, write_shards
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe.errors import StateError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")]
indexes = pytest.mark.parametrize("index", ["auto", "off"])
ONCE = "all_exhausted_without_replacement"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Six shards each of `a`, `b` and `c`, whose 300 records are numbered from 0, 1000 and 2000."""
    folder = tmp_path_factory.mktemp("changes")
    for number, name in enumerate("abc"):
        write_shards(folder / name, [50] * 6, first=1000 * number)
    return lambda name, numbers=range(6): [str(folder / name / f"shard-{number:03d}.tar") for number in numbers]


def source(files, **options):
    return load(files, remainder="keep", **options).select_columns("cls").shuffle(seed=0, buffer_size=40)


def resumed(before, after, steps=10, last_steps=None, **options):
    """The rows before and after a resume from 2 ranks on 3."""
    first = simulate(before, 2, 2, 4, steps=steps)
    return first.rows, simulate(after, 3, 1, 5, first.states[0], last_steps, **options).rows


def share(rows, name):
    return sum(number // 1000 == "abc".index(name) for number in rows) / len(rows)


@indexes
def test_a_filter_is_added_and_removed(shards, index, caplog):
    ds = source(shards("a"), index=index)
    odd = ds.filter(lambda row: row["cls"] % 2)
    before, after = resumed(ds, odd)
    assert sorted(after) == [number for number in range(1, 300, 2) if number not in before]
    assert caplog.text.count("The run has changed") == 1
    assert "No record comes twice" in caplog.text

    before, after = resumed(odd, ds)
    assert max(Counter(before + after).values()) == 1
    assert set(before + after) >= set(range(1, 300, 2))


@pytest.mark.parametrize("known_from", ["a scan", "nothing", "a sidecar"])
def test_skipping_is_turned_on_after_a_damaged_record(tmp_path, known_from):
    files = write_shards(tmp_path, [60, 60, 60])
    members = [(name, b"x" if name == "000080.cls" else data) for n in range(60, 120) for name, data in members_of(n)]
    (tmp_path / "shard-001.tar").write_bytes(pack(members))
    options = {"index": "off"} if known_from == "nothing" else {}
    if known_from == "a sidecar":
        (tmp_path / "sizes.json").write_text(json.dumps({f"shard-00{n}.tar": 60 for n in range(3)}))
        options = {"limits": {"local_scan_bytes": 1}}
    before, after = resumed(*(load(files, remainder="keep", on_error=how, **options) for how in ("raise", "skip")), 2)
    assert sorted(before + after) == [number for number in range(180) if number != 80]


@pytest.mark.parametrize("scan_bytes", [1, 1 << 30])
def test_skipping_is_turned_on_for_a_cut_shard_that_a_sidecar_counts(tmp_path, scan_bytes):
    files = write_shards(tmp_path, [40, 40, 40])
    (tmp_path / "sizes.json").write_text(json.dumps({f"shard-00{n}.tar": 40 for n in range(3)}))
    last = tmp_path / "shard-002.tar"
    last.write_bytes(last.read_bytes()[: 30 * 2048 + 100])
    options = {"remainder": "keep", "limits": {"local_scan_bytes": scan_bytes}}
    first = simulate(load(files, **options), 1, steps=12)
    skipping = load(files, on_error="skip", max_error_rate=1.0, **options)
    assert sorted(first.rows + simulate(skipping, 2, state=first.states[0]).rows) == sorted(simulate(skipping, 1).rows)


@indexes
@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted", ONCE])
def test_new_weights_hold_from_the_first_step(shards, index, strategy):
    a, b = (source(shards(name), index=index) for name in "ab")
    old = interleave_datasets([a, b], [0.8, 0.2], 0, stopping_strategy=strategy)
    new = interleave_datasets([b, a], [0.75, 0.25], 0, stopping_strategy=strategy)
    before, early = resumed(old, new, last_steps=12)
    assert share(early, "b") == pytest.approx(0.75, abs=0.1)
    assert len(set(early)) == len(early)
    assert strategy == "all_exhausted" or set(before).isdisjoint(early)  # which had begun to repeat `a`

    seen = Counter(flat(resumed(old, new)))
    assert seen.keys() >= set(range(1000, 1300))
    if strategy != "first_exhausted":
        assert seen.keys() >= set(range(300))
    if strategy == "all_exhausted":  # all of `b` is repeated, and not only what was unread of it
        assert min(seen[number] for number in range(1000, 1300)) >= 2
    else:
        assert max(seen.values()) == 1


HOLDERS = {
    "batched map": lambda ds: ds.map(lambda batch: batch, batched=True, batch_size=25),
    "buckets": lambda ds: hf_shardsafe.bucket_batches(ds, key=lambda r: r["cls"] % 5, batch_size=2, buffer_size=20),
    "async map": lambda ds: ds.filter(lambda row: True).map(waited),
}


async def waited(row):
    await asyncio.sleep(0)
    return row


@indexes
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_rows_in_flight_in_a_step_that_stays_come_once(shards, index, holder):
    def mix(weights, numbers):
        parts = [source(shards(name, numbers), index=index) for name in "ab"]
        return holder(interleave_datasets(parts, weights, 0, stopping_strategy=ONCE))

    rows, state = [], None
    for ranks, steps, weights, count in [
        (2, 3, [0.8, 0.2], 4),
        (3, 1, [0.3, 0.7], 5),
        (1, 2, [0.5, 0.5], 6),
        (2, None, [0.5, 0.5], 6),
    ]:
        run = simulate(mix(weights, range(count)), ranks, 2, 3, state, steps)
        rows, state = rows + run.rows, run.states[0]
    assert sorted(rows) == [*range(300), *range(1000, 1300)]


@indexes
def test_rows_in_flight_in_a_step_that_changes_are_counted(shards, index, caplog):
    ds = source(shards("a"), index=index)
    before, after = resumed(HOLDERS["batched map"](ds), ds, steps=4)
    assert set(before + after) == set(range(300))
    assert len(before + after) == 300 + len(before)
    assert "records are read again for rows in flight" in caplog.text


@indexes
def test_new_shards_are_blended_into_the_rest(shards, index):
    old, new = source(shards("a", [1, 2, 4, 5]), index=index), source(shards("a"), index=index)
    before, after = resumed(old, new)
    assert sorted(before + after) == list(range(300))
    _, early = resumed(old, new, last_steps=7)
    assert sum(number // 50 in (0, 3) for number in early) / len(early) == pytest.approx(100 / 220, abs=0.15)


def test_the_rest_of_a_counted_epoch_needs_no_process_group_and_the_next_one_is_whole(shards):
    old, new = source(shards("a", range(4))), source(shards("a"))
    first = simulate(old, 2, steps=5, global_order=True)
    rests = [simulate(new, ranks, 1, 12 // ranks, first.states[0], group=False, global_order=True) for ranks in (1, 3)]
    assert [sorted(batch) for batch in rests[0].batches[0][:-1]] == [
        sorted(flat(step)) for step in zip(*rests[1].batches, strict=True)
    ][:-1]
    assert sorted(first.rows + rests[1].rows) == list(range(300))
    assert simulate(new, 1, state=rests[1].states[0]).rows == simulate(new, 1, epoch=1).rows


@pytest.mark.parametrize("indexes", [("off", "auto"), ("auto", "off")])
@pytest.mark.parametrize("skipped", [0, 70])
def test_an_index_appears_or_is_no_longer_used(shards, indexes, skipped):
    def make(index, count):
        ds = load(shards("a", range(count)), remainder="keep", index=index)
        return (ds.skip(skipped) if skipped else ds).shuffle(seed=0, buffer_size=30)

    assert sorted(flat(resumed(make(indexes[0], 5), make(indexes[1], 6)))) == list(range(skipped, 300))


@indexes
def test_missing_shards_and_sources_are_refused_or_left_out_and_may_come_back(shards, index):
    def mix(*parts):
        return interleave_datasets([source(part, index=index) for part in parts], None, stopping_strategy=ONCE)

    whole, fewer = mix(shards("a"), shards("b"), shards("c")), mix(shards("a", [0, 1, 3, 4, 5]), shards("c"))
    first = simulate(whole, 2, 2, steps=12)
    with pytest.raises(StateError, match=r"a/shard-002\.tar is gone; b/shard-000\.tar is gone.*allow_missing=True"):
        simulate(fewer, 2, state=first.states[0])

    everything = [number + 1000 * n for n in range(3) for number in range(300)]
    missing = {*range(100, 150), *range(1000, 1300)}
    rest = simulate(fewer, 3, state=first.states[0], allow_missing=True)
    assert sorted(rest.rows) == sorted(set(everything) - missing - set(first.rows))

    second = simulate(fewer, 3, state=first.states[0], steps=9, allow_missing=True)
    third = simulate(fewer, 1, state=second.states[0], steps=5)
    last = simulate(whole, 2, state=third.states[0])
    assert sorted(first.rows + second.rows + third.rows + last.rows) == everything


@indexes
def test_a_rewritten_shard_counts_as_new(tmp_path, index):
    files = write_shards(tmp_path, [50, 50, 50])
    first = simulate(source(files, index=index), 2, steps=8)
    (tmp_path / "shard-001.tar").write_bytes(pack([member for n in range(500, 550) for member in members_of(n)]))
    with pytest.raises(StateError, match=r"shard-001\.tar has other content"):
        simulate(source(files, index=index), 2, state=first.states[0])
    rest = simulate(source(files, index=index), 2, state=first.states[0], allow_missing=True)
    assert sorted(rest.rows) == sorted({*range(50), *range(100, 150), *range(500, 550)} - set(first.rows))


def test_what_cannot_be_exact_is_refused_by_name(shards):
    plain = load(shards("a"))
    ds, even, odd = (
        plain.shuffle(seed=0),
        plain.filter(lambda r: r["cls"] % 2 == 0),
        plain.filter(lambda r: r["cls"] % 2),
    )
    for before, after, words in [
        (ds.take(200), ds.take(250), r"take\(200\).*take\(250\)"),
        (plain.skip(10), plain, r"skip\(10\).*all records"),
        (plain.shard(2, 0), plain.shard(2, 1), r"shard\(2, 0\).*shard\(2, 1\)"),
        (plain.take(200), even.take(200), r"filter\(\)\.take\(200\)"),
        (ds, hf_shardsafe.subset(plain, ["000001"]), r"subset \(1 of 300"),
        (load(shards("a", range(5))).shuffle(seed=0).take(200), ds.take(200), "has other shards"),
        (ds.take(200), plain.shuffle(seed=1).take(200).batch(2), r"seeds \[0\].*\[1\]"),
        (ds, ds.filter(lambda row, index: index < 9, with_indices=True), "with_indices"),
        (ds, load(shards("a"), key_split="last").shuffle(seed=0), "key_split='first'.*key_split='last'"),
        (*(interleave_datasets([even, odd], [p, 1 - p], 0) for p in (0.5, 0.7)), "several sources hold a/shard-000"),
    ]:
        with pytest.raises(StateError, match=words):
            resumed(before, after, steps=2)


@indexes
def test_an_endless_mix_keeps_each_sources_lap_and_its_budget(shards, index):
    def mix(weights):
        parts = [source(shards(name, range(count)), index=index).repeat(None) for name, count in (("a", 6), ("b", 2))]
        return interleave_datasets(parts, weights, 0).take(900)

    before, after = resumed(mix([0.2, 0.8]), mix([0.9, 0.1]), steps=40)
    assert len(before + after) == 900
    assert share(after, "a") == pytest.approx(0.9, abs=0.05)
    seen = Counter(before + after)
    assert {seen[number] for number in range(300)} <= {1, 2, 3}


def test_a_dataset_that_holds_its_split_resumes_on_another_world_size(shards):
    def batched(ranks):
        return lambda rank: split_dataset_by_node(load(shards("a")).shuffle(seed=0), rank, ranks).batch(5)

    first = simulate(batched(2), 2, steps=3)
    assert sorted(first.rows + simulate(batched(3), 3, state=first.states[0]).rows) == list(range(300))


@indexes
def test_tokens_stay_exact_when_the_mix_and_the_shards_below_a_packer_change(shards, index):
    def tokens(row):
        return {"cls": np.arange(100 * row["cls"], 100 * row["cls"] + 3 + row["cls"] % 20)}

    def blocks(weights, count, size):
        parts = [source(shards(name, range(count)), index=index).map(tokens) for name in "ab"]
        packed = hf_shardsafe.token_blocks(interleave_datasets(parts, weights, 0, stopping_strategy=ONCE), "cls", size)
        return packed.map(lambda row: {"cls": row["cls"].tolist()})

    seen, state = Counter(), None
    for ranks, steps, *changes in [
        (3, 4, [0.5, 0.5], 2, 8),
        (2, 3, [0.2, 0.8], 2, 5),
        (3, 2, [0.2, 0.8], 3, 8),
        (1, None, [0.7, 0.3], 3, 1),
    ]:
        run = simulate(blocks(*changes), ranks, 1, 2, state, steps)
        seen.update(run.rows)
        state = run.states[0]
    assert seen == Counter(t for n in [*range(150), *range(1000, 1150)] for t in tokens({"cls": n})["cls"].tolist())


@pytest.mark.parametrize("sizes", [(4, 4, 4, 4), (12, 4, 4, 2), (5, 7, 3, 1)])
def test_stored_tokens_take_more_shards_and_another_block_size(tmp_path, sizes):
    write_shards(tmp_path, [30] * 4, members=lambda n: [(f"{n}.cls.npy", npy(np.arange(6 * n, 6 * n + 6)))])

    def blocks(numbers, size):
        documents = load([str(tmp_path / f"shard-00{number}.tar") for number in numbers], remainder="keep")
        packed = hf_shardsafe.token_blocks(documents, "cls.npy", size).shuffle(seed=0, buffer_size=9)
        return packed.map(lambda row: {"cls": row["cls.npy"].tolist()})

    rows, state = [], None
    stages = [(2, 2, [1, 3]), (3, 1, [1, 2, 3]), (1, 4, [1, 2, 3]), (2, None, range(4))]
    for (ranks, steps, numbers), size in zip(stages, sizes, strict=True):
        run = simulate(blocks(numbers, size), ranks, state=state, steps=steps, group=False)
        rows, state = rows + run.rows, run.states[0]
    assert len(rows) == len(set(rows))
    assert 720 - len(rows) <= (0 if sizes[-1] > 1 else 2 * (6 + 2))  # what fills no block of the old or the new shards


@pytest.mark.parametrize(
    ("before", "refused", "advice", "advised"),
    [
        (
            {},
            {"limits": {"local_scan_bytes": 1}},
            'index="build"',
            {"limits": {"local_scan_bytes": 1}, "index": "build"},
        ),
        ({}, {"on_error": "skip"}, 'no on_error="skip"', {}),
        ({"on_error": "skip"}, {}, r"put map\(", {"is_mapped": True}),
    ],
)
def test_advice_works_where_tokens_cease_or_begin_to_be_counted(tmp_path, before, refused, advice, advised):
    write_shards(tmp_path, [6] * 2, members=lambda n: [(f"{n}.cls.npy", npy(np.arange(6 * n, 6 * n + 6)))])
    files = sorted(map(str, tmp_path.glob("*.tar")))

    def blocks(files, is_mapped=False, **options):
        documents = load(files, **options)
        packed = hf_shardsafe.token_blocks(documents.map(lambda row: row) if is_mapped else documents, "cls.npy", 4)
        return packed.map(lambda row: {"cls": row["cls.npy"].tolist()})

    first = simulate(blocks(files[:1], **before), 1, batch_size=1, steps=2)
    with pytest.raises(StateError, match=advice):
        simulate(blocks(files, **refused), 1, state=first.states[0])
    rest = simulate(blocks(files, **advised), 1, state=first.states[0])
    assert sorted(first.rows + rest.rows) == list(range(72))


@pytest.mark.parametrize("kind", ["parquet", "json", "stock"])
def test_other_kinds_of_source_take_changes_too(tmp_path, kind):
    for number in range(4):
        rows = [{"cls": n} for n in range(60 * number, 60 * number + 60)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{number}.parquet", row_group_size=7)
        (tmp_path / f"{number}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Dataset.from_list(rows).to_csv(tmp_path / f"{number}.stock")

    def make(numbers):
        ds = load([str(tmp_path / f"{n}.{kind}") for n in numbers], "csv" if kind == "stock" else kind)
        return (hf_shardsafe.from_stock(ds) if kind == "stock" else ds).shuffle(seed=0, buffer_size=20)

    first = simulate(make([1, 2, 3]), 2, steps=6)
    rest = simulate(make([0, 1, 3]).filter(lambda row: row["cls"] != 5), 1, state=first.states[0], allow_missing=True)
    assert sorted(rest.rows) == sorted({*range(120), *range(180, 240)} - {5} - set(first.rows))


@indexes
def test_after_a_change_a_resume_with_none_gives_the_same_batches(shards, index):
    old = HOLDERS["buckets"](source(shards("a", range(4)), index=index))
    new = HOLDERS["buckets"](interleave_datasets([source(shards(name), index=index) for name in "ab"], [0.6, 0.4], 0))
    state = simulate(old, 2, steps=4).states[0]
    whole = simulate(new, 2, 2, state=state)
    for steps in (0, 1, 9):
        first = simulate(new, 2, 2, state=state, steps=steps)
        rest = simulate(new, 2, 2, state=first.states[0])
        assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


@indexes
def test_with_num_streams_a_changed_run_has_the_same_batches_on_any_cluster(shards, index):
    old, new = source(shards("a", range(4)), index=index), HOLDERS["batched map"](source(shards("a"), index=index))
    sequences = []
    for before, after in [(1, 4), (4, 2)]:
        first = simulate(old, before, steps=12 // before, num_streams=4)
        sequences.append(first.sequence + simulate(new, after, state=first.states[0], num_streams=4).sequence)
    assert sequences[0] == sequences[1]


@indexes
def test_neither_a_state_nor_the_work_of_a_resume_grows_with_the_changes(shards, index):
    calls = Counter()

    def counted(batch):
        calls[len(sizes)] += len(batch["cls"])
        return batch

    parts = [source(shards(name), index=index).repeat(None) for name in "ab"]
    state, sizes = None, []
    for change in range(12):
        weight = 0.3 + change % 4 / 10
        ds = interleave_datasets(parts, [weight, 1 - weight], 0).map(counted, batched=True, batch_size=20)
        state = simulate(ds, 2 + change % 2, 1, 4, state, 8).states[0]
        sizes.append(len(json.dumps(state)))
    assert max(sizes[8:]) < 1.3 * max(sizes[2:6])
    assert max(calls[change] for change in range(8, 12)) <= 1.3 * max(calls[change] for change in range(2, 6))


def test_a_state_holds_no_path(shards):
    state = simulate(source(shards("a")), 1, steps=1).states[0]
    listing = repr(vars(hf_shardsafe.checkpoint.description.listings_in(state)[0]))
    assert "shard-005.tar" in listing
    assert Path(shards("a")[0]).parents[1].name not in listing + json.dumps(state)
