"""`map(seed=)`, `map(on_error=)`, and the errors of users' functions."""

import asyncio
import io
import random
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import tfrecord
import torch
from support.shard_cases import npy
from support.shards import by_rank, flat, load, numbers, through_json, write_shards

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning, token_blocks
from hf_shardsafe.errors import StorageError

quiet = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")


def sample():
    return random.random(), random.gauss(0, 1), float(np.random.rand()), float(np.random.randn()), torch.rand(1).item()


def draw(row):
    return {"draw": repr(sample())}


async def draw_around_a_wait(row):
    before = sample()
    await asyncio.sleep(0.001 * (row["cls"] % 3))
    return {"draw": repr((before, sample()))}


def draws(rows):
    return {row["cls"]: row["draw"] for row in rows}


@pytest.mark.slow
def test_draws_follow_the_record_on_any_topology_and_in_any_order(uneven):
    bare = load(uneven, remainder="keep").select_columns("cls")
    expected = draws(bare.map(draw, seed=0))
    assert len(set(expected.values())) == 103
    assert all(len(set(eval(text))) == 5 for text in expected.values())
    for dataset in (bare.shuffle(seed=5), load(uneven, index="off", remainder="keep").filter(lambda row: True)):
        mapped = dataset.map(draw, seed=0)
        loaders = [
            DataLoader(mapped, 4, num_workers=2 * rank, collate_fn=list, rank=0, world_size=1) for rank in (0, 1)
        ]
        loaders += [DataLoader(mapped, 4, collate_fn=list, rank=rank, world_size=3) for rank in range(3)]
        assert draws(flat(loaders[0])) == draws(flat(loaders[1])) == draws(flat(flat(loaders[2:]))) == expected
    assert draws(bare.map(draw, seed=0).skip(90)).items() <= expected.items()
    assert not draws(bare.map(draw, seed=1)).items() & expected.items()
    assert not draws(bare.map(seed=0).map(draw, seed=0)).items() & expected.items()


def test_draws_are_the_same_after_a_resume_and_a_move(uneven, tmp_path):
    dataset = load(uneven).shuffle(seed=0).map(draw, seed=0)
    expected = draws(dataset)
    seen = list(islice(iter(dataset), 40))
    resumed = load(uneven).shuffle(seed=0).map(draw, seed=0)
    resumed.load_state_dict(through_json(dataset.state_dict()))
    assert draws(seen + list(resumed)) == expected
    shutil.move(tmp_path / "uneven", tmp_path / "moved")
    assert draws(load(tmp_path / "moved" / "*.tar").map(draw, seed=0)) == expected


