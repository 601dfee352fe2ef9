"""`write` on several ranks. Most tests run them as threads, since the ranks share nothing but files."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import datasets
import pytest
from support.launch import JOBS, torchrun
from support.shards import load, numbers
from support.written import loaded

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, write
from hf_shardsafe.distributed import job
from hf_shardsafe.writing.meeting import Meeting


@pytest.fixture
def on_ranks(monkeypatch):
    """Calls `work(rank)` on each rank, and gives each one's result or error."""
    here = threading.local()
    monkeypatch.setattr(job, "live", lambda: getattr(here, "rank", job.UNSPLIT))

    def run(world_size, work):
        def one(rank):
            here.rank = job.RankInfo(rank, world_size)
            try:
                return work(rank)
            except Exception as error:
                return error

        with ThreadPoolExecutor(world_size) as pool:
            return list(pool.map(one, range(world_size)))

    return run


def keyed(*keys, **values):
    return [{"__key__": str(key), "cls": 0, **values} for key in keys]


@pytest.mark.parametrize(
    ("parts", "kept"),
    [
        ([keyed(0, 1), keyed(0, 2)], 3),
        ([keyed(0, 1, __url__="a"), keyed(2, 0, __url__="a", cls=1)], 3),
        ([keyed(0, 1, 2, 3, 4), keyed(5, 6, 0, 1, 2)], 7),
        ([keyed(0, 1, 2, 3), keyed(4, 5, 4, 5)], 6),
        ([keyed(0, 1, __url__="a"), keyed(0, 1, __url__="b")], 4),
    ],
    ids=["by a split", "computed anew", "a whole batch", "the last batch again", "none, in two shards"],
)
def test_padding_is_kept_once(tmp_path, on_ranks, parts, kept):
    assert on_ranks(2, lambda rank: write(parts[rank], tmp_path / "out").records) == [{"train": kept}] * 2


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([keyed(0, 1, 2), keyed(0, 1, 2, 3)], "Several rows"),
        ([keyed(0, 1, 2, __url__="a")] * 2, "Several rows"),
        ([keyed(0, 1, 0, 1), keyed(2, 3, 2, 3)], "Several rows"),
        ([keyed(0, 1, 2), keyed(0, 1, 3)], "Several rows"),
        ([keyed(0, 1), keyed(2, 1, cls=1)], "Several rows have the key '1'"),
        ([[{"cls": 1}, {"cls": 2}]] * 2, "the same 2 rows"),
    ],
    ids=["keys of two shards", "a second lap", "a second lap of each part", "not last", "other values", "no keys"],
)
def test_other_repeats_are_refused_on_every_rank(tmp_path, on_ranks, parts, words):
    errors = on_ranks(2, lambda rank: write(parts[rank], tmp_path / "out"))
    assert all(isinstance(error, ShardSafeError) and words in str(error) for error in errors), errors


def test_ranks_may_differ_in_the_format_of_media_but_not_in_the_kind_of_values(tmp_path, on_ranks):
    files = [{"bytes": b"", "path": path} for path in ("a.png", "b.jpg")]
    with pytest.warns(ShardSafeWarning, match="read back as"):
        on_ranks(2, lambda rank: write([{"image": files[rank]}], tmp_path / "formats"))
    assert loaded(tmp_path / "formats").features.keys() == {"image.png", "image.jpg", "__key__", "__url__"}
    errors = on_ranks(2, lambda rank: write([{"a": ["text", 1][rank]}], tmp_path / "kinds"))
    assert all("values of one kind" in str(error) for error in errors)


def test_a_stream_that_write_splits_has_no_padding(tmp_path, on_ranks, uneven):
    stream = datasets.concatenate_datasets([load(uneven), load(uneven).take(1)])
    assert all("Several rows" in str(error) for error in on_ranks(2, lambda _: write(stream, tmp_path / "out")))


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "late"), [(0, 1), (1, 0), (1, 2)])
def test_a_failure_reaches_ranks_that_come_late_or_still_work(tmp_path, on_ranks, failing, late):
    def rows(rank):
        for number in count():
            if rank == failing:
                raise RuntimeError("out of memory at https://host/a?signature=SECRET")
            time.sleep(0.01)
            yield {"cls": number}

    def work(rank):
        time.sleep(0.3 * (rank == late))
        write(rows(rank) if rank < 2 else [{"cls": 0}], tmp_path / "out", limits={"wait_seconds": 20})

    errors = on_ranks(3, work)
    assert isinstance(errors.pop(failing), RuntimeError)
    told = f"Rank {failing} failed, so nothing was written: RuntimeError: out of memory at https://host/a"
    assert list(map(str, errors)) == [told] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_rank_writes_its_part(tmp_path, uneven):
    stale = tmp_path / ".stream.shardsafe-partial"  # as a killed job leaves it
    stale.mkdir()
    (stale / "old").mkdir()
    (stale / "call").write_text(json.dumps("old"))
    (stale / "old" / "failure").write_text(json.dumps("Rank 1 failed"))
    output = torchrun(2, JOBS / "write_parts.py", uneven, tmp_path).stdout
    assert numbers(loaded(tmp_path / "stream")) == list(range(103))
    assert [len(load(path)) for path in sorted((tmp_path / "stream").glob("*.tar"))] == [35, 34, 34]
    embeddings = loaded(tmp_path / "padded")
    assert [row["npy"] for row in hf_shardsafe.join(load(uneven), embeddings)] == [[n, n] for n in range(103)]
    assert "rank 0: Rank 1 failed, so nothing was written: ZeroDivisionError" in output
    assert not (tmp_path / "failed").exists()


@pytest.mark.slow
def test_ranks_wait_for_as_long_as_rank_0_is_busy(tmp_path):
    for name in ("0", "1"):
        (tmp_path / name).mkdir()
    first, second = (Meeting(tmp_path, tmp_path / str(rank), rank, 2, wait_seconds=0.5) for rank in range(2))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(lambda: second.join() or second.report("part"))
        first.join()
        with first.busy():
            assert first.collect() == ["part"]
            time.sleep(1.6)
            first.conclude("whole")
        assert result.result(10) == "whole"


def test_a_rank_that_writes_alone_is_told_how(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardSafeError, match="all_ranks=False"):
        write([{"cls": 1}], tmp_path / "out", limits={"wait_seconds": 0.1})
    assert write([{"cls": 1}], tmp_path / "out", all_ranks=False).records == {"train": 1}
