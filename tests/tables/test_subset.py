import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shards import batches, by_rank, flat, load, members_of, numbers, through_json, write_shards
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, join, metadata, subset
from hf_shardsafe.sources.subset import Selection

CHOSEN = [n for n in range(103) if n % 3 == 0 or 40 < n < 60]


def keys(chosen=CHOSEN):
    return [f"{n:06d}" for n in reversed(chosen)]


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 600)), max_size=8), st.integers(0, 9))
def test_a_selection_numbers_its_positions(runs, seed):
    mask = np.array([flag for flag, length in runs for _ in range(length)], bool)
    selection, positions = Selection(mask), np.flatnonzero(mask)
    order = np.random.default_rng(seed).permutation(len(positions))
    assert selection.positions(order).tolist() == positions[order].tolist()
    assert selection.count_before(np.arange(len(mask) + 1)).tolist() == [0, *mask.cumsum()]
    assert selection.mask().tolist() == mask.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        lambda ds: keys() * 2,
        lambda ds: set(keys()),
        lambda ds: np.array(keys()),
        lambda ds: CHOSEN,
        lambda ds: pd.Series(keys()),
        lambda ds: pd.DataFrame({"__key__": keys()}),
        lambda ds: pa.table({"__key__": keys()}),
        lambda ds: [{"__key__": key} for key in keys()],
        lambda ds: metadata(ds).filter(lambda row: row["json"]["n"] in CHOSEN).shuffle(seed=0),
        lambda ds: metadata(ds).select(CHOSEN)["__key__"],
        lambda ds: split_dataset_by_node(ds.filter(lambda row: row["cls"] in CHOSEN), 0, 2),
        lambda ds: ds.filter(lambda row: row["cls"] in CHOSEN).map(lambda row: {"no table holds this": object()}),
    ],
)
def test_any_table_or_list_gives_the_records_in_stored_order(uneven, rows):
    chosen = subset(load(uneven), rows(load(uneven)))
    assert (len(chosen), numbers(chosen)) == (len(CHOSEN), CHOSEN)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.filterwarnings("ignore:.*is compressed")
def test_it_splits_and_shuffles_like_any_counted_dataset(tmp_path, compress):
    dataset = load(write_shards(tmp_path, [50, 30, 20, 3], compress=compress), remainder="keep")
    for shuffled in (subset(dataset, keys()).shuffle(seed=0), subset(dataset.shuffle(seed=0), keys())):
        epochs = [flat(by_rank(shuffled, 4, epoch)) for epoch in (0, 1)]
        assert [sorted(epoch) for epoch in epochs] == [CHOSEN, CHOSEN]
        assert len({tuple(CHOSEN), *map(tuple, epochs)}) == 3


@pytest.mark.slow
def test_ranks_take_equal_steps_under_a_plain_loader(uneven):
    parts = [split_dataset_by_node(subset(load(uneven), keys()), rank, 3) for rank in range(3)]
    steps = [batches(torch.utils.data.DataLoader(part, batch_size=4, num_workers=2)) for part in parts]
    assert {len(taken) for taken in steps} == {4}
    assert set(flat(flat(steps))) == set(CHOSEN)


@pytest.mark.slow
def test_it_resumes_on_another_topology_and_knows_its_subset(uneven):
    def loader(chosen, workers):
        return hf_shardsafe.DataLoader(subset(load(uneven), keys(chosen)).shuffle(seed=1), 4, num_workers=workers)

    first = loader(CHOSEN, 2)
    seen = [batch["cls"].tolist() for _, batch in zip(range(3), first, strict=False)]
    state = through_json(first.state_dict())
    second = loader(CHOSEN, 0)
    second.load_state_dict(state)
    assert sorted(flat(seen + batches(second))) == CHOSEN
    with pytest.raises(ShardSafeError, match=r"Cannot resume.*subset"):
        loader([1, *CHOSEN[1:]], 0).load_state_dict(state)


def test_browse_and_explain_see_only_its_records(tmp_path):
    files = write_shards(tmp_path, [50, 30, 20, 3], members=lambda n: members_of(n, 10_000 * (n in CHOSEN)))
    chosen = subset(load(files, remainder="keep"), keys())
    view = hf_shardsafe.browse(chosen)
    assert (len(view), view[-1]["cls"], numbers(view[2:4]), view["000057"]["cls"]) == (len(CHOSEN), 102, [6, 9], 57)
    with pytest.raises(KeyError):
        view["000001"]
    for dataset in (chosen, chosen.shuffle(seed=0)):
        plans = hf_shardsafe.explain(dataset, world_size=3, num_workers=2, batch_size=4).ranks
        assert [plan.records for plan in plans] == list(map(len, by_rank(dataset, 3)))
        assert [plan.bytes / plan.records for plan in plans] == pytest.approx([12_800] * 3, rel=0.1)


