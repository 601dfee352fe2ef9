"""Random chains of steps, index levels and topologies, against what the same steps do to a plain list.

Every run draws the same examples. CHAIN_SEED draws others, and CHAIN_EXAMPLES says how many for each test.
"""

import os
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from support.chains import (
    CHOOSE_BY_PLACE,
    DRAW,
    MAKE_COPIES,
    MAKE_NEW_ROWS,
    SOURCES,
    STEPS,
    Chain,
    apply_steps,
    lone,
    with_draws,
    write_sources,
)
from support.shards import flat, through_json
from support.simulation import simulate

from hf_shardsafe import token_blocks
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.pipeline.streaming import Consumer
from hf_shardsafe.reader.context import reading

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")]
EXAMPLES = int(os.environ.get("CHAIN_EXAMPLES", "60"))
SEED = int(os.environ.get("CHAIN_SEED", "0"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("chains"))


class Topology(NamedTuple):
    ranks: int
    workers: int
    batch_size: int
    drop_last: bool

    @property
    def global_batch(self):
        return self.ranks * self.batch_size

    def run(self, dataset, **options):
        return simulate(dataset, self.ranks, self.workers, self.batch_size, drop_last=self.drop_last, **options)


class Stage(NamedTuple):
    """A job between two resumes. It builds its own chain, and with no `steps` it finishes the epoch."""

    chain: Chain
    topology: Topology
    steps: int | None


def step_lists(names, most):
    return st.lists(
        st.tuples(st.sampled_from([name for name in STEPS if name in names]), st.integers(0, 24)), max_size=most
    )


def chains(names=STEPS, most=4):
    return st.builds(
        Chain, st.sampled_from(list(SOURCES)), st.sampled_from(["pad", "drop", "keep"]), step_lists(names, most)
    )


@st.composite
def seeded_chains(draw):
    """New rows draw by their values, so the copies of a record that a repeat makes are only told apart before that."""
    chain = draw(chains())
    names = [name for name, _ in chain.steps]
    new_rows = [place for place, name in enumerate(names) if name in MAKE_NEW_ROWS]
    place = draw(st.integers(0, new_rows[0] if new_rows and MAKE_COPIES & set(names) else len(names)))
    return replace(chain, steps=[*chain.steps[:place], ("seeded map", 0), *chain.steps[place:]])


# drop_last is the rarer choice, since the loss that it allows could hide another.
topologies = st.builds(
    Topology, st.integers(1, 4), st.integers(1, 3), st.integers(1, 6), st.sampled_from([False, False, False, True])
)


@st.composite
def interrupted_epochs(draw, first_chains):
    """The stages of one epoch, with all that differs from one to the next."""
    chain = draw(first_chains)
    lengths = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    return [Stage(chain, draw(topologies), steps) for steps in [*lengths, None]]


def run_in_stages(sources, stages, epoch=0):
    """Pairs of a stage and its run, each resumed from the one before, until the epoch is over."""
    done, state = [], None
    for stage in stages:
        dataset, _ = stage.chain.build(sources)
        run = stage.topology.run(dataset, state=state, steps=stage.steps, epoch=epoch)
        done.append((stage, run))
        finished = [one["finished"] for one in run.states]
        if all(finished) or (any(finished) and not max(run.steps)):
            break
        state = run.states if any(finished) else run.states[0]  # under "keep", some ranks may be a step from the end
    return done


def assert_even_steps(stage, run):
    assert max(run.steps) - min(run.steps) <= (stage.chain.remainder == "keep")
    if stage.topology.drop_last:
        assert {len(batch) for batch in flat(run.batches)} <= {stage.topology.batch_size}


def assert_each_once(rows, done):
    """Only the remainder policy and drop_last depart from it, and by less than 1% and one global batch."""
    seen, expected = Counter(flat(run.rows for _, run in done)), Counter(rows)
    lost, repeated = (expected - seen).total(), (seen - expected).total()
    remainder = done[-1][0].chain.remainder
    global_batch = max(stage.topology.global_batch for stage, _ in done)
    may_lose = remainder == "drop" or any(stage.topology.drop_last for stage, _ in done)
    assert seen.keys() <= expected.keys()
    assert lost < global_batch if may_lose else lost == 0
    assert repeated <= len(rows) / 100 + global_batch * len(done) if remainder == "pad" else repeated == 0
    for stage, run in done:
        assert_even_steps(stage, run)


def assert_a_resume_changes_nothing(dataset, topology, whole, steps, epoch=0):
    first = topology.run(dataset, steps=steps, epoch=epoch)
    assert all(state == first.states[0] for state in first.states)
    limit = None if whole.states[0]["finished"] else whole.steps[0] - steps
    rest = topology.run(dataset, state=first.states[0], steps=limit)
    assert [a + b for a, b in zip(first.batches, rest.batches, strict=True)] == whole.batches


@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(chains(), topologies, st.integers(0, 2), st.data())
def test_each_record_once_in_equal_steps_and_a_resume_changes_nothing(sources, chain, topology, epoch, data):
    dataset, rows = chain.build(sources)
    whole = topology.run(dataset, epoch=epoch)
    assert_each_once(rows, [(Stage(chain, topology, None), whole)])
    assert whole.store.values == {}
    if steps := min(whole.steps) and data.draw(st.integers(0, min(whole.steps) - 1)):
        assert_a_resume_changes_nothing(dataset, topology, whole, steps, epoch)


@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(interrupted_epochs(chains()))
def test_rank_0s_state_continues_on_any_topology(sources, stages):
    _, rows = stages[0].chain.build(sources)
    assert_each_once(rows, run_in_stages(sources, stages))


@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(interrupted_epochs(seeded_chains()), st.integers(0, 2))
def test_seeded_draws_are_the_same_on_any_topology_and_after_any_resume(sources, stages, epoch):
    dataset, _ = stages[0].chain.build(sources)
    dataset.set_epoch(epoch)
    expected = with_draws(dataset)
    assert all(number >= DRAW for number in expected)
    assert_each_once(expected, run_in_stages(sources, stages, epoch))


def tokens_of(number):
    return [100 * number + place for place in range(number % 9 * (1 + 9 * (number % 13 == 0)))]


@seed(SEED)
@settings(max_examples=EXAMPLES // 3)
@given(interrupted_epochs(chains(most=2)), st.sampled_from(["", "shuffle", "batch"]), st.data())
def test_packing_is_exact_to_the_token_on_any_topology_and_block_size(sources, stages, later_step, data):
    """A step that holds blocks cannot make them again at another size, so with one the size stays."""
    sizes = [data.draw(st.integers(1, 12)) for _ in stages]
    chain = replace(stages[0].chain, remainder="pad")
    seen, state = Counter(), None
    for stage, size in zip(stages, sizes[:1] * len(stages) if later_step else sizes, strict=True):
        dataset, rows = chain.build(sources)
        blocks = token_blocks(dataset.map(lambda row: {"cls": tokens_of(row["cls"])}), "cls", size)
        blocks = blocks.map(lambda block: {"cls": block["cls"].tolist()})
        blocks = {"": blocks, "shuffle": blocks.shuffle(seed=0, buffer_size=5), "batch": blocks.batch(3)}[later_step]
        run = stage.topology._replace(drop_last=False).run(blocks, state=state, steps=stage.steps)
        assert len(set(run.steps)) == 1
        seen.update(run.rows_without_padding)
        if (state := run.states[0])["finished"]:
            break
    expected = Counter(flat(map(tokens_of, rows)))
    assert seen <= expected
    assert (expected - seen).total() <= (max(sizes) - 1) * max(s.topology.ranks * s.topology.workers for s in stages)


KEEP_ORIGINS = STEPS.keys() - MAKE_NEW_ROWS - MAKE_COPIES - CHOOSE_BY_PLACE
FOLLOW_ENDLESS = STEPS.keys() - MAKE_COPIES - CHOOSE_BY_PLACE


@seed(SEED)
@settings(max_examples=EXAMPLES // 3)
@given(interrupted_epochs(chains(KEEP_ORIGINS, 2)), step_lists(FOLLOW_ENDLESS, 2))
def test_an_endless_repeat_gives_each_lap_once_through_any_resumes(sources, stages, later_steps):
    """A seeded draw tells a record's laps apart."""
    first, last = stages[0], stages[-1]
    lap, rows = apply_steps(*first.chain.build(sources), [("seeded map", 0)])
    endless = lap.repeat(None)
    two_laps = with_draws(islice(endless, 2 * len(rows)))
    assert Counter(number % DRAW for number in two_laps) == Counter(rows * 2)
    dataset, owed = apply_steps(endless, two_laps, later_steps)
    assume(owed)

    # The last job goes on in stretches until both laps have come, which at worst one worker gives alone.
    stretch = 1 + len(owed) // last.topology.global_batch
    stretches = [last._replace(steps=stretch)] * (last.topology.ranks * last.topology.workers + 100 // stretch)
    seen, state = Counter(), None
    for stage in stages[:-1] + stretches:
        run = stage.topology.run(dataset, state=state, steps=stage.steps)
        assert run.steps == [stage.steps] * stage.topology.ranks
        assert {len(batch) for batch in flat(run.batches)} == {stage.topology.batch_size}
        seen.update(run.rows)
        state = run.states[0]
        if seen >= Counter(owed):
            break
    assert {number % DRAW for number in seen} == {number % DRAW for number in owed}
    assert {number: seen[number] for number in owed} == Counter(owed)
    assert max(seen.values()) == max(Counter(owed).values())
    whole = first.topology.run(dataset, steps=first.steps + 8)
    assert_a_resume_changes_nothing(dataset, first.topology, whole, first.steps)


@seed(SEED)
@settings(max_examples=EXAMPLES // 2)
@given(chains(), topologies, topologies, st.data())
def test_the_states_of_ranks_that_stopped_anywhere_continue_on_any_topology(sources, chain, before, after, data):
    dataset, rows = replace(chain, remainder="keep").build(sources)
    before, after = before._replace(drop_last=False), after._replace(drop_last=False)
    steps = [data.draw(st.integers(0, 9)) for _ in range(before.ranks)]
    first = before.run(dataset, steps=steps, group=False)
    seen = first.rows
    if not all(state["finished"] for state in first.states):
        seen += after.run(dataset, state=first.states, group=False).rows
    assert Counter(seen) == Counter(rows)


@seed(SEED)
@settings(max_examples=EXAMPLES // 2)
@given(chains(), st.integers(0, 60))
def test_a_datasets_own_state_resumes_exactly(sources, chain, done):
    (dataset, _), (resumed, _) = chain.build(sources), chain.build(sources)
    dataset.set_epoch(1)
    whole, running = lone(dataset), iter(dataset)
    before = lone(islice(running, done))
    resumed.load_state_dict(through_json(dataset.state_dict()))
    assert before + lone(resumed) == whole
    assert resumed.epoch == 1


def test_max_error_rate_holds_for_a_map_after_token_blocks(sources):
    dataset, rows = Chain("token blocks", "keep", [("skipping map", 1), ("repeat", 0)]).build(sources)
    assert lone(dataset) == rows


@st.composite
def clusters(draw, streams):
    """A world size that divides the streams, and a worker count."""
    ranks = draw(st.sampled_from([ranks for ranks in range(1, streams + 1) if streams % ranks == 0]))
    return {"ranks": ranks, "workers": draw(st.integers(1, 3))}


@seed(SEED)
@settings(max_examples=EXAMPLES // 2)
@given(chains(), st.sampled_from([2, 4, 6]), st.integers(1, 6), st.booleans(), st.data())
def test_num_streams_gives_one_sequence_on_any_cluster_and_through_any_resumes(
    sources, chain, streams, batch_size, is_endless, data
):
    def run(**options):
        dataset, _ = chain.build(sources)
        return simulate(dataset, batch_size=batch_size, num_streams=streams, **options)

    chain = replace(chain, remainder="pad")
    _, rows = chain.build(sources)
    expected = run(ranks=1).sequence
    assert Counter(flat(expected)) == Counter(rows)
    assert {len(batch) for batch in expected[:-1]} <= {batch_size}

    # With steps_per_epoch, the sequence goes on into a second pass.
    if is_endless := is_endless and bool(rows):
        expected = run(ranks=1, steps_per_epoch=2 * len(expected) + 3 * streams).sequence
    seen, state = [], None
    for is_last in (False, False, True):
        cluster = data.draw(clusters(streams))
        left = (len(expected) - len(seen)) // cluster["ranks"]
        steps = left if is_last else data.draw(st.integers(0, max(left - 1, 0)))
        if is_endless:
            stage = run(**cluster, state=state, steps=steps, steps_per_epoch=10**6)
        else:
            stage = run(**cluster, state=state, steps=None if is_last else steps)
        assert len(set(stage.steps)) == 1
        seen, state = seen + stage.sequence, stage.states[0]
    assert seen == (expected[: len(seen)] if is_endless else expected)


@seed(SEED)
@settings(max_examples=EXAMPLES // 2)
@given(chains(), st.integers(1, 30))
def test_a_stream_that_is_opened_again_reaches_the_same_positions(sources, chain, done):
    """Unread rows are divided by their positions, so with `num_streams` equal rows are not enough."""
    spec = spec_of(chain.build(sources)[0], "")
    streamer = spec.workload(None).node.streamer

    def positions(stream, rows):
        return [stream.position() for _ in islice(stream.rows, rows)]

    with reading(is_rest=True) as context:
        unbroken = streamer.resume(context, streamer.start(context, Consumer(0, 1, 1, 2)))
        if before := positions(unbroken, done):
            assert positions(streamer.resume(context, before[-1]), 30) == positions(unbroken, 30)
