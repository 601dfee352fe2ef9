"""Ranks are played one after another here. test_job.py has them in a real job."""

import json
from collections import Counter
from copy import deepcopy
from itertools import islice

import numpy as np
import pytest
import torch
from datasets import interleave_datasets
from datasets.distributed import split_dataset_by_node
from support.shard_cases import npy, pack
from support.shards import batches, flat, load, numbers, through_json, write_shards
from torchdata.stateful_dataloader import StatefulDataLoader

from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning, token_blocks
from hf_shardsafe.index import lookup
from hf_shardsafe.storage.shard import traffic

EVERYTHING = list(range(103))


def run(dataset, world_size, state=None, steps=None, **options):
    """Each rank's batches, and the state that they all end with."""
    ranks, states = [], []
    for rank in range(world_size):
        loader = DataLoader(dataset, rank=rank, world_size=world_size, **options)
        if state:
            loader.load_state_dict(state)
        ranks.append(batches(islice(loader, steps)))
        states.append(through_json(loader.state_dict()))
        assert state or steps is not None or len(loader) == len(ranks[-1])
    assert all(one == states[0] for one in states)
    assert len({len(steps) for steps in ranks}) == 1
    return ranks, states[0]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1, 3, 9])
@pytest.mark.parametrize("drop_last", [False, True])
def test_steps_do_not_depend_on_workers(uneven, workers, drop_last):
    ranks, _ = run(load(uneven).shuffle(seed=0), 4, batch_size=4, num_workers=workers, drop_last=drop_last)
    assert [list(map(len, steps)) for steps in ranks] == [[4] * 6 + [2] * (not drop_last)] * 4
    assert len(set(flat(flat(ranks)))) == (96 if drop_last else 103)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_keep_shortens_batches_to_keep_steps_equal(tmp_path, workers):
    ranks, _ = run(load(write_shards(tmp_path, [33]), remainder="keep"), 4, batch_size=4, num_workers=workers)
    assert [list(map(len, steps)) for steps in ranks] == [[4, 4, 1]] + [[4, 3, 1]] * 3
    assert sorted(flat(flat(ranks))) == list(range(33))


def test_keep_says_when_equal_steps_are_impossible(uneven):
    with pytest.warns(ShardSafeWarning, match="one fewer"):
        assert len(batches(DataLoader(load(uneven, remainder="keep"), rank=3, world_size=4))) == 25


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_follow_epochs_and_states(uneven, context):
    dataset = load(uneven).shuffle(seed=0, buffer_size=16)
    options = {"batch_size": 8, "num_workers": 2, "rank": 1, "world_size": 2}
    reference = DataLoader(dataset, **options)
    epochs = [batches(reference) for _ in range(3)]
    assert epochs[0] != epochs[1]
    reference.set_epoch(0)
    batches(islice(reference, 3))
    loader = DataLoader(dataset, **options, persistent_workers=True, multiprocessing_context=context)
    loader.load_state_dict(reference.state_dict())
    assert [batches(loader), batches(islice(loader, 2)), batches(loader)] == [epochs[0][3:], epochs[1][:2], epochs[1]]
    assert (loader.epoch, batches(loader)) == (2, epochs[2])


def test_set_epoch_holds_the_epoch(uneven):
    dataset = load(uneven).shuffle(seed=0)
    loader = DataLoader(dataset, batch_size=50)
    loader.set_epoch(5)
    fifth = batches(loader)
    assert batches(loader) == fifth
    finished, resumed = loader.state_dict(), DataLoader(dataset, batch_size=50)
    resumed.load_state_dict(finished)
    assert resumed.epoch == 6
    resumed.set_epoch(5)
    assert (batches(resumed), batches(resumed)) == ([], fifth)
    other = DataLoader(dataset, batch_size=50)
    dataset.set_epoch(5)
    assert batches(other) == fifth


def test_unbatched_rows_formats_and_the_builders_batch_size(uneven):
    assert numbers(DataLoader(load(uneven), batch_size=None, num_workers=0)) == EVERYTHING
    assert len(DataLoader(load(uneven, batch_size=10))) == 11
    (batch,) = DataLoader(load(uneven).with_format("numpy").take(2), 2, collate_fn=list)
    assert isinstance(batch[1]["cls"], np.integer | np.ndarray)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("steps", [0, 1, 4, 8])
def test_resume_on_the_same_topology_gives_the_same_batches(uneven, workers, steps):
    dataset, options = load(uneven).shuffle(seed=2, buffer_size=12), {"batch_size": 4, "num_workers": workers}
    whole, _ = run(dataset, 3, **options)
    _, state = run(dataset, 3, steps=steps, **options)
    assert len(json.dumps(state)) < 1200
    assert run(dataset, 3, state, **options)[0] == [one[steps:] for one in whole]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*compressed")
