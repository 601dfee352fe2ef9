"""`loader.stats()`, and the log of a slow batch."""

import io
import json
import logging
import threading
import time

import numpy as np
import pytest
from datasets import interleave_datasets
from support.shards import load, numbers, write_shards
from support.stored_runs import in_process_group

from hf_shardsafe import DataLoader, bucket_batches
from hf_shardsafe.storage.local import LocalFile

pytestmark = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
NAP = 0.05
ROWS = 41


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("stats"), [20, 21])


def nap_at_seven(row):
    """Takes a row or a batch, and keeps it."""
    labels = row["cls"] if isinstance(row["cls"], list) else [row["cls"]]
    time.sleep(NAP * (7 in labels))


async def awaited_nap(row):
    nap_at_seven(row)


def napping_filter(row):
    nap_at_seven(row)
    return True


def napping_collate(rows):
    nap_at_seven({"cls": numbers(rows)})
    return numbers(rows)


def stats_after_a_pass(dataset, **options):
    loader = DataLoader(dataset, **{"batch_size": 4, "collate_fn": numbers, **options})
    list(loader)
    return json.loads(json.dumps(loader.stats()))


STAGES = {
    "a map": ("map(nap_at_seven)", lambda ds: ds.map(nap_at_seven)),
    "a batched map": ("map(nap_at_seven)", lambda ds: ds.map(nap_at_seven, batched=True, batch_size=5)),
    "an async map": ("map(awaited_nap)", lambda ds: ds.map(awaited_nap)),
    "a filter": ("filter(napping_filter)", lambda ds: ds.filter(napping_filter)),
}


@pytest.mark.parametrize("name", STAGES)
def test_a_functions_time_stands_under_its_name_and_is_counted_once(shards, name):
    stage, step = STAGES[name]
    stats = stats_after_a_pass(step(load(shards)), collate_fn=napping_collate)
    seconds = stats["stage_seconds"]
    assert seconds.keys() == {"read", "decode", "collate", stage}
    assert min(seconds[stage], seconds["collate"]) >= NAP
    assert sum(seconds.values()) <= stats["waited_seconds"] <= stats["elapsed_seconds"]


@pytest.mark.slow
def test_a_stall_among_many_quick_calls_is_the_functions_time(tmp_path):
    def stall(row):
        if row["cls"] == 500:
            time.sleep(10 * NAP)

    seconds = stats_after_a_pass(load(write_shards(tmp_path, [600])).map(stall))["stage_seconds"]
    assert max(seconds, key=seconds.get) == "map(stall)"


def test_the_key_of_buckets_is_not_taken_for_decoding(shards):
    buckets = bucket_batches(load(shards), key=napping_filter, batch_size=4)
    assert stats_after_a_pass(buckets, batch_size=None, collate_fn=len)["stage_seconds"]["bucket_batches"] >= NAP


def test_two_lambdas_are_two_stages(shards):
    dataset = load(shards).map(lambda row: None)
    dataset = dataset.map(lambda row: None)
    named = [name for name in stats_after_a_pass(dataset)["stage_seconds"] if "map(lambda at test_stats.py:" in name]
    assert len(named) == 2


def test_decoding_inside_a_function_is_decoding(tmp_path, monkeypatch):
    array = io.BytesIO()
    np.save(array, np.arange(3))
    dataset = load(write_shards(tmp_path, [2], members=lambda n: [(f"{n}.npy", array.getvalue())]))
    frombuffer = np.frombuffer

    def slowly(*arguments, **options):
        time.sleep(NAP)
        return frombuffer(*arguments, **options)

    def total(row):
        with monkeypatch.context() as patch:
            patch.setattr(np, "frombuffer", slowly)
            return {"cls": sum(row["npy"])}

    stats = stats_after_a_pass(dataset.map(total))
    assert stats["stage_seconds"]["decode"] >= 2 * NAP
    assert sum(stats["stage_seconds"].values()) <= stats["waited_seconds"]


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("index", ["auto", "off"])
def test_slow_storage_is_reading(shards, monkeypatch, index, shuffles):
    dataset = load(shards, index=index)
    loader = DataLoader(dataset.shuffle(seed=0) if shuffles else dataset, batch_size=4)
    list(loader)  # the scan is not a worker's
    before, call, naps = loader.stats(), LocalFile._call, []

    def slowly(self, *arguments):
        naps.append(0.002)
        time.sleep(naps[-1])
        return call(self, *arguments)

    monkeypatch.setattr(LocalFile, "_call", slowly)
    list(loader)
    assert loader.stats()["stage_seconds"]["read"] - before["stage_seconds"]["read"] >= sum(naps) > 0


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_counts_add_up_over_workers_and_epochs(shards, tmp_path, num_workers):
    def check(row):
        nap_at_seven(row)
        if row["cls"] in (3, 30):
            raise ValueError("a bad record")

    other = write_shards(tmp_path, [ROWS], first=100)
    mix = interleave_datasets(
        [load(shards).map(check, on_error="skip"), load(other)], stopping_strategy="all_exhausted"
    )
    loader = DataLoader(mix, batch_size=4, num_workers=num_workers, collate_fn=numbers)
    assert loader.stats()["rows"] == loader.stats()["bytes_read"] == 0
    batches = [*loader, *loader]
    stats = loader.stats()
    assert (stats["batches"], stats["rows"]) == (len(batches), 2 * (2 * ROWS - 2))
    assert (stats["skipped_records"], stats["repeated_rows"]) == (4, 0)
    assert stats["rows_by_source"] == {
        shards.replace("*.tar", "00*"): 2 * (ROWS - 2),
        other.replace("*", "000"): 2 * ROWS,
    }
    assert stats["stage_seconds"]["map(check)"] >= 2 * NAP
    assert stats["bytes_read"] >= 2 * 2 * ROWS * 2048


