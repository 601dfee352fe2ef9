import logging
from functools import partial

import pytest
import torch
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from support.shards import batches, by_rank, flat, load, numbers, through_json, write_shards

from hf_shardsafe import ShardSafeError, ShardSafeWarning

EVERYTHING = list(range(103))
quiet = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")


def same(row):
    return row


def not_sevens(row):
    return row["cls"] % 7 != 0


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 4, 7, 110])
@pytest.mark.parametrize("shuffle", [False, True])
def test_remainder(uneven, world_size, shuffle):
    for remainder, sizes in (("pad", {-(-103 // world_size)}), ("drop", {103 // world_size}), ("keep", None)):
        dataset = load(uneven, remainder=remainder).map(same)
        dataset = dataset.shuffle(seed=1, buffer_size=16) if shuffle else dataset
        parts = by_rank(dataset, world_size, epoch=2)
        assert [len(split_dataset_by_node(dataset, rank, world_size)) for rank in range(world_size)] == list(
            map(len, parts)
        )
        assert set(map(len, parts)) == sizes if sizes else sorted(flat(parts)) == EVERYTHING
        assert len(set(flat(parts))) == (103 - 103 % world_size if remainder == "drop" else 103)


def test_the_remainder_is_logged_once(uneven, caplog):
    dataset = load(uneven)
    with caplog.at_level(logging.INFO, "hf_shardsafe"):
        by_rank(dataset, 4)
        by_rank(dataset, 4)
    assert caplog.messages == ['103 records do not divide among 4 ranks: remainder="pad" repeats 1 in each epoch.']


def test_steps_after_the_split_and_nested_splits(uneven):
    dataset = load(uneven, remainder="keep")
    nodes = [split_dataset_by_node(dataset, node, 2).map(same).shuffle(seed=3) for node in range(2)]
    for epoch in (0, 1):
        assert sorted(flat(flat(by_rank(node, 3, epoch) for node in nodes))) == EVERYTHING
    part = split_dataset_by_node(load(uneven), 3, 4)
    assert [len(row["cls"]) for row in part.batch(8)] == [8, 8, 8, 2]
    assert numbers(part.repeat(2)) == numbers(part) * 2
    assert [row["i"] for row in part.map(lambda row, i: {"i": i}, with_indices=True)] == list(range(26))


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("counts", [[103], [50, 0, 30, 20, 3]])
def test_every_record_once_with_any_seeds(tmp_path, counts, compress, index):
    dataset = load(write_shards(tmp_path, counts, compress=compress), remainder="keep", index=index)
    first_ranks = set()
    for epoch in range(4):
        shuffled = [dataset.shuffle(seed=rank or None, buffer_size=20) for rank in range(4)]
        parts = [by_rank(shuffled[rank], 4, epoch)[rank] for rank in range(4)]
        assert sorted(flat(parts)) == EVERYTHING
        first_ranks.add(frozenset(parts[0]))
    assert len(first_ranks) > 1
    assert sorted(flat(by_rank(dataset, 6))) == EVERYTHING


def test_a_split_inside_a_compressed_shard_warns_once(tmp_path):
    dataset = load(write_shards(tmp_path, [40], compress=True))
    with pytest.warns(ShardSafeWarning, match="repack") as caught:
        assert flat(by_rank(dataset, 4)) == list(range(40))
    assert len(caught) == 1


@pytest.mark.slow
def test_shuffle_follows_seed_and_epoch_and_mixes_all_shards(tmp_path):
    dataset = load(write_shards(tmp_path, [50] * 40))

    def order(seed, epoch):
        return by_rank(dataset.shuffle(seed=seed, buffer_size=200), 1, epoch)[0]

    assert order(0, 1) == order(0, 1)
    assert len({tuple(order(seed, epoch)[:50]) for seed in (0, 1) for epoch in (0, 1)}) == 4
    assert len({number // 50 for number in order(0, 0)[:100]}) > 16


def test_shard_is_exact_except_for_the_live_job(uneven, monkeypatch):
    dataset = load(uneven)
    assert flat(numbers(dataset.shard(5, index)) for index in range(5)) == EVERYTHING
    shuffled = dataset.shuffle(seed=0)
    assert sorted(flat(by_rank(shuffled.shard(5, i).shuffle(seed=i), 1, epoch=i)[0] for i in range(5))) == EVERYTHING
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (len(dataset), len(dataset.shard(4, 3)), len(dataset.shard(5, 3))) == (103, 26, 20)
    with pytest.raises(ShardSafeError, match="already split 4 ways"):
        split_dataset_by_node(dataset.shard(4, 3), 3, 4)


PIPELINES = {
    "plain": same,
    "map": lambda ds: ds.map(same),
    "shuffle": lambda ds: ds.shuffle(seed=4, buffer_size=30),
    "map shuffle": lambda ds: ds.map(same).shuffle(seed=4, buffer_size=30).map(same),
    "filter": lambda ds: ds.filter(not_sevens),
    "shuffle filter": lambda ds: ds.shuffle(seed=4, buffer_size=30).filter(not_sevens),
    "filter shuffle": lambda ds: ds.filter(not_sevens).shuffle(seed=4, buffer_size=30),
    "batched map shuffle": lambda ds: ds.map(same, batched=True, batch_size=6).shuffle(seed=4, buffer_size=10),
    "indices shuffle": lambda ds: ds.map(lambda row, i: {"i": i}, with_indices=True).shuffle(seed=4, buffer_size=10),
    "concatenate shuffle": lambda ds: concatenate_datasets([ds.take(40), ds.skip(40)]).shuffle(seed=4, buffer_size=30),
    "skip shuffle": lambda ds: ds.shuffle(seed=1, buffer_size=9).skip(3).shuffle(seed=4, buffer_size=30),
}


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_take_and_skip_are_disjoint_and_complete_on_any_topology(uneven, pipeline, index):
    dataset = PIPELINES[pipeline](load(uneven, remainder="keep", index=index))
    order = numbers(iter(dataset))
    assert numbers(dataset.take(20)) == order[:20]
    for world_size, epoch in ((1, 0), (4, 0), (3, 2)):
        assert sorted(flat(by_rank(dataset.take(20), world_size, epoch))) == sorted(order[:20])
        assert sorted(flat(by_rank(dataset.skip(20), world_size, epoch))) == sorted(order[20:])
    part = split_dataset_by_node(dataset, 1, 3)
    assert numbers(part.take(5)) == numbers(part)[:5]
    assert sorted(numbers(part.take(5)) + numbers(part.skip(5))) == sorted(numbers(part))


def test_the_rest_of_a_shuffle_is_shuffled_anew_each_epoch(uneven):
    rest = load(uneven, remainder="keep").shuffle(seed=0, buffer_size=10).skip(20)
    assert len({frozenset(by_rank(rest, 4, epoch)[0]) for epoch in range(3)}) == 3


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("pipeline", [*PIPELINES, "repeat", "endless", "mix", "take"])
def test_state_dict_is_exact(uneven, pipeline, index):
    more = {
        "repeat": lambda ds: ds.shuffle(seed=0, buffer_size=8).repeat(2),
        "endless": lambda ds: ds.shuffle(seed=0, buffer_size=8).repeat(None).take(250),
        "mix": lambda ds: interleave_datasets(
            [ds.shuffle(seed=0), ds.take(9)], [0.7, 0.3], 1, None, None, "all_exhausted"
        ),
        "take": lambda ds: ds.shuffle(seed=0, buffer_size=8).take(70),
    }

    def make():
        return split_dataset_by_node({**PIPELINES, **more}[pipeline](load(uneven, index=index)), 1, 2)

    dataset = make()
    dataset.set_epoch(1)
    whole, states = [], [dataset.state_dict()]
    for row in dataset:
        whole.append(row["cls"])
        states.append(dataset.state_dict())
    assert len(whole) > 30
    for done in (0, 1, 7, 12, 30, len(whole)):
        resumed = make()
        resumed.load_state_dict(through_json(states[done]))
        assert numbers(iter(resumed)) == whole[done:]


def test_a_dataset_state_is_refused_by_another_reader(uneven):
    part = split_dataset_by_node(load(uneven), 0, 2)
    next(iter(part))
    other = split_dataset_by_node(load(uneven), 0, 3)
    other.load_state_dict(part.state_dict())
    with pytest.raises(ShardSafeError, match=r"'world_size': 2.*'world_size': 3"):
        next(iter(other))


def test_len_survives_steps_that_keep_the_count(uneven):
    dataset = load(uneven)
    kept = dataset.map(same).shuffle(seed=0).rename_column("cls", "n").with_format("numpy").remove_columns("json")
    lengths = [len(ds) for ds in (kept, kept.take(5), kept.skip(100), kept.batch(10), kept.repeat(2), kept.take(999))]
    assert lengths == [103, 5, 3, 11, 206, 103]
    for unknown in (
        dataset.filter(same),
        dataset.map(same, batched=True),
        dataset.repeat(None),
        load(uneven, index="off"),
    ):
        assert unknown
        with pytest.raises(TypeError, match="not known ahead"):
            len(unknown)


def test_the_scan_is_lazy_cached_and_redone_for_a_changed_shard(uneven, tmp_path, scans):
    dataset = load(uneven)
    assert numbers([next(iter(dataset))]) + numbers(list(dataset.map(same).take(3))) == [0, 0, 1, 2]
    assert scans == []
    assert (len(dataset), len(load(uneven)), len(scans)) == (103, 103, 4)
    write_shards(tmp_path / "uneven", [49])
    assert (len(load(uneven)), scans[4:]) == (102, ["shard-000.tar"])
    with pytest.raises(OSError, match=r"shard-000\.tar was replaced"):
        list(dataset)


def tagged(row):
    return {"worker": torch.utils.data.get_worker_info().id}


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_share_one_shard(tmp_path, context):
    part = split_dataset_by_node(load(write_shards(tmp_path, [41])).shuffle(seed=0).map(tagged), 0, 2)
    loader = torch.utils.data.DataLoader(
        part, None, num_workers=2, multiprocessing_context=context, persistent_workers=True
    )
    epochs = []
    for epoch in range(2):
        part.set_epoch(epoch)
        rows = list(loader)
        assert [row["worker"] for row in rows] == [0, 1] * 10 + [0]
        epochs.append(set(numbers(rows)))
    assert len(epochs[0]) == len(epochs[1]) == 21
    assert epochs[0] != epochs[1]


@pytest.mark.slow
@pytest.mark.parametrize("option", [None, 4])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_plain_torch_loader_takes_len_steps(uneven, option, drop_last):
    dataset = load(uneven, batch_size=option).shuffle(seed=0)
    make = partial(torch.utils.data.DataLoader, batch_size=4, num_workers=3, drop_last=drop_last)
    loaders = [make(split_dataset_by_node(dataset, rank, 4)) for rank in range(4)]
    ranks = list(map(batches, loaders))
    assert {len(steps) for steps in ranks} == set(map(len, loaders)) == {6 if drop_last else 7}
    assert len(set(flat(flat(ranks)))) == (96 if drop_last else 103)


def test_uneven_steps_outside_our_loader_are_announced(uneven):
    part = split_dataset_by_node(load(uneven, index="off"), 0, 2)
    with pytest.warns(ShardSafeWarning, match="hf-shardsafe index") as caught:
        assert numbers(part) == numbers(part)
    assert len(caught) == 1
    with pytest.raises(ShardSafeError, match="hf-shardsafe index"):
        by_rank(load(uneven, index="off", remainder="pad"), 2)


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize(
    "select",
    [
        lambda ds: ds.take(60),
        lambda ds: ds.shard(2, 0),
        lambda ds: ds.filter(bool).take(60),
        lambda ds: ds.batch(2).skip(9),
    ],
)
def test_a_selection_from_a_shuffle_keeps_its_records_and_changes_its_order(uneven, index, select):
    dataset, orders = select(load(uneven, index=index).shuffle(seed=0, buffer_size=30)), []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        orders.append([str(row["cls"]) for row in dataset])
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(orders[2])
    assert len(set(map(tuple, orders))) == 3


def test_so_many_batches_of_an_endless_shuffle_follow_the_epoch(uneven):
    dataset, seen = load(uneven).shuffle(seed=0, buffer_size=10).repeat(None).batch(4).take(5), set()
    for epoch in range(3):
        dataset.set_epoch(epoch)
        seen.update(flat(row["cls"] for row in dataset))
    assert len(seen) > 20
    assert sorted(numbers(load(uneven).repeat(None).take(5).shuffle(seed=0))) == list(range(5))


@pytest.mark.slow
def test_a_shard_of_a_shuffle_needs_no_common_seed(tmp_path):
    dataset = load(write_shards(tmp_path, [10] * 100))
    assert len({n for rank in range(4) for n in by_rank(dataset.shuffle(seed=rank).shard(2, 0), 4)[rank]}) == 500


@quiet
def test_nested_shards_of_uncounted_data_do_not_depend_on_workers(uneven):
    half = load(uneven, index="off").shard(2, 0)
    first = numbers(torch.utils.data.DataLoader(half.shard(2, 0), None, num_workers=2))
    assert sorted(first + numbers(half.shard(2, 1))) == numbers(half)


def test_a_column_that_was_left_out_stays_out_when_combined(uneven):
    rows = list(concatenate_datasets([load(uneven).select_columns("cls").take(1), load(uneven).take(1)]))
    assert [row["json"] for row in rows] == [None, {"n": 0}]
