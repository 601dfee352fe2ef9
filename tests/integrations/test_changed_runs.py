"""Trainer and Lightning go on from a checkpoint after the pipeline or the data has changed."""

from collections import Counter
from typing import NamedTuple

import pytest
from datasets import interleave_datasets
from support.lightning_runs import fit, labels, saving_at
from support.shards import flat, load, write_shards
from support.trainer_runs import Seeking, train

from hf_shardsafe import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(many workers|`__len__` defined|LeafSpec)")]


class Pipeline(NamedTuple):
    """The first `shards` shards of 10 records each."""

    shards: int = 2
    is_filtered: bool = False

    def dataset(self, folder):
        files = sorted(map(str, folder.glob("shard-*.tar")))[: self.shards]
        dataset = load(files, columns=["cls"]).shuffle(seed=0)
        return dataset.filter(lambda row: row["cls"] % 3) if self.is_filtered else dataset

    @property
    def records(self):
        return {number for number in range(10 * self.shards) if number % 3 or not self.is_filtered}


CHANGES = {
    "filter added": (Pipeline(), Pipeline(is_filtered=True)),
    "filter removed": (Pipeline(is_filtered=True), Pipeline()),
    "shards added": (Pipeline(), Pipeline(shards=4)),
    "shard gone": (Pipeline(shards=3), Pipeline()),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_shards(folder := tmp_path_factory.mktemp("shards"), [10] * 4)
    return folder


def assert_two_epochs(before, after, old, new):
    """`after` is the rest of the epoch that `before` began, and then a whole one."""
    rest, second = after[: -len(new.records)], after[-len(new.records) :]
    assert sorted(second) == sorted(new.records)
    assert set(Counter(before + rest).values()) == {1}
    assert set(rest) <= new.records
    passed_over = set(range(10 * old.shards)) - old.records  # the old filter may have dropped these already
    assert new.records - passed_over <= set(before + rest)


@pytest.mark.parametrize("change", CHANGES)
def test_trainer(folder, tmp_path, change):
    class Tolerant(Seeking):
        loader_options = {"allow_missing": change == "shard gone"}  # noqa: RUF012

    old, new = CHANGES[change]
    length = {"max_steps": 14} if old.is_filtered else {"num_train_epochs": 2}
    before = train(old.dataset(folder), tmp_path, batch_size=2, save_steps=5, **length).model.batches[:5]
    options = {"trainer_class": Tolerant, "batch_size": 3, "accumulation": 2, "num_train_epochs": 2}
    after = train(new.dataset(folder), tmp_path, tmp_path / "checkpoint-5", **options).model.batches
    assert_two_epochs(flat(before), flat(after), old, new)


def test_trainer_takes_new_weights(tmp_path):
    write_shards(tmp_path, [100, 100])
    files = sorted(map(str, tmp_path.glob("*.tar")))

    def mix(weight):
        sources = [load([file], columns=["cls"]).shuffle(seed=0).repeat(None) for file in files]
        return interleave_datasets(sources, probabilities=[weight, 1 - weight], seed=0)

    before = flat(train(mix(0.9), tmp_path, batch_size=10, save_steps=4, max_steps=4).model.batches)
    after = flat(train(mix(0.1), tmp_path, tmp_path / "checkpoint-4", batch_size=10, max_steps=8).model.batches)
    assert len(set(before + after)) == 80
    assert sum(number < 100 for number in before) > 30
    assert sum(number < 100 for number in after) < 10


@pytest.mark.parametrize("change", CHANGES)
def test_lightning(folder, tmp_path, change):
    def loader(pipeline, batch_size):
        options = {"collate_fn": labels, "allow_missing": change == "shard gone"}
        return lambda: DataLoader(pipeline.dataset(folder), batch_size, **options)

    old, new = CHANGES[change]
    saver, checkpoints = saving_at(["on_train_batch_end"], tmp_path)
    fit(loader(old, 1), callbacks=[saver], max_steps=8)
    options = {"validation": loader(Pipeline(1), 10), "num_sanity_val_steps": 0, "accumulate_grad_batches": 2}
    model = fit(loader(new, 3), checkpoints[-1], max_epochs=2, **options)
    records = flat(flat(batches for _, batches in model.steps))
    assert_two_epochs(records[:8], records[8:], old, new)
    assert [epoch for epoch, _ in model.validated] == [0, 1]