VISITS = {
    "map, repeat": lambda ds: ds.map(draw, seed=0).repeat(3),
    "repeat, map": lambda ds: ds.repeat(3).map(draw, seed=0),
    "endless": lambda ds: ds.repeat(None).map(draw, seed=0).take(24),
    "nested": lambda ds: ds.repeat(2).repeat(2).map(draw, seed=0),
    "taken": lambda ds: ds.shuffle(seed=0).repeat(3).take(24).shuffle(seed=1).map(draw, seed=0),
    "filtered and taken": lambda ds: ds.map(draw, seed=0).filter(lambda row: True).repeat(3).take(24),
    "batches": lambda ds: ds.batch(1).repeat(3).map(draw, seed=0),
    "new rows": lambda ds: (
        ds.map(lambda b: {"x": [0, 0, 0]}, batched=True, remove_columns=ds.column_names).map(draw, seed=0).repeat(8)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("step", VISITS)
def test_every_epoch_and_lap_draws_anew(tmp_path, step, index):
    dataset = VISITS[step](load(write_shards(tmp_path, [8]), index=index))
    seen = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        seen.append([row["draw"] for row in dataset])
    assert seen[0] == seen[2]
    assert len({*seen[0], *seen[1]}) == 2 * len(seen[0]) >= 48


def test_records_without_keys_and_shards_of_one_name_draw_differently(tmp_path):
    for folder in ("de", "en"):
        (tmp_path / folder).mkdir()
        writer = tfrecord.TFRecordWriter(str(tmp_path / folder / "0.tfrecord"))
        for _ in range(10):
            writer.write({"cls": (1, "int")})
        writer.close()
    dataset = load(tmp_path / "*" / "0.tfrecord", "tfrecord")
    in_order = [row["draw"] for row in dataset.map(draw, seed=0)]
    assert len(set(in_order)) == 20
    assert {row["draw"] for row in dataset.shuffle(seed=0).map(draw, seed=0)} == set(in_order)


def two_views(batch):
    return {"cls": [n for n in batch["cls"] for _ in range(2)]}


def test_rows_that_a_step_made_draw_by_their_content(uneven, tmp_path):
    dataset = load(uneven).select_columns("cls")
    views = [dataset.map(two_views, batched=True, batch_size=size).map(draw, seed=0) for size in (3, 7)]
    assert list(views[0]) == list(views[1])
    assert len({row["draw"] for row in views[0]}) == 206
    documents = write_shards(tmp_path / "tokens", [6], members=lambda n: [(f"{n}.npy", npy(np.arange(5) + 5 * n))])
    blocks = token_blocks(load(documents), "npy", 3)
    in_order = {row["draw"] for row in blocks.map(draw, seed=0)}
    assert len(in_order) == 10
    assert {row["draw"] for row in blocks.shuffle(seed=0).map(draw, seed=0)} == in_order
    assert len({row["draw"] for row in blocks.repeat(2).map(draw, seed=0)}) == 20


def test_async_and_batched_functions_are_seeded(uneven):
    dataset = load(uneven).take(30)
    expected = draws(dataset.map(lambda row: {"draw": repr((sample(), sample()))}, seed=0))
    assert draws(dataset.shuffle(seed=0).map(draw_around_a_wait, seed=0)) == expected
    batched = dataset.map(lambda b: {"draw": [sample() for _ in b["cls"]]}, batched=True, batch_size=4, seed=0)
    assert draws(batched) == draws(batched)
    assert len(set(draws(batched).values())) == 30


def draw_around_a_pause(row):
    before = sample()
    time.sleep(0.001)
    return {"draw": repr((before, sample()))}


def test_seeded_maps_in_several_threads_do_not_disturb_each_other(uneven):
    dataset = load(uneven).take(30)
    mapped = [dataset.map(function, seed=0) for function in (draw_around_a_pause, draw_around_a_wait) * 2]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draws, mapped)) == [draws(mapped[0])] * 4


@pytest.mark.slow
def test_a_skip_after_a_random_choice_resumes_in_a_later_lap(uneven):
    def make():
        chosen = load(uneven).map(lambda row: {"keep": random.random() < 0.5}, seed=0).filter(lambda row: row["keep"])
        return chosen.skip(30).repeat(4)

    expected = numbers(make())
    for stop in range(10, len(expected), 15):
        before, after = make(), make()
        seen = numbers(islice(iter(before), stop))
        after.load_state_dict(through_json(before.state_dict()))
        assert seen + numbers(after) == expected


def fails_after_a_draw(row):
    raise ArithmeticError(sample())


@quiet
@pytest.mark.parametrize("function", [draw, draw_around_a_wait, fails_after_a_draw])
def test_the_callers_generators_go_on_as_if_nothing_had_drawn(uneven, function):
    def own_draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(sample(), next(between, None) and None) for _ in range(6)]

    rows = iter(load(uneven).take(5).map(function, seed=0, on_error="skip"))
    assert own_draws(rows) == own_draws(iter(()))


