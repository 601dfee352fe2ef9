"""The streaming dataset and the combining hooks, against the installed `datasets`. A change there fails here."""

import inspect
import json
import sqlite3
from contextlib import closing

import datasets
import pyarrow.parquet
import pytest
from datasets.distributed import split_dataset_by_node
from support.shards import load, numbers, stock

from hf_shardsafe import ShardSafeWarning, compat
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.dataset.streaming import SAFE_TO_INHERIT, StreamingDataset, guard_unknown_methods

STOCK_METHODS = {
    name: method
    for name, method in vars(datasets.IterableDataset).items()
    if inspect.isfunction(method) and not name.startswith("_")
}
KNOWN_PROPERTIES = {"column_names", "epoch", "n_shards", "num_columns", "num_shards"}
#: Ours has another default on purpose. `num_threads` was 0 before datasets 5, which means the same as None.
OTHER_DEFAULTS = {("decode", "num_threads")}


def assert_takes_the_same_calls(ours, theirs):
    """Every parameter by its name, in its place and with its default, unless ours passes all of them on."""
    our_parameters, their_parameters = inspect.signature(ours).parameters, inspect.signature(theirs).parameters
    inspect.signature(ours).bind(**dict.fromkeys(their_parameters))
    inspect.signature(ours).bind(*their_parameters)
    positional = [name for name, one in our_parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    shared = min(len(positional), len(their_parameters))
    assert positional[:shared] == list(their_parameters)[:shared]
    for name, one in their_parameters.items():
        if name in our_parameters and one.default is not one.empty and (theirs.__name__, name) not in OTHER_DEFAULTS:
            assert our_parameters[name].default == one.default, name


@pytest.mark.parametrize("name", sorted(STOCK_METHODS.keys() - SAFE_TO_INHERIT))
def test_each_stock_method_has_a_version_of_ours_that_takes_the_same_calls(name):
    ours = getattr(StreamingDataset, name)
    assert inspect.unwrap(ours) is not STOCK_METHODS[name], "Write this method, or list it in SAFE_TO_INHERIT."
    assert_takes_the_same_calls(ours, STOCK_METHODS[name])


def test_there_is_no_new_property():
    properties = {name for name, value in vars(datasets.IterableDataset).items() if isinstance(value, property)}
    assert properties <= KNOWN_PROPERTIES


@pytest.mark.parametrize("purpose", combine.HOOKS)
def test_each_hook_names_all_arguments_of_its_stock_function(purpose):
    ours, theirs = combine.HOOKS[purpose], compat.STOCK[purpose]
    assert_takes_the_same_calls(ours, theirs)
    assert inspect.signature(theirs).parameters.keys() - inspect.signature(ours).parameters.keys() <= {"strategy"}


def exported(dataset, method, path):
    """The `cls` column, by way of one of the stock `to_` methods."""
    if method == "to_list":
        return numbers(dataset.to_list())
    if method in ("to_dict", "to_pandas", "to_polars"):
        pytest.importorskip("polars" if method == "to_polars" else "pandas")
        batches = getattr(dataset, method)(batch_size=10, batched=True)  # in datasets 4.8, the only form that works
        return [number for batch in batches for number in batch["cls"]]
    if method == "to_sql":
        with closing(sqlite3.connect(path)) as database:
            dataset.to_sql("rows", database)
            return [number for (number,) in database.execute("select cls from rows")]
    getattr(dataset, method)(str(path))
    if method == "to_parquet":
        return pyarrow.parquet.read_table(path)["cls"].to_pylist()
    lines = path.read_text().splitlines()
    return numbers(map(json.loads, lines)) if method == "to_json" else list(map(int, lines[1:]))


@pytest.mark.parametrize("name", sorted(SAFE_TO_INHERIT & STOCK_METHODS.keys()))
def test_an_inherited_method_gives_this_ranks_rows_in_this_epochs_order(uneven, tmp_path, name):
    dataset = split_dataset_by_node(load(uneven).shuffle(seed=0).select_columns(["cls"]), 1, 4)
    dataset.set_epoch(3)
    assert len(numbers(dataset)) == 26
    assert exported(dataset, name, tmp_path / "rows") == numbers(dataset)


@pytest.mark.skipif("__getitem__" not in vars(datasets.IterableDataset), reason="Columns came with datasets 4.")
def test_a_column_gives_this_ranks_values(uneven):
    dataset = split_dataset_by_node(load(uneven).shuffle(seed=0), 1, 4)
    assert list(dataset["cls"]) == numbers(dataset)


def test_a_method_that_we_do_not_know_warns_and_gives_stocks_result(uneven, monkeypatch):
    monkeypatch.setattr(datasets.IterableDataset, "first_three", lambda self: self.take(3), raising=False)
    dataset = load(uneven)
    dataset.__class__ = guard_unknown_methods(type("Guarded", (StreamingDataset,), {}))
    with pytest.warns(ShardSafeWarning, match=r"does not know IterableDataset.first_three\(\).*end there"):
        result = dataset.first_three()
    assert (type(result), numbers(result)) == (datasets.IterableDataset, [0, 1, 2])


CALLS = {
    "split": lambda hook, dataset, **options: hook(dataset, 0, 1, **options),
    "interleave": lambda hook, dataset, **options: hook([dataset], **options),
    "concatenate": lambda hook, dataset, **options: hook([dataset], **options),
}


@pytest.mark.parametrize("purpose", combine.HOOKS)
def test_an_argument_that_we_do_not_know_reaches_stock_and_warns_for_our_datasets_only(uneven, monkeypatch, purpose):
    received, real = [], compat.STOCK[purpose]

    def newer(*args, novelty, **options):
        received.append(novelty)
        return real(*args, **options)

    unrelated, ours = stock(uneven), load(uneven)
    with monkeypatch.context() as patch:
        patch.setitem(compat.STOCK, purpose, newer)
        results = [CALLS[purpose](combine.HOOKS[purpose], unrelated, novelty="a")]
        with pytest.warns(ShardSafeWarning, match=r"\['novelty'\].*end there"):
            results.append(CALLS[purpose](combine.HOOKS[purpose], ours, novelty="b"))
    assert received == ["a", "b"]
    assert [numbers(result) for result in results] == [list(range(103))] * 2
