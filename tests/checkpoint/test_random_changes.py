"""Epochs whose steps, weights, shards and topology change at every resume, against plain lists.

CHAIN_SEED draws other examples, and CHAIN_EXAMPLES says how many for each test.
"""

import json
import logging
import os
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import pytest
from datasets import concatenate_datasets, interleave_datasets
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.chains import SOURCES, STEPS, Chain, write_sources
from support.shards import load, write_shards
from support.simulation import simulate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")]
EXAMPLES = int(os.environ.get("CHAIN_EXAMPLES", "60"))
SEED = int(os.environ.get("CHAIN_SEED", "0"))

COUNTS = [17, 30, 4, 21]
#: Steps that keep each row's number, or drop the row.
KEEPING = ["filter", "lopsided filter", "skipping map", "batch and unbatch", "buckets by key", "shuffle", "chunks"]
ALL_STEPS = {
    **STEPS,
    "chunks": lambda ds, rows, n: (
        ds.map(lambda batch: batch, batched=True, batch_size=n + 2, features=ds.features),
        rows,
    ),
}
steps_that_keep = st.lists(st.tuples(st.sampled_from(KEEPING), st.sampled_from([3, 7, 20])), max_size=2)
topologies = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 4))


def applied(dataset, rows, steps):
    for name, n in steps:
        dataset, rows = ALL_STEPS[name](dataset, rows, n)
    return dataset, rows


@contextmanager
def reports():
    lines, logger = [], logging.getLogger("hf_shardsafe")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    for source in range(3):
        write_shards(folder / str(source), COUNTS, first=100 * source, compress=source == 2)
    sizes = {f"shard-{number:03d}.tar": count for number, count in enumerate(COUNTS)}
    (folder / "1" / "sizes.json").write_text(json.dumps(sizes))
    return folder


@cache
def loaded(folder, shards, **options):
    files = [str(sorted(folder.glob("shard-*"))[shard]) for shard in shards]
    return load(files, remainder="keep", max_error_rate=1.0, **options).select_columns("cls")


class Branch(NamedTuple):
    """One source with its own steps."""

    source: int
    shards: tuple
    options: dict
    steps: list
    weight: int

    def build(self, folder):
        dataset = loaded(folder / str(self.source), self.shards, **self.options)
        firsts = [100 * self.source + sum(COUNTS[:shard]) for shard in self.shards]
        rows = [first + n for first, shard in zip(firsts, self.shards, strict=True) for n in range(COUNTS[shard])]
        return applied(dataset, rows, self.steps)


class Recipe(NamedTuple):
    branches: list
    is_mixed: bool
    steps: list

    def build(self, folder, laps):
        """The dataset, and the numbers of one lap. `laps` says where the repeat stands, and how often."""
        where, times = laps
        datasets, rows = zip(*(branch.build(folder) for branch in self.branches), strict=True)
        datasets = [one.repeat(times) if where == "each" else one for one in datasets]
        weights = [branch.weight / sum(branch.weight for branch in self.branches) for branch in self.branches]
        if len(datasets) == 1:
            (dataset,) = datasets
        elif self.is_mixed or (times is None and where == "each"):
            dataset = interleave_datasets(datasets, weights, 0, stopping_strategy="all_exhausted_without_replacement")
        else:
            dataset = concatenate_datasets(datasets)
        dataset = dataset.repeat(times) if where == "all" else dataset
        return applied(dataset, [number for own in rows for number in own], self.steps)


# The first shard stays, or a source could not be known again.
shard_lists = st.sampled_from([(0, 1, 2, 3), (0, 1), (2, 0), (3, 0, 1), (0, 2, 3)])
options = st.sampled_from([{}, {}, {"index": "off"}, {"on_error": "skip"}])
BRANCH_PARTS = {"shards": shard_lists, "options": options, "steps": steps_that_keep, "weight": st.integers(1, 5)}