PIPELINES = {
    "subset": lambda ds, table: subset(ds, table).shuffle(seed=1, buffer_size=8),
    "inner": lambda ds, table: join(ds.remove_columns("cls"), table, how="inner").shuffle(seed=1),
    "left": lambda ds, table: join(ds.remove_columns("cls"), table).filter(lambda row: row["cls"] is not None),
    "shards": lambda ds, table: join(
        ds.remove_columns("cls").filter(lambda row: row["json"]["n"] in CHOSEN), ds.remove_columns("json")
    ).shuffle(seed=2),
    "mixed": lambda ds, table: datasets.concatenate_datasets([subset(ds, table[:10]), subset(ds, table[10:])]).shuffle(
        seed=3
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.filterwarnings("ignore:.*leaves ranks uneven")
def test_subsets_and_joins_resume_on_any_topology(uneven, name):
    table = pd.DataFrame({"__key__": keys(), "cls": CHOSEN[::-1]})

    def dataset():
        return PIPELINES[name](load(uneven, remainder="keep"), table)

    whole = simulate(dataset(), ranks=3, workers=2, batch_size=2)
    first = simulate(dataset(), ranks=3, workers=2, batch_size=2, steps=2)
    same = simulate(dataset(), ranks=3, workers=2, batch_size=2, state=first.states[0])
    assert [a + b for a, b in zip(first.batches, same.batches, strict=True)] == whole.batches
    second = simulate(dataset(), ranks=2, workers=3, batch_size=3, state=first.states[0], steps=2)
    third = simulate(dataset(), ranks=4, workers=1, batch_size=1, state=second.states[0])
    assert sorted(first.rows + second.rows + third.rows) == CHOSEN


def test_it_composes_with_other_steps(uneven, tmp_path):
    dataset, other = load(uneven), load(write_shards(tmp_path / "other", [4], first=200))
    nested = subset(subset(dataset.map(lambda row: {"cls": -row["cls"]}), keys()), keys([1, 3, 41]))
    assert numbers(nested) == [-3, -41]
    assert [row["cls"] for row in metadata(nested)] == [3, 41]
    assert numbers(subset(dataset, keys()).skip(2).take(2)) == [6, 9]
    both = subset(datasets.concatenate_datasets([dataset, other, dataset]), keys([5, 201]))
    assert numbers(both) == [5, 201, 5]
    parts = [subset(dataset, keys([7, 8])), subset(other, keys([200, 203]))]
    mixed = datasets.interleave_datasets(parts, stopping_strategy="all_exhausted")
    assert (len(mixed), numbers(mixed)) == (4, [7, 200, 8, 203])
    with pytest.raises(ShardSafeError, match="before interleaving"):
        subset(datasets.interleave_datasets([dataset, other]), keys([5]))


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_tenth_of_large_records_costs_under_a_fifth_of_the_bytes(hub, index, shuffle):
    write_shards(hub.root, [50, 50], payload=200_000)
    index(hub.root, "--metadata")
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, limits={"remote_scan_bytes": 0})
    hub.reset()
    tenth = subset(dataset, metadata(dataset).filter(lambda row: row["cls"] % 10 == 3))
    assert sorted(numbers(tenth.shuffle(seed=0) if shuffle else tenth)) == list(range(3, 100, 10))
    assert hub.stats()["body_bytes"] < 100 * 200_000 / 8


def test_keys_that_repeat_need_their_shard(tmp_path):
    def members(number):
        return [(f"{number % 3 if number < 6 else 9}.cls", b"%d" % number)]

    dataset = load(write_shards(tmp_path / "here", [3, 4], members=members))
    rows = metadata(dataset).select([1, 5, 6])
    assert numbers(subset(dataset, rows)) == [1, 5, 6]
    assert numbers(subset(load(write_shards(tmp_path / "moved", [3, 4], members=members)), rows)) == [1, 5, 6]
    assert numbers(subset(dataset, ["9"])) == [6]
    with pytest.raises(ShardSafeError, match=r"'1' is in .*shard-000.tar and in .*shard-001.tar.*__url__"):
        subset(dataset, ["9", "1"])
    with pytest.warns(ShardSafeWarning, match="2 of the 3 rows"):  # the key "2" is here, but of another shard
        assert numbers(subset(load(tmp_path / "here" / "shard-000.tar"), rows)) == [1]


@pytest.mark.parametrize("header", ["", "__key__\n"])
def test_a_text_file_of_keys(uneven, tmp_path, header):
    (tmp_path / "KEYS.TXT").write_text(f"{header}000007\r\n000005 \r\n\r\n", encoding="utf-8-sig")
    assert numbers(subset(load(uneven), tmp_path / "KEYS.TXT")) == [5, 7]


def test_unknown_keys_are_reported_each_time(uneven):
    for _ in range(2):
        with pytest.warns(ShardSafeWarning, match="2 of the 3 rows .* such as 'x', 'y'"):
            assert numbers(subset(load(uneven), ["x", "000004", "y"])) == [4]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ds: subset(ds, ["x"]), "No row .* such as 'x', and the dataset has '000000'"),
        (lambda ds: subset(ds, []), "no rows"),
        (lambda ds: subset(ds, [True, False]), "not a mask"),
        (lambda ds: subset(ds, {"id": ["000001"]}), r"no column '__key__'.*\['id'\]"),
        (lambda ds: subset(ds, ds, on="id"), r"no column 'id'.*'cls'"),
        (lambda ds: subset(ds.take(5), keys()), "before take"),
        (lambda ds: subset(subset(ds, keys([1])), keys([2])), "leaves no record"),
    ],
)
def test_mistakes(uneven, call, words):
    with pytest.raises(ShardSafeError, match=words):
        call(load(uneven))


def test_it_needs_an_index(uneven):
    with pytest.raises(ShardSafeError, match="hf-shardsafe index"):
        subset(load(uneven, index="off"), keys())
