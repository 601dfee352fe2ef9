"""`token_blocks` on the fly. tests/pipeline/test_random_chains.py tries it after random chains."""

import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets, interleave_datasets
from support.data_files import write_rows
from support.shard_cases import npy, pack
from support.shards import flat, load, through_json, write_shards
from support.simulation import simulate

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning, bucket_batches, token_blocks


def tokens_of(number):
    return [1000 * number + place for place in range(number * 7 % 23)]


def tokenize(row):
    return {"cls": tokens_of(row["cls"])}


def tokens_in(rows):
    return flat(row["cls"].flatten().tolist() for row in rows)


def as_lists(blocks):
    return blocks.map(lambda block: {"cls": block["cls"].tolist()})


ALL = flat(map(tokens_of, range(103)))


def test_blocks_and_positions_after_a_map_and_a_filter(uneven, caplog):
    documents = load(uneven).filter(lambda row: row["cls"] % 3).map(tokenize)
    blocks = token_blocks(documents, "cls", 16, positions=True)
    rows, expected = list(blocks), flat(tokens_of(number) for number in range(103) if number % 3)
    assert list(blocks.features) == list(rows[0]) == ["cls", "position_ids"]
    assert tokens_in(rows) == expected[: len(expected) // 16 * 16]
    for row in rows:
        assert row["position_ids"].tolist() == [min(token % 1000, place) for place, token in enumerate(row["cls"])]
    assert "under 16 tokens each" in caplog.text
    batch = next(iter(DataLoader(blocks.with_format("torch"), batch_size=3)))
    assert batch["cls"].shape == batch["position_ids"].shape == (3, 16)
    assert next(iter(blocks.with_format("arrow")))["cls"].to_pylist() == [expected[:16]]


@pytest.mark.parametrize("batched", [False, True])
def test_a_resume_with_another_block_size_goes_on_at_the_next_token(uneven, batched):
    function = (lambda batch: {"cls": list(map(tokens_of, batch["cls"]))}) if batched else tokenize
    documents = load(uneven).select_columns("cls").map(function, batched=batched, batch_size=10)
    first, second = (DataLoader(token_blocks(documents, "cls", size), batch_size=2) for size in (7, 1))
    seen = tokens_in(islice(first, 9))
    second.load_state_dict(through_json(first.state_dict()))
    assert seen + tokens_in(second) == ALL


def test_the_log_counts_the_tokens_that_are_left_out(uneven, caplog):
    run = simulate(as_lists(token_blocks(load(uneven).map(tokenize), "cls", 50)), 2, 2, 1)
    (left_out,) = map(int, re.findall(r"token_blocks left out (\d+) tokens", caplog.text))
    assert len(set(run.rows)) == len(run.rows_without_padding) == len(ALL) - left_out
    assert 0 < left_out < 4 * 50


LATER_STEPS = {
    "take": (lambda blocks: blocks.take(20), ALL[:200], 0),
    "skip": (lambda blocks: blocks.skip(20), ALL[200:], 1),
    "repeat": (lambda blocks: blocks.repeat(2), ALL * 2, 4),
    "concatenation": (lambda blocks: concatenate_datasets([blocks, blocks]), ALL * 2, 2),
    "buckets": (lambda blocks: bucket_batches(blocks, key=lambda row: row["cls"][0] % 2, batch_size=2), ALL, 1),
}


@pytest.mark.filterwarnings("ignore:.*(every reader|readers of take)")
@pytest.mark.parametrize("name", LATER_STEPS)
def test_steps_after_the_blocks(uneven, name):
    step, expected, ends_per_reader = LATER_STEPS[name]
    dataset = step(as_lists(token_blocks(load(uneven).map(tokenize), "cls", 10)))
    first = simulate(dataset, 2, 2, 2, steps=3)
    seen = Counter(first.rows + simulate(dataset, 3, 1, 2, state=first.states[0]).rows_without_padding)
    assert seen <= Counter(expected)
    assert len(expected) - seen.total() <= 9 * 4 * ends_per_reader


def test_pinned_streams_give_the_same_blocks_on_any_cluster(uneven):
    blocks = as_lists(token_blocks(load(uneven).shuffle(seed=0).map(tokenize), "cls", 10))
    alone, shared = (simulate(blocks, ranks, 1, 2, num_streams=4) for ranks in (1, 4))
    in_job_order = [batch for step in zip(*shared.batches, strict=True) for batch in step]
    assert in_job_order[: len(alone.batches[0])] == alone.batches[0]
    assert len(ALL) - 4 * 10 < len(set(alone.rows)) == len(alone.rows)


def test_ranks_share_one_long_document(tmp_path):
    documents = load(write_shards(tmp_path, [1])).map(lambda row: {"cls": np.arange(2400)})
    run = simulate(as_lists(token_blocks(documents, "cls", 10)), 4, 1, 2)
    assert sorted(run.rows_without_padding) == list(range(2400))
    assert run.steps[0] <= 31


def test_a_document_that_has_changed_is_given_whole(uneven):
    def blocks(extra):
        return token_blocks(load(uneven).map(lambda row: {"cls": tokens_of(row["cls"]) + extra}), "cls", 5)

    first, second = DataLoader(blocks([])), DataLoader(blocks([-1]))
    assert tokens_in(islice(first, 2)) == [*tokens_of(1), *tokens_of(2)[:3]]
    second.load_state_dict(first.state_dict())
    with pytest.warns(ShardSafeWarning, match=r"token_blocks\(\), or a step before it, gave other rows"):
        assert tokens_in(islice(second, 4)) == [*tokens_of(2), -1, *tokens_of(3)[:5]]


FILTERS = {"none": lambda ds: ds, "odd": lambda ds: ds.filter(lambda row: row["cls"] % 2)}
FILTERS["thirds"] = lambda ds: ds.filter(lambda row: row["cls"] % 3)


@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize(("before", "after"), [("none", "odd"), ("thirds", "odd"), ("odd", "none")])
def test_half_read_documents_go_on_under_another_filter_if_it_keeps_them(uneven, index, before, after):
    def blocks(name, size):
        documents = FILTERS[name](load(uneven, index=index).shuffle(seed=0, buffer_size=8)).map(tokenize)
        return as_lists(token_blocks(documents, "cls", size))

    first = simulate(blocks(before, 5), 3, 2, 1, steps=8)
    rest = simulate(blocks(after, 1), 2, 1, 8, state=first.states[0]).rows_without_padding
    kept_before, kept_after = (set(tokens_in(token_blocks(blocks(name, 1), "cls", 1))) for name in (before, after))
    assert len({*first.rows, *rest}) == len(first.rows) + len(rest)
    assert (kept_before & kept_after) - set(first.rows) <= set(rest) <= kept_after


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_stored_lists_resume_with_another_size(tmp_path, kind):
    rows = [{"cls": list(range(start, start + 7))} for start in range(0, 49, 7)]
    stored = load(write_rows(tmp_path / f"rows.{kind}", rows), kind)
    first, second = (DataLoader(token_blocks(stored, "cls", size), batch_size=None) for size in (4, 5))
    seen = next(iter(first))["cls"].tolist()
    second.load_state_dict(first.state_dict())
    assert seen + flat(block["cls"].tolist() for block in second) == list(range(49))


def test_an_endless_mix_is_weighted_by_tokens(uneven):
    long = load(uneven).map(lambda row: {"cls": [1] * 50})
    short = Dataset.from_dict({"cls": [[2, 2]] * 9}).to_iterable_dataset()
    mix = interleave_datasets([token_blocks(ds.repeat(None), "cls", 8) for ds in (long, short)], [0.25, 0.75], seed=0)
    counts = Counter(tokens_in(islice(mix, 400)))
    assert counts[2] / counts.total() == pytest.approx(0.75, abs=0.06)


def test_stored_arrays_past_the_scan_limit_are_packed_as_they_come(hub):
    documents = [np.arange(5000 * number, 5000 * number + 4999, dtype="int32") for number in range(400)]
    (hub.root / "tokens.tar").write_bytes(pack([(f"{n}.cls.npy", npy(one)) for n, one in enumerate(documents)]))

    def blocks(**options):
        stored = load(f"{hub.files_url}/tokens.tar", key_split="first", **options)
        return token_blocks(stored, "cls.npy", 3000, positions=True)

    limits = {"remote_scan_bytes": 1 << 20, "buffer_bytes": 1 << 20}
    rows = list(islice(blocks(limits=limits), 5))
    assert hub.stats()["body_bytes"] < (hub.root / "tokens.tar").stat().st_size / 2
    with pytest.raises(TypeError, match="not known ahead"):
        len(blocks(limits=limits))
    for counted in (blocks(), blocks(limits=limits, index="build")):
        assert len(counted) == 400 * 4999 // 3000
        for ours, theirs in zip(rows, counted, strict=False):
            assert ours["cls.npy"].dtype == theirs["cls.npy"].dtype == "int32"
            assert all(np.array_equal(ours[column], theirs[column]) for column in theirs)


@pytest.mark.parametrize("value", [[1.5], [[1], [2]], [[1], [2, 3]], "text", 7, [2**63], [1, None]])
def test_a_value_that_is_not_tokens_names_its_record(uneven, value):
    with pytest.raises(ShardSafeError, match=r"not a flat array that fits int64.*record '000000'"):
        list(token_blocks(load(uneven).map(lambda row: {"cls": value}), "cls", 4))


def test_other_mistakes(uneven):
    for dataset, column, size, message in [
        (load(uneven), "cls", 4, "integer arrays"),
        (load(uneven), "ids", 4, "no column 'ids'"),
        (load(uneven).map(dict), "ids", 4, "no column 'ids'"),
        (load(uneven).map(tokenize), "cls", 0, "positive integer"),
    ]:
        with pytest.raises(ShardSafeError, match=message):
            list(token_blocks(dataset, column, size))
    empty = token_blocks(load(uneven).map(lambda row: {"cls": None}).repeat(None), "cls", 4)
    with pytest.raises(ShardSafeError, match="kept no row"), pytest.warns(ShardSafeWarning, match="kept no row"):
        next(iter(empty))
