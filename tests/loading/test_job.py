"""One real job of four ranks, with gloo. tests/jobs/ranks.py holds its scenarios."""

import json

import numpy as np
import pytest
from support.launch import JOBS, torchrun
from support.shard_cases import npy, pack
from support.shards import flat, write_shards

pytestmark = pytest.mark.slow
EVERYTHING = set(range(103))
LOPSIDED = {n for n in EVERYTHING if n < 40 or n % 10 == 0}
GLOBAL_BATCH = 4 * 4


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write_shards(folder / "uneven", [50, 30, 20, 3])
    (folder / "other.tar").write_bytes(pack([("0.txt", b"other")]))
    documents = [np.arange(100 * i, 100 * i + 10 + i % 11) for i in range(100)]
    (folder / "tokens.tar").write_bytes(pack([(f"{i}.npy", npy(tokens)) for i, tokens in enumerate(documents)]))
    torchrun(4, JOBS / "ranks.py", folder, env={"HF_DATASETS_CACHE": str(folder / "cache")})
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(4)]

    def outcomes(name, part="value"):
        assert part != "value" or not [rank[name]["error"] for rank in ranks if "error" in rank[name]]
        return [rank[name].get(part) for rank in ranks]

    return outcomes


def assert_even(ranks, expected, steps=None):
    assert len({len(batches) for batches in ranks}) == 1
    assert steps in (None, len(ranks[0]))
    assert set(flat(flat(ranks))) == expected


@pytest.mark.parametrize("name", ["one_scan", "shared_scan"])
def test_each_shard_is_scanned_once(job, name):
    assert_even([rank["steps"] for rank in job(name)], EVERYTHING, 7)
    scanned = flat(rank["scanned"] for rank in job(name))
    assert len(scanned) == len(set(scanned)) <= 4
    assert name == "one_scan" or len(scanned) == 4


def test_an_empty_rank_borrows_features(job):
    renamed, stored = ["cls", "meta", "__key__", "__url__"], ["cls", "json", "__key__", "__url__"]
    counts = zip([0, 50, 30, 20], [50, 30, 20, 0], strict=True)
    assert job("empty_rank") == [[renamed, ["txt", "__key__", "__url__"], n, stored, built] for n, built in counts]
    assert [len(warned) for warned in job("empty_rank", "warnings")] == [2, 1, 0, 2]
    assert all("pool_ranks" in warning for warning in flat(job("empty_rank", "warnings")))
    assert "outside main_process_first" in job("features_wanted_too_early")[0]


def test_pool_ranks(job):
    features, steps, built = zip(*job("pooled"), strict=True)
    assert set(map(tuple, features)) == {("cls", "json", "__key__", "__url__")}
    assert_even(steps, set(range(100)), 5)
    assert list(built) == list(map(flat, steps))
    assert job("pooled", "warnings") == [[]] * 4


def test_a_seed_for_each_rank_gives_one_state(job):
    ranks = job("seeds_differ")
    assert_even([rank["steps"] for rank in ranks], EVERYTHING)
    assert len(flat(flat(rank["steps"] for rank in ranks))) == 104
    assert all(rank["state"] == ranks[0]["state"] for rank in ranks)


def test_ranks_that_run_out_take_over_unread_rows(job):
    runs = {name: [rank[name] for rank in job("filtered")] for name in job("filtered")[0]}
    assert_even(runs["pad"], LOPSIDED)
    assert_even(runs["bytes"], EVERYTHING)
    assert_even(runs["borrowed"], set(range(30)))
    assert len(flat(flat(runs["pad"]))) < len(LOPSIDED) + GLOBAL_BATCH
    assert len(flat(flat(runs["bytes"]))) < len(EVERYTHING) + GLOBAL_BATCH
    kept = flat(flat(runs["drop"]))
    assert len({len(batches) for batches in runs["drop"]}) == 1
    assert len(LOPSIDED) - GLOBAL_BATCH < len(kept) == len(LOPSIDED.intersection(kept))
    assert sorted(flat(flat(runs["keep"]))) == sorted(LOPSIDED)
    assert max(map(len, runs["keep"])) - min(map(len, runs["keep"])) <= 1


def test_an_agreed_epoch_resumes_exactly(job):
    for rank in job("filtered_resume"):
        assert rank["states"] == job("filtered_resume")[0]["states"]
        assert rank["rests"] == {"1": rank["steps"][1:], "3": rank["steps"][3:]}


def test_rank_0s_state_continues_a_packed_epoch_with_no_index_on_3_then_2_then_4_ranks(job):
    ranks = job("packed_on_three_topologies")
    rows = flat(flat(flat(ranks)))
    assert set(rows) == {number + 1000 * copy for number in LOPSIDED for copy in range(2)}
    assert len(rows) < 2 * len(LOPSIDED) + 4 * 3
    assert len({len(stages[-1]) for stages in ranks}) == 1


def test_ranks_may_differ_in_their_workers(job):
    assert_even(job("workers_differ"), LOPSIDED)


def test_a_rank_that_leaves_a_fixed_epoch_stops_the_others_and_the_stream_goes_on(job):
    ranks = job("leaves_a_fixed_epoch")
    assert [list(map(len, epochs)) for epochs in ranks] == [[1, 2]] * 4
    assert [flat(epochs) for epochs in ranks] == [rank["pad"][:3] for rank in job("filtered")]


def whole_epoch(job):
    return len(job("filtered")[0]["pad"])


def test_nobody_is_stranded(job):
    assert job("leaves_early") == [[2, whole_epoch(job)]] * 4
    assert ["Rank 2 left the loop" in "".join(w) for w in job("leaves_early", "warnings")] == [True, True, False, True]
    errors = job("fails", "error")
    assert errors.pop(2).startswith("ZeroDivisionError")
    assert all("Rank 2 failed with ZeroDivisionError" in error for error in errors)
    alone, in_a_pair, together = zip(*job("some_ranks_only"), strict=True)
    assert alone == (12, None, None, None)
    assert in_a_pair in [(steps, 0, 0, steps) for steps in (6, 7)]
    assert set(together) == {whole_epoch(job)}


def test_replicas_get_the_same_batches(job):
    for ranks in zip(*job("replicas"), strict=True):
        assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
        assert_even(ranks, LOPSIDED)


def test_nested_and_repeated_splits(job):
    for ranks in zip(*job("nested"), strict=True):
        assert_even(ranks, EVERYTHING, 7)


def test_token_blocks(job):
    assert {(length, len(steps)) for length, steps in job("tokens")} == {(18, 18)}
    tokens = flat(flat(flat(steps for _, steps in job("tokens"))))
    assert len(tokens) == len(set(tokens)) == 4 * 18 * 2 * 10


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lists_split_again", "pool_ranks=True"),
        ("same_shard_everywhere", "different parts"),
        ("levels_differ", "different indexes"),
        ("seeds_before_skip", "one seed"),
    ],
)
def test_ranks_that_disagree_are_stopped(job, name, words):
    errors = list(filter(None, job(name, "error")))
    assert errors
    assert all(words in error for error in errors)