@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
@pytest.mark.parametrize("kind", ["plain", "shuffled", "compressed", "counts", "global"])
def test_resume_on_4_then_3_then_5_ranks(tmp_path, kind, remainder):
    pattern = write_shards(tmp_path, [50, 30, 20, 3], compress=kind == "compressed")
    if kind == "counts":
        (tmp_path / "sizes.json").write_text(json.dumps({f"shard-00{i}.tar": n for i, n in enumerate([50, 30, 20, 3])}))
    dataset = load(pattern, remainder=remainder)
    dataset = dataset if kind == "plain" else dataset.shuffle(seed=1, buffer_size=10)
    seen, state = [], None
    for world_size, workers, size, steps in ((4, 2, 3, 3), (3, 0, 5, 2), (5, 2, 2, None)):
        options = {"batch_size": size, "num_workers": workers, "global_order": kind == "global"}
        ranks, state = run(dataset, world_size, state, steps, **options)
        seen += flat(flat(ranks))
    assert (len(seen), len(set(seen))) == {"pad": (106, 103), "drop": (101, 101), "keep": (103, 103)}[remainder]
    assert sorted(flat(flat(run(dataset, 1, state, global_order=kind == "global")[0]))) == EVERYTHING


def test_a_resume_seeks(tmp_path):
    dataset = load(write_shards(tmp_path, [2000, 2000])).shuffle(seed=0, buffer_size=100)
    _, state = run(dataset, 1, steps=39, batch_size=99)
    before = traffic.total
    assert len(flat(run(dataset, 1, state, batch_size=99)[0][0])) == 139
    assert traffic.total - before < (139 + 100) * 2048 * 2


