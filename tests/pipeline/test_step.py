"""What a new step gets from its base class."""

from dataclasses import dataclass
from itertools import islice

import pytest
from support.shards import load, numbers
from support.simulation import simulate

from hf_shardsafe import ShardSafeError, ShardSafeWarning
from hf_shardsafe.pipeline.checksum import content_checksum
from hf_shardsafe.pipeline.step import Step


@dataclass(frozen=True, eq=False)
class DropAdjacentDuplicates(Step):
    label = "drop_adjacent_duplicates"

    def apply(self, context, rows, state):
        for row in rows:
            previous, state["previous"] = state.get("previous"), content_checksum(row["group"])
            if state["previous"] != previous:
                yield row


def one_of_each_group(dataset, size):
    spec = dataset.map(lambda row: {"group": row["cls"] // size})._spec.for_inspection()
    return dataset.derived(spec, DropAdjacentDuplicates(spec.node))


@pytest.mark.parametrize("index", ["auto", "off"])
def test_its_state_is_restored(uneven, index):
    dataset = one_of_each_group(load(uneven, index=index), 4)
    assert numbers(dataset) == list(range(0, 103, 4))
    whole, first = simulate(dataset, 2, 2, 2), simulate(dataset, 2, 2, 2, steps=3)
    rest = simulate(dataset, 2, 2, 2, state=first.states[0])
    assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


def test_it_does_not_hang_once_it_keeps_nothing_more_of_an_endless_input(uneven):
    dataset = one_of_each_group(load(uneven).repeat(None), 1000)
    with pytest.warns(ShardSafeWarning), pytest.raises(ShardSafeError, match=r"duplicates\(\) has kept no"):
        list(islice(dataset, 2))


@pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
def test_nor_does_a_map_that_skips_every_row(uneven):
    endless = load(uneven, max_error_rate=1).repeat(None)
    with pytest.raises(ShardSafeError, match=r"map\(\) has kept no"):
        next(iter(endless.map(lambda row: 1 / 0, on_error="skip")))


def test_batching_by_a_column_that_is_not_there(uneven):
    with pytest.raises(ShardSafeError, match=r"no column 'nope' among .*'cls'"):
        next(iter(load(uneven).batch(by_column="nope")))
