"""Datasets that stock has loaded, given to our loader or combined with ours."""

import random
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets import IterableDataset, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from support.shards import batches, flat, load, numbers, through_json
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe import DataLoader, ShardSafeError, ShardSafeWarning, from_stock

SPANS = [range(200, 240), range(240, 253), range(253, 256)]
ALL = flat(SPANS)


def generate(spans):
    for first, stop in spans:
        yield from ({"cls": number, "text": f"row {number}"} for number in range(first, stop))


def generated():
    return IterableDataset.from_generator(generate, gen_kwargs={"spans": [(one.start, one.stop) for one in SPANS]})


def stock_files(folder, kind):
    for number, span in enumerate(SPANS):
        table = datasets.Dataset.from_list(list(generate([(span.start, span.stop)])))
        getattr(table, f"to_{kind}")(folder / f"{number}.{kind}")
    files = str(folder / f"*.{kind}")
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=folder / "cache")


def assert_divides_and_resumes(make, expected):
    """`make` is called anew for each rank, as it is in a job."""

    def run(ranks, workers, **options):
        made = [split_dataset_by_node(from_stock(make()), rank, ranks) for rank in range(ranks)]
        result = simulate(made.__getitem__, ranks, workers, 2, **options)
        assert len(set(result.steps)) == 1
        return result

    first = run(2, 2, steps=2)
    rest = run(3, 1, state=first.states[0])
    assert Counter(first.rows + rest.rows_without_padding) == Counter(expected)


@pytest.mark.parametrize("kind", ["csv", "parquet", "json", "generator", "memory"])
def test_any_stock_source(tmp_path, kind):
    if kind in ("generator", "memory"):
        dataset = generated() if kind == "generator" else datasets.Dataset.from_list(list(generated()))
        dataset = dataset if kind == "generator" else dataset.to_iterable_dataset(3)
    else:
        dataset = stock_files(tmp_path, kind)
    ours = from_stock(dataset)
    assert list(ours) == list(dataset)
    assert ours.features == dataset.features
    assert "files: 3" in repr(ours)
    assert_divides_and_resumes(lambda: dataset, ALL)


def shifted(row):
    return {"cls": row["cls"] + 1000}


def by_index(row, index):
    return {"cls": index}


def same(batch):
    return batch


BY_SHARD = {
    "map and filter": lambda ds: ds.map(shifted).filter(lambda row: row["cls"] % 3).select_columns("cls"),
    "batched map": lambda ds: ds.shuffle(seed=0).map(same, batched=True, batch_size=7),
    "shuffle without a seed": lambda ds: ds.shuffle().map(shifted),
    "repeat": lambda ds: ds.shuffle(seed=1, buffer_size=5).repeat(2).map(shifted),
    "concatenation": lambda ds: concatenate_datasets([ds, ds.map(shifted)]).shuffle(seed=0),
    "part": lambda ds: ds.shard(3, 0),
}
WHOLE = {
    "take": lambda ds: ds.take(45),
    "skip": lambda ds: ds.skip(15).shuffle(seed=0),
    "take of a shuffle": lambda ds: ds.shuffle(seed=0, buffer_size=9).take(30),
    "indices": lambda ds: ds.map(by_index, with_indices=True).shuffle(seed=0),
    "drop_last_batch": lambda ds: ds.map(same, batched=True, batch_size=25, drop_last_batch=True),
    "mix": lambda ds: interleave_datasets([ds, ds.map(shifted)], [0.7, 0.3], seed=0),
    "part of a concatenation": lambda ds: concatenate_datasets([ds.take(20), ds.map(shifted)]),
}


@pytest.mark.parametrize("name", BY_SHARD)
def test_steps_that_are_applied_to_each_shard(name):
    assert_divides_and_resumes(lambda: BY_SHARD[name](generated()), numbers(BY_SHARD[name](generated())))


@pytest.mark.parametrize("name", WHOLE)
def test_steps_that_need_the_whole_stream_are_exact_and_name_their_cost(name):
    with pytest.warns(ShardSafeWarning, match="After .* cannot be divided by its shards"):
        assert_divides_and_resumes(lambda: WHOLE[name](generated()), numbers(WHOLE[name](generated())))


def test_a_batch_after_a_stock_shuffle_is_mixed_and_an_endless_repeat_has_laps():
    rows = [row["cls"] for row in from_stock(generated().shuffle(seed=0).batch(8))]
    assert sorted(flat(rows)) == ALL
    assert not any(row == sorted(row) for row in rows if len(row) == 8)
    laps = numbers(islice(from_stock(generated().shuffle(seed=0).repeat(None)), 2 * len(ALL)))
    first, second = laps[: len(ALL)], laps[len(ALL) :]
    assert sorted(first) == sorted(second) == ALL
    assert first != second


def test_the_loader_follows_a_stock_datasets_format_epoch_and_split():
    dataset = generated().shuffle(seed=0).with_format("torch")
    loader = DataLoader(dataset, batch_size=None)
    assert hasattr(next(iter(loader))["cls"], "dtype")
    dataset.set_epoch(3)
    assert loader.epoch == 3
    with pytest.warns(ShardSafeWarning, match="no process group"):
        parts = [flat(batches(DataLoader(split_dataset_by_node(generated(), rank, 2), 4))) for rank in range(2)]
    assert sorted(flat(parts)) == ALL
    with pytest.raises(TypeError, match="streaming=True"):
        DataLoader(datasets.Dataset.from_dict({"cls": [1]}))