@st.composite
def recipes(draw):
    """A few in a row, of which each differs from the one before in one or two ways."""

    def new_branch(source):
        return Branch(source, **{name: draw(part) for name, part in BRANCH_PARTS.items()})

    def changed(recipe):
        way, branches = draw(st.sampled_from([*BRANCH_PARTS, "top", "order", "source", "join"])), list(recipe.branches)
        if way in BRANCH_PARTS:
            at = draw(st.integers(0, len(branches) - 1))
            branches[at] = branches[at]._replace(**{way: draw(BRANCH_PARTS[way])})
        elif way == "source":
            source = draw(st.integers(0, 2))
            others = [branch for branch in branches if branch.source != source]
            branches = [*branches, new_branch(source)] if others == branches else others or branches
        steps = draw(steps_that_keep) if way == "top" else recipe.steps
        return Recipe(branches[:: -1 if way == "order" else 1], recipe.is_mixed ^ (way == "join"), steps)

    sources = draw(st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True))
    found = [Recipe(list(map(new_branch, sources)), draw(st.booleans()), draw(steps_that_keep))]
    for _ in range(draw(st.integers(1, 4))):
        found.append(changed(changed(found[-1])))
    return found


def run_with_changes(stages, data, last_steps=None):
    """`stages` are pairs of a dataset and its numbers. Returns how often each came, and whether any was said to repeat.

    It is None if the epoch ends before the last stage.
    """
    seen, state = Counter(), None
    with reports() as lines:
        for number, (dataset, rows) in enumerate(stages, 1):
            ranks, workers, batch_size = data.draw(topologies)
            steps = last_steps if number == len(stages) else data.draw(st.integers(0 if state else 1, 4))
            run = simulate(dataset, ranks, workers, batch_size, state, steps, allow_missing=True)
            assert set(run.rows) <= set(rows)
            seen.update(run.rows)
            state = run.states[0]
            if number < len(stages) and any(one["finished"] for one in run.states):
                return None, False
    was_over = any("was over" in line for line in lines)
    return None if was_over else seen, any("come twice" in line for line in lines)


@contextmanager
def chunks_that_differ():
    """Another function in the same place is no change of the steps, but the rows in flight above it may repeat."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: any("gave other rows" in str(one.message) for one in caught)


@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(recipes(), st.sampled_from([("none", 1), ("none", 1), ("each", 2), ("all", 3)]), st.data())
def test_each_record_once_whatever_changes(folder, found, laps, data):
    stages = [recipe.build(folder, laps) for recipe in found]
    with chunks_that_differ() as did_differ:
        seen, may_repeat = run_with_changes(stages, data)
    if seen is None:
        return
    # A record that one stage's filter drops may have been passed then. One that was only missing is not lost.
    dropped = set()
    for recipe, (_, rows) in zip(found, stages, strict=True):
        unfiltered = Recipe([branch._replace(steps=[]) for branch in recipe.branches], False, [])
        dropped |= set(unfiltered.build(folder, ("none", 1))[1]) - set(rows)
    always = set.intersection(*(set(rows) for _, rows in stages))
    for number in set(stages[-1][1]) - dropped:
        assert seen[number] >= (laps[1] if number in always else 1), number
    if not may_repeat and not did_differ():
        assert max(seen.values(), default=0) <= laps[1]


@seed(SEED)
@settings(max_examples=EXAMPLES // 10)
@given(recipes(), st.sampled_from([("each", None), ("all", None)]), st.data())
def test_an_endless_run_reaches_every_record_after_any_changes(folder, found, laps, data):
    found = [
        recipe._replace(branches=[one._replace(weight=1 + one.weight // 3) for one in recipe.branches])
        for recipe in found
    ]
    stages = [recipe.build(folder, laps) for recipe in found]
    if all(
        len({number // 100 for number in rows}) == len(recipe.branches)
        for recipe, (_, rows) in zip(found, stages, strict=True)
    ):
        seen, _ = run_with_changes(stages, data, last_steps=500)
        assert seen.keys() >= set(stages[-1][1])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("chains"))


any_steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 24)), max_size=3)
ON_TOP = [name for name in KEEPING if name != "shuffle"]  # which would move below the steps before it


@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(
    st.builds(Chain, st.sampled_from(list(SOURCES)), st.just("keep"), any_steps),
    st.lists(st.lists(st.tuples(st.sampled_from(ON_TOP), st.integers(3, 9)), max_size=2), min_size=2, max_size=4),
    st.data(),
)
def test_steps_change_on_top_of_any_chain(sources, chain, tops, data):
    stages = [applied(*chain.build(sources), steps) for steps in tops]
    with chunks_that_differ() as did_differ:
        seen, may_repeat = run_with_changes(stages, data)
    if seen is None:
        return
    owed = Counter(stages[0][1])
    for _, rows in stages:
        owed &= Counter(rows)
    assert not owed - seen
    if not may_repeat and not did_differ():
        assert not seen - Counter(chain.build(sources)[1])