@pytest.mark.slow
def test_global_order_gives_the_same_steps_on_any_topology(uneven):
    dataset = load(uneven, remainder="keep").shuffle(seed=0, buffer_size=20)

    def steps(world_size, workers):
        ranks, _ = run(dataset, world_size, batch_size=12 // world_size, num_workers=workers, global_order=True)
        return [flat(step) for step in zip(*ranks, strict=True)]

    assert steps(1, 0) == steps(2, 3) == steps(4, 2) == steps(6, 0)
    assert sorted(flat(steps(3, 0))) == EVERYTHING != flat(steps(3, 0))


def test_no_seed_resumes_with_the_saved_one(uneven):
    before, state = run(load(uneven, remainder="keep").shuffle(buffer_size=10), 1, steps=5, batch_size=4)
    after, _ = run(load(uneven, remainder="keep").shuffle(buffer_size=10), 3, state, batch_size=4)
    assert sorted(flat(flat(before + after))) == EVERYTHING


def test_foreign_states_are_refused_with_both_values(uneven, tmp_path):
    dataset = load(uneven).shuffle(seed=11)
    _, state = run(dataset, 2, steps=2)
    other = write_shards(tmp_path / "other", [50, 30, 20, 3], first=500)
    for target, saved, words in [
        (load(uneven).shuffle(seed=12), state, r"seeds \[11\].*\[12\]"),
        (load(other).shuffle(seed=11), state, r"shard-000\.tar is gone.*allow_missing=True"),
        (dataset.skip(5), state, r"had all records.*skip\(5\)"),
        (dataset, {**state, "version": 4}, r"version 4.*3"),
        (dataset, dataset.reshard().state_dict(), r"'dataset'.*'loader'"),
        (dataset, {**state, "history": [{}]}, "damaged"),
        (dataset, {}, "not a state"),
    ]:
        with pytest.raises(ShardSafeError, match=words):
            DataLoader(target).load_state_dict(saved)


@pytest.mark.slow
def test_after_a_filter_any_topology_resumes(uneven):
    dataset = load(uneven).shuffle(seed=0, buffer_size=9).filter(lambda row: row["cls"] % 3)
    whole = batches(DataLoader(dataset, 5, num_workers=3))
    _, state = run(dataset, 1, steps=4, batch_size=5, num_workers=3)
    assert run(dataset, 1, state, batch_size=5, num_workers=3)[0] == [whole[4:]]
    for workers in (0, 2):
        rest = flat(flat(run(dataset, 1, state, batch_size=3, num_workers=workers)[0]))
        assert sorted(rest) == sorted(flat(whole[4:]))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", ["auto", "off"])
def test_torchdatas_stateful_loader_is_exact_under_shuffle(uneven, workers, index):
    def make():
        dataset = split_dataset_by_node(
            load(uneven, index=index, remainder="keep").shuffle(seed=0, buffer_size=15), 1, 2
        )
        return StatefulDataLoader(dataset, batch_size=4, num_workers=workers)

    whole = batches(make())
    for steps in (1, 5):
        first, second, third = make(), make(), make()
        seen = batches(islice(first, steps))
        second.load_state_dict(first.state_dict())
        seen += batches(islice(second, 1))
        third.load_state_dict(second.state_dict())
        assert seen + batches(third) == whole
        assert batches(third) == whole


def test_a_workers_error_names_the_shard(tmp_path):
    (tmp_path / "bad.tar").write_bytes(pack([("0.cls", b"0"), ("1.cls", b"one")]))
    with pytest.raises(ShardSafeError, match=r"bad\.tar, record '1'"):
        list(DataLoader(load(tmp_path / "bad.tar"), num_workers=2))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
def test_a_weighted_mix_splits_and_resumes(tmp_path, strategy):
    parts = [
        load(write_shards(tmp_path / str(i), counts, 1000 * i), remainder="keep")
        for i, counts in enumerate([[200, 40], [90]])
    ]
    mixed = interleave_datasets(
        [part.shuffle(seed=1, buffer_size=20) for part in parts], [0.75, 0.25], 7, None, None, strategy
    )
    whole, _ = run(mixed, 4, batch_size=5, num_workers=2)
    seen = Counter(flat(flat(whole)))
    drawn = Counter(number // 1000 for number in seen.elements())
    assert (drawn[0], drawn[1], len(seen)) == ((240, 80, 320) if strategy == "first_exhausted" else (270, 90, 330))
    assert all(abs(sum(n >= 1000 for n in flat(rank)) - drawn[1] / 4) <= 1 for rank in whole)
    before, state = run(mixed, 4, steps=7, batch_size=5, num_workers=2)
    assert run(mixed, 4, state, batch_size=5, num_workers=2)[0] == [rank[7:] for rank in whole]
    assert Counter(flat(flat(before + run(mixed, 3, state, batch_size=4)[0]))) == seen


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize(("size", "world_size", "workers", "scale"), [(10, 4, 0, 1), (1024, 2, 8, 50)])
def test_token_blocks(tmp_path, size, world_size, workers, scale, index, monkeypatch):
    lengths = [scale * (10 + i % 11) * (i != 40) for i in range(100)]
    documents = np.split(np.arange(sum(lengths), dtype="int32"), np.cumsum(lengths)[:-1])
    for shard, chosen in enumerate((range(70), range(70, 100))):
        (tmp_path / f"{shard}.tar").write_bytes(pack([(f"{i}.npy", npy(documents[i])) for i in chosen]))
    blocks = token_blocks(load(tmp_path / "*.tar", index=index), "npy", size)
    assert len(blocks) == sum(lengths) // size
    assert np.concatenate([row["npy"] for row in blocks]).tolist() == list(range(len(blocks) * size))
    monkeypatch.setattr(lookup, "scan", None)  # the lengths now come from the cache
    blocks = token_blocks(load(tmp_path / "*.tar", index=index).shuffle(seed=0), "npy", size)
    seen = []
    for rank in range(world_size):
        loader = DataLoader(blocks, 2, drop_last=True, num_workers=workers, rank=rank, world_size=world_size)
        fetched = [batch["npy"] for batch in loader]
        assert len(fetched) == len(loader) == len(blocks) // world_size // 2
        assert {batch.shape for batch in fetched} == {(2, size)}
        seen += torch.cat(fetched).flatten().tolist()
    assert len(seen) == len(set(seen))


@pytest.mark.slow
def test_workers_with_a_tiny_or_no_share_of_a_repeated_source(uneven):
    large, small = load(uneven), load(uneven).skip(102).map(lambda row: {"cls": -1}, features=load(uneven).features)
    seen = flat(batches(DataLoader(interleave_datasets([large, small.repeat(None)]), 32, num_workers=3)))
    assert sorted(n for n in seen if n >= 0) == EVERYTHING
    assert 100 <= seen.count(-1) <= 103
    counts = Counter(flat(batches(DataLoader(large.take(33).filter(bool).repeat(None).take(330), 32, num_workers=2))))
    assert (sum(counts.values()), max(counts.values())) == (330, 10)


def test_a_loaded_open_seed_survives_a_copy_and_a_datasets_state_is_refused(uneven):
    before, state = run(load(uneven).shuffle(buffer_size=10), 1, steps=5, batch_size=4)
    loader = DataLoader(load(uneven).shuffle(buffer_size=10), 4)
    loader.load_state_dict(state)
    assert sorted(flat(before[0] + batches(deepcopy(loader)))) == EVERYTHING
    dataset = load(uneven)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(ShardSafeError, match="loader's state_dict"):
        DataLoader(dataset)


@pytest.mark.slow
def test_persistent_workers_drop_a_loaded_position_at_the_next_epoch(uneven):
    first, second = (StatefulDataLoader(load(uneven), 10, num_workers=2, persistent_workers=True) for _ in range(2))
    batches(islice(first, 4))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    second.dataset.set_epoch(1)
    assert sorted(flat(batches(second))) == EVERYTHING


def test_only_training_is_warned_of_replays(uneven):
    def two_short_passes():
        loader = DataLoader(load(uneven).repeat(None), batch_size=4)
        assert batches(islice(loader, 3)) == batches(islice(loader, 3))

    with torch.no_grad():
        two_short_passes()
    with pytest.warns(ShardSafeWarning, match="steps_per_epoch=3"):
        two_short_passes()