@pytest.mark.slow
def test_real_workers_read_stock_parquet_and_resume(tmp_path):
    dataset = stock_files(tmp_path, "parquet").shuffle(seed=0)
    loader = DataLoader(dataset, batch_size=4, num_workers=2)
    seen = batches(islice(loader, 5))
    resumed = DataLoader(dataset, batch_size=5)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert sorted(flat(seen + batches(resumed))) == ALL


def test_combined_with_tars(tmp_path, uneven):
    tars, other = load(uneven).select_columns("cls"), stock_files(tmp_path, "parquet")
    both = concatenate_datasets([other, tars])
    assert list(both) == [*other, *({"cls": number, "text": None} for number in range(103))]
    assert_divides_and_resumes(lambda: both.shuffle(seed=0), [*range(103), *ALL])
    mix = interleave_datasets([tars, other.select_columns("cls")])
    assert numbers(mix) == flat(zip(range(103), ALL, strict=False))
    assert "row 201" in from_stock(other).skip(40)._repr_html_()
    assert len(hf_shardsafe.explain(from_stock(other), 2).ranks) == 2


def test_an_image_folder_is_decoded_only_where_a_row_is_given(tmp_path, monkeypatch):
    for number in range(6):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (4 + number, 4), (number, 9, 9)).save(folder / f"{number}.png")
    options = {"split": "train", "streaming": True, "cache_dir": tmp_path / "cache"}
    dataset = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "images"), **options)

    def plain(rows):
        return [(row["label"], np.asarray(row["image"]).tolist()) for row in rows]

    ours = from_stock(dataset)
    assert plain(ours) == plain(dataset)
    assert plain(from_stock(dataset.filter(lambda row: row["label"]))) == plain(dataset)[3:]
    assert next(iter(ours.with_format("arrow"))).to_pylist() == next(iter(dataset.with_format("arrow"))).to_pylist()
    assert next(iter(ours.cast_column("image", datasets.Image(mode="L"))))["image"].mode == "L"
    opened, stock_open = [], PIL.Image.open
    monkeypatch.setattr(PIL.Image, "open", lambda *args: opened.append(args) or stock_open(*args))
    assert len(list(ours.shuffle(seed=0).filter(lambda row: row["label"]))) == len(opened) == 3


def in_any_order():
    yield from ({"cls": number} for number in random.sample(range(100), 100))


class OwnIteration(IterableDataset):
    def __iter__(self):
        yield {"cls": 0}


def with_loaded_state():
    dataset = generated()
    dataset.load_state_dict(dataset.state_dict())
    return dataset


REFUSED = {
    "other rows each time": lambda: IterableDataset.from_generator(in_any_order),
    r"take\(\) and a shuffle or a mix without a seed": lambda: generated().shuffle().take(5),
    r"interleave_datasets\(\) and a shuffle or a mix without": lambda: interleave_datasets(
        [generated()] * 2, [0.5] * 2
    ),
    r"skip\(\) after split_dataset_by_node": lambda: split_dataset_by_node(generated(), 0, 2).skip(5),
    "OwnIteration has an __iter__": lambda: OwnIteration(generated()._ex_iterable),
    "loaded state": with_loaded_state,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(message):
    with pytest.raises(ShardSafeError, match=message):
        list(DataLoader(REFUSED[message]()))


def test_a_resume_notices_other_rows_and_lets_a_random_map_pass():
    def resumed(before, after):
        loader, second = DataLoader(before, batch_size=5), DataLoader(after, batch_size=5)
        seen = batches(islice(loader, 2))
        second.load_state_dict(loader.state_dict())
        return flat(seen + batches(second))

    with pytest.raises(ShardSafeError, match="after row 9 of generate-"):
        resumed(generated().filter(lambda row: row["cls"] % 2), generated().filter(lambda row: row["cls"] % 3))
    with pytest.raises(ShardSafeError, match="Cannot"):
        resumed(generated(), generated().filter(lambda row: row["cls"] % 3))
    noisy = generated().map(lambda row: {"text": random.randbytes(8).hex()})
    with pytest.warns(ShardSafeWarning, match="Some columns in row 9"):
        assert resumed(noisy, noisy) == ALL


def test_no_message_advises_an_index_for_a_stock_stream():
    dataset = from_stock(generated())
    with pytest.raises(TypeError) as length:
        len(dataset)
    with pytest.raises(ShardSafeError) as browsing:
        hf_shardsafe.browse(dataset)
    with pytest.warns(ShardSafeWarning) as uneven:
        list(split_dataset_by_node(dataset, 0, 2))
    shown = dataset._repr_html_().partition("unknown")[2][:50], hf_shardsafe.explain(dataset, world_size=2)
    for message in map(str, (length.value, browsing.value, uneven[0].message, *shown)):
        assert "stock dataset" in message
        assert "index" not in message