class OwnError(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


def failing_on(bad, error=lambda: ValueError("too dark")):
    def check(row):
        if set(np.ravel(row["cls"]).tolist()) & set(bad):
            raise error()
        return {"ok": row["cls"]}

    return check


def later(function):
    async def wait_first(row):
        await asyncio.sleep(0)
        return function(row)

    return wait_first


CALLS = {
    "row": lambda ds, f, **options: ds.map(f, **options),
    "async": lambda ds, f, **options: ds.map(later(f), **options),
    "batched": lambda ds, f, **options: ds.map(f, batched=True, batch_size=8, **options),
    "async batched": lambda ds, f, **options: ds.map(later(f), batched=True, batch_size=8, **options),
    "table": lambda ds, f, **options: ds.with_format("pandas").map(lambda t: f(t) and t, **options).with_format(None),
}


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("how", CALLS)
def test_skip_drops_just_the_records_that_raise(uneven, how, index):
    dataset = load(uneven, index=index, remainder="keep").select_columns("cls")
    mapped, sound = CALLS[how](dataset, failing_on({3, 4, 60}), on_error="skip"), sorted(set(range(103)) - {3, 4, 60})
    with pytest.warns(ShardSafeWarning) as caught:
        assert numbers(mapped) == sound
    assert "shard-001.tar, record '000060'" in str(caught[2].message)
    assert "ValueError: too dark" in str(caught[2].message)
    assert "Skipped 3 of 103 rows" in str(caught[-1].message)
    with pytest.warns(ShardSafeWarning):
        assert sorted(flat(by_rank(mapped, 3))) == sound


@pytest.mark.slow
@pytest.mark.parametrize("how", [*CALLS, "filter"])
@pytest.mark.parametrize("error", [ValueError("too dark"), KeyError("k"), OwnError(7, "x")], ids=repr)
def test_an_error_keeps_its_type_and_names_the_record(uneven, how, error):
    function = failing_on({56}, lambda: type(error)(*error.args))
    dataset = load(uneven).select_columns("cls")
    with pytest.raises(type(error)) as caught:
        list(dataset.filter(function) if how == "filter" else CALLS[how](dataset, function))
    shown = io.StringIO()
    traceback.print_exception(caught.value, file=shown)
    assert "shard-001.tar, record '000056'" in (str(caught.value) if type(error) is ValueError else shown.getvalue())
    assert type(error) is ValueError or caught.value.args == error.args


def test_an_error_in_a_worker_names_the_record(uneven):
    with pytest.raises(KeyError, match=r"shard-001\.tar, record '000056'"):
        list(DataLoader(load(uneven).map(failing_on({56}, KeyError)), 4, num_workers=1, timeout=60))


@quiet
def test_skipping_stops_at_the_error_rate_of_the_rows_that_the_function_saw(uneven):
    rare = load(uneven, on_error="skip", max_error_rate=0.1).filter(lambda row: row["cls"] < 10)
    with pytest.raises(ShardSafeError, match=r"2 of 10 rows failed, more than max_error_rate=0\.1"):
        list(rare.map(failing_on({1, 2}), on_error="skip"))
    assert len(list(rare.map(failing_on({1}), on_error="skip"))) == 9


@pytest.mark.slow
@pytest.mark.parametrize("how", ["row", "batched"])
@pytest.mark.parametrize("error", [StorageError, ImportError, MemoryError])
def test_what_is_not_the_records_fault_is_not_skipped(uneven, how, error):
    with pytest.raises(error):
        list(CALLS[how](load(uneven), failing_on({5}, error), on_error="skip"))


@quiet
def test_a_batch_is_tried_again_on_unchanged_values_and_as_a_whole(uneven):
    def bump(batch):
        for meta in batch["json"]:
            meta["n"] += 1000
        failing_on({2})(batch)
        return {"size": [len(batch["cls"])] * len(batch["cls"])}

    rows = list(load(uneven).take(4).map(bump, batched=True, on_error="skip"))
    assert [(row["json"]["n"], row["size"]) for row in rows] == [(1000, 3), (1001, 3), (1003, 3)]
    with pytest.raises(ZeroDivisionError, match="a batch of 4 rows"):
        list(load(uneven).take(4).map(lambda b: {"x": [1 / (len(b["cls"]) == 1)]}, batched=True, on_error="skip"))


@quiet
def test_skip_after_a_map_that_skips_continues_where_take_ended(uneven):
    for dataset in (load(uneven), load(uneven, index="off"), load(uneven).filter(lambda row: row["cls"] != 1)):
        even = dataset.map(failing_on({2, 3, 8}), on_error="skip").filter(lambda row: row["cls"] % 2 == 0)
        assert numbers(even.take(5)) + numbers(even.skip(5)) == [n for n in range(0, 103, 2) if n not in (2, 8)]


@pytest.mark.parametrize("options", [{"seed": 1.5}, {"seed": True}, {"on_error": "ignore"}])
def test_bad_options_are_refused(uneven, options):
    with pytest.raises(ShardSafeError, match=next(iter(options))):
        load(uneven).map(draw, **options)