def test_two_loaders_that_take_turns_each_count_their_own_bytes(shards):
    one, other = (DataLoader(load(shards, index="off"), batch_size=4) for _ in range(2))
    list(zip(one, other, strict=True))
    alone = stats_after_a_pass(load(shards, index="off"))
    assert one.stats()["bytes_read"] == other.stats()["bytes_read"] == alone["bytes_read"] >= ROWS * 2048


@pytest.mark.slow
def test_a_rank_counts_its_padding_and_its_wait_for_another(shards, monkeypatch):
    def job(rank):
        def stall(row):
            time.sleep(10 * NAP * (rank == 1 and row["cls"] == 40))
            return True

        planned, agreed = load(shards), load(shards).filter(stall)
        return stats_after_a_pass(planned), stats_after_a_pass(agreed)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    planned, agreed = zip(*in_process_group(2, job), strict=True)
    assert [(stats["rows"], stats["repeated_rows"]) for stats in planned] == [(21, 0), (21, 1)]
    assert sum(stats["rows"] - stats["repeated_rows"] for stats in agreed) == ROWS
    assert agreed[0]["waited_seconds"] >= agreed[0]["waited_for_ranks_seconds"] > 0
    assert agreed[1]["waited_seconds"] - agreed[1]["waited_for_ranks_seconds"] >= 10 * NAP


@pytest.fixture
def logged():
    """An event that is set once a slow batch is logged. It has the `messages`."""
    event, handler = threading.Event(), logging.Handler()
    event.messages = []
    handler.emit = lambda record: (
        "one batch" in record.msg and (event.messages.append(record.getMessage()), event.set())
    )
    logging.getLogger("hf_shardsafe").addHandler(handler)
    yield event
    logging.getLogger("hf_shardsafe").removeHandler(handler)


def test_a_function_that_hangs_is_logged_meanwhile_with_its_rank_and_record(shards, logged):
    def hang(row):
        if row["cls"] == 30:
            logged.clear()
            assert logged.wait(20)

    stats_after_a_pass(load(shards, limits={"slow_batch_seconds": 0.05}).map(hang), rank=1, world_size=2)
    place = f"the stage map(hang), at {shards.replace('*', '001')}, record '000030'"
    assert any(message.startswith("Rank 1 ") and place in message for message in logged.messages)


def test_a_read_that_hangs_is_logged_with_its_shard_before_other_ranks_give_up(shards, logged, monkeypatch):
    dataset, read = load(shards, index="off", limits={"wait_seconds": 0.1}), LocalFile.read

    def hang(self, offset, size):
        if self.shard.name == "shard-001.tar" and not offset:
            logged.clear()
            assert logged.wait(20)
        return read(self, offset, size)

    monkeypatch.setattr(LocalFile, "read", hang)
    stats_after_a_pass(dataset)
    assert any(f"the stage read, at {shards.replace('*', '001')}" in message for message in logged.messages)


@pytest.mark.slow
def test_a_slow_training_step_is_not_a_slow_batch(shards, logged):
    loader = DataLoader(load(shards, limits={"slow_batch_seconds": 0.3}), batch_size=4)
    batches = iter(loader)
    next(batches)
    logged.clear()
    assert not logged.wait(0.5)
    batches.close()
