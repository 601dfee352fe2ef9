"""Random chains of steps, index levels and topologies, against what the same steps do to a plain list."""

import json
import os
import random
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import pytest
from datasets import concatenate_datasets, interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shard_cases import pack
from support.shards import flat, load, members_of, through_json, write_shards
from support.simulation import simulate

from hf_shardsafe.hf.dataset.streaming import spec_of

pytestmark = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
EXAMPLES = int(os.environ.get("CHAIN_EXAMPLES", "60"))
COUNTS = [37, 0, 21, 3, 14]
TOTAL = sum(COUNTS)
BROKEN = (5, 36, 60)
#: A seeded map adds a multiple of this to a number, which changes nothing that another step looks at.
DRAW = 3 * 10**6


def uneven_members(number):
    return members_of(number, payload=3000 * (number % 5 == 0))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Gives the dataset of a kind and a remainder, and its numbers."""
    folder = tmp_path_factory.mktemp("chains")
    plain = write_shards(folder / "plain", COUNTS, members=uneven_members)
    packed = write_shards(folder / "packed", COUNTS, compress=True)
    counted = write_shards(folder / "counted", COUNTS)
    sizes = {f"shard-{number:03d}.tar": count for number, count in enumerate(COUNTS)}
    (folder / "counted" / "sizes.json").write_text(json.dumps(sizes))
    broken = folder / "broken.tar"
    broken.write_bytes(pack([(f"{n}.cls", b"x" if n in BROKEN else b"%d" % n) for n in range(TOTAL)]))
    everything, sound = list(range(TOTAL)), [n for n in range(TOTAL) if n not in BROKEN]
    skipping = {"on_error": "skip"}
    kinds = {
        "offsets": (plain, {}, everything),
        "counts": (counted, {}, everything),
        "bytes": (plain, {"index": "off"}, everything),
        "gzip": (packed, {}, everything),
        "gzip bytes": (packed, {"index": "off"}, everything),
        "skipping": (broken, skipping, sound),
        "skipping bytes": (broken, {**skipping, "index": "off"}, sound),
    }
    common = {"cache_dir": folder, "max_error_rate": 1}
    loaded = {
        (name, remainder): (load(files, remainder=remainder, **common, **options).select_columns("cls"), rows)
        for name, (files, options, rows) in kinds.items()
        for remainder in ("pad", "drop", "keep")
    }
    return lambda name, remainder: loaded[name, remainder]


def with_draws(dataset):
    return [row["cls"] for row in dataset]


def lone(dataset):
    return [number % DRAW for number in with_draws(dataset)]


def spread(numbers):
    """Gives no, one or two rows for each, as packing does."""
    return [number + 1000 * copy for number in numbers for copy in range(number % 3)]


def selection(select):
    """Which rows come first depends on the shuffle, so the model takes that order from one process."""

    def step(dataset, rows, n):
        if not spec_of(dataset, "").node.is_dense:
            dataset = dataset.filter(lambda row: True)  # or a skipped record would count as a row
        order = lone(dataset)
        assert Counter(order) == Counter(rows)
        return select(dataset, order, n)

    return step


def halves(dataset, rows, n):
    first, second = dataset.shard(2, 0), dataset.shard(2, 1)
    assert Counter(lone(first) + lone(second)) == Counter(rows)
    return second, lone(second)


def shifted(dataset):
    return dataset.map(lambda row: {"cls": row["cls"] + 100_000}, features=dataset.features)


def mixed(dataset, rows, n):
    sources = [dataset.filter(lambda row: row["cls"] % 2), shifted(dataset)]
    both = interleave_datasets(sources, [0.3, 0.7], n, stopping_strategy="all_exhausted_without_replacement")
    return both, [number for number in rows if number % 2] + [number + 100_000 for number in rows]


def refuse_sevenths(row):
    """Takes a row or a batch."""
    numbers = row["cls"] if isinstance(row["cls"], list) else [row["cls"]]
    if any(number % DRAW % 7 == 3 for number in numbers):
        raise ValueError("refused")


def skipping_map(dataset, rows, n):
    options = {"batched": n % 3 == 0, "batch_size": n + 1, "features": dataset.features}
    return dataset.map(refuse_sevenths, on_error="skip", **options), [number for number in rows if number % 7 != 3]


def seeded_map(dataset, rows, n):
    def draw(row):
        return {"cls": row["cls"] + DRAW * random.randrange(1, 10**9)}

    return dataset.map(draw, seed=n, features=dataset.features), rows


STEPS = {
    "skipping map": skipping_map,
    "map": lambda ds, rows, n: (shifted(ds), [number + 100_000 for number in rows]),
    "shuffle": lambda ds, rows, n: (ds.shuffle(seed=n, buffer_size=n + 1), rows),
    "filter": lambda ds, rows, n: (ds.filter(lambda row: row["cls"] % 4), [number for number in rows if number % 4]),
    "lopsided filter": lambda ds, rows, n: (
        ds.filter(lambda row: row["cls"] % 100 < 2 * n),
        [number for number in rows if number % 100 < 2 * n],
    ),
    "pack": lambda ds, rows, n: (
        ds.map(lambda batch: {"cls": spread(batch["cls"])}, batched=True, batch_size=n + 1, features=ds.features),
        spread(rows),
    ),
    "batch and unbatch": lambda ds, rows, n: (
        ds.batch(n + 1).map(lambda b: {"cls": flat(b["cls"])}, batched=True, batch_size=2, features=ds.features),
        rows,
    ),
    "repeat": lambda ds, rows, n: (ds.repeat(2 + n % 2), rows * (2 + n % 2)),
    "concatenate": lambda ds, rows, n: (
        concatenate_datasets([ds, shifted(ds.filter(lambda row: row["cls"] % 2) if n % 2 else ds)]),
        rows + [number + 100_000 for number in rows if number % 2 or not n % 2],
    ),
    "take": selection(lambda ds, order, n: (ds.take(3 * n), order[: 3 * n])),
    "skip": selection(lambda ds, order, n: (ds.skip(n), order[n:])),
    "shard": halves,
}
if "all_exhausted_without_replacement" in interleave_datasets.__doc__:
    STEPS["mix"] = mixed


@dataclass
class Chain:
    source: str
    remainder: str
    steps: list

    def build(self, sources):
        dataset, rows = sources(self.source, self.remainder)
        for name, n in self.steps:
            dataset, rows = {**STEPS, "seeded map": seeded_map}[name](dataset, rows, n)
        return dataset, rows


KINDS = ["offsets", "counts", "bytes", "gzip", "gzip bytes", "skipping", "skipping bytes"]
chains = st.builds(
    Chain,
    st.sampled_from(KINDS),
    st.sampled_from(["pad", "drop", "keep"]),
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 24)), max_size=4),
)
topologies = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 6))
resumes = st.lists(st.tuples(topologies, st.integers(1, 5)), min_size=1, max_size=3)


def run_in_stages(dataset, stages, last, epoch=0):
    """The runs of one epoch, each resumed from the one before, and their largest global batch."""
    runs, state, global_batch = [], None, 0
    for topology, steps in [*stages, (last, None)]:
        runs.append(run := simulate(dataset, *topology, state=state, steps=steps, epoch=epoch))
        state, global_batch = run.states[0], max(global_batch, topology[0] * topology[2])
        if any(one["finished"] for one in run.states):  # under "keep", some ranks may be a step from the end
            if all(one["finished"] for one in run.states) or not max(run.steps):
                break
            state = run.states
    return runs, global_batch


def assert_each_once(chain, rows, runs, global_batch):
    """Only the remainder policy departs from it, and by less than 1% and one global batch."""
    seen, expected = Counter(flat(run.rows for run in runs)), Counter(rows)
    lost, repeated = (expected - seen).total(), (seen - expected).total()
    assert seen.keys() <= expected.keys()
    assert lost < global_batch if chain.remainder == "drop" else lost == 0
    assert repeated <= len(rows) / 100 + global_batch * len(runs) if chain.remainder == "pad" else repeated == 0
    for run in runs:
        assert max(run.steps) - min(run.steps) <= (chain.remainder == "keep")


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(chains, topologies, st.integers(0, 2), st.data())
def test_each_record_once_in_equal_steps_and_a_resume_changes_nothing(sources, chain, topology, epoch, data):
    dataset, rows = chain.build(sources)
    ranks, _, batch_size = topology
    whole = simulate(dataset, *topology, epoch=epoch)
    assert_each_once(chain, rows, [whole], ranks * batch_size)
    assert whole.store.values == {}
    if steps := min(whole.steps) and data.draw(st.integers(0, min(whole.steps) - 1)):
        first = simulate(dataset, *topology, steps=steps, epoch=epoch)
        assert all(state == first.states[0] for state in first.states)
        rest = simulate(dataset, *topology, state=first.states[0])
        assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(chains, resumes, topologies)
def test_rank_0s_state_continues_on_any_topology(sources, chain, stages, last):
    dataset, rows = chain.build(sources)
    assert_each_once(chain, rows, *run_in_stages(dataset, stages, last))


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(chains, resumes, topologies, st.integers(0, 2), st.data())
def test_seeded_draws_are_the_same_on_any_topology_and_after_any_resume(sources, chain, stages, last, epoch, data):
    # New rows draw by their values, so the copies of a record that a repeat makes are only told apart before that.
    makes_new_rows = [name in ("pack", "batch and unbatch") for name, _ in chain.steps]
    may_hold_copies = any(name in ("repeat", "concatenate", "mix") for name, _ in chain.steps)
    latest = makes_new_rows.index(True) if may_hold_copies and any(makes_new_rows) else len(chain.steps)
    chain.steps.insert(data.draw(st.integers(0, latest)), ("seeded map", 0))
    dataset = chain.build(sources)[0].reshard()
    dataset.set_epoch(epoch)
    expected = with_draws(dataset)
    assert all(number >= DRAW for number in expected)
    assert_each_once(chain, expected, *run_in_stages(dataset, stages, last, epoch))


@pytest.mark.slow
@settings(max_examples=EXAMPLES // 2)
@given(chains, topologies, topologies, st.data())
def test_the_states_of_ranks_that_stopped_anywhere_continue_on_any_topology(sources, chain, before, after, data):
    chain.remainder = "keep"
    dataset, rows = chain.build(sources)
    steps = [data.draw(st.integers(0, 9)) for _ in range(before[0])]
    first = simulate(dataset, *before, steps=steps, group=False)
    seen = first.rows
    if not all(state["finished"] for state in first.states):
        seen += simulate(dataset, *after, state=first.states, group=False).rows
    assert Counter(seen) == Counter(rows)


@pytest.mark.slow
@settings(max_examples=EXAMPLES // 2)
@given(chains, st.integers(0, 60))
def test_a_datasets_own_state_resumes_exactly(sources, chain, done):
    dataset, resumed = chain.build(sources)[0].reshard(), chain.build(sources)[0].reshard()
    dataset.set_epoch(1)
    whole, running = lone(dataset), iter(dataset)
    before = lone(islice(running, done))
    resumed.load_state_dict(through_json(dataset.state_dict()))
    assert before + lone(resumed) == whole
    assert resumed.epoch == 1
