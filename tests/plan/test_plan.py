from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shards import flat

from hf_shardsafe.plan.byte_ranges import WHOLE_SHARD, ByteRange, RangeCutter, widen
from hf_shardsafe.plan.hashing import permutation
from hf_shardsafe.plan.mixture import Mixture
from hf_shardsafe.plan.schedule import EpochPlan, GlobalPlan, Schedule, Topology
from hf_shardsafe.plan.shuffle import LocalOrder, cut_blocks, scatter

remainders = st.sampled_from(["pad", "drop", "keep"])
topologies = st.builds(Topology, st.integers(1, 9), st.integers(1, 5), st.integers(1, 7), remainders, st.booleans())
totals = st.integers(0, 300)


def steps_of(plan, rank, done=0):
    """A rank's batches of positions, in the order that a DataLoader takes them from its workers."""
    schedule, workers = plan.schedule, plan.schedule.topology.num_workers
    made = []
    for worker in range(workers):
        positions = iter(flat(range(start, stop) for _, start, stop in plan.reads(rank, worker, done)))
        made.append([[next(positions) for _ in range(size)] for size in schedule.batch_sizes(rank, worker, done)])
        assert next(positions, None) is None
    return [made[step % workers].pop(0) for step in range(done, schedule.steps(rank))]


@pytest.mark.parametrize("size", [0, *(2**k + d for k in (1, 4, 8, 16) for d in (-1, 0, 1))])
def test_a_permutation_is_one(size):
    assert sorted(permutation(size, 7)) == list(range(size))


def test_permutations_are_uniform():
    firsts = Counter(tuple(permutation(3, key * 7919)) for key in range(6000))
    assert len(firsts) == 6
    assert 850 < min(firsts.values()) <= max(firsts.values()) < 1150


@given(totals, topologies, st.sampled_from([EpochPlan, GlobalPlan]))
def test_ranks_cover_the_line_in_equal_steps(total, shape, kind):
    plan = kind(total, [], shape)
    ranks = [steps_of(plan, rank) for rank in range(shape.world_size)]
    seen = flat(flat(ranks))
    repeated, lost = len(seen) - len(set(seen)), total - len(set(seen))
    assert set(seen) <= set(range(total))
    assert repeated < shape.world_size if shape.remainder == "pad" else repeated == 0
    if shape.drop_last:
        assert {len(batch) for batch in flat(ranks)} <= {shape.batch_size}
        assert lost < shape.world_size * shape.batch_size
    else:
        assert lost < shape.world_size if shape.remainder == "drop" else lost == 0
    assert all(1 <= len(batch) <= shape.batch_size for batch in flat(ranks))
    if shape.remainder != "keep" or total // shape.world_size >= len(ranks[0]):
        assert len({len(steps) for steps in ranks}) == 1


@given(totals, topologies, st.data(), st.sampled_from([EpochPlan, GlobalPlan]))
def test_resuming_on_the_same_topology_continues_the_batches(total, shape, data, kind):
    plan, rank = kind(total, [], shape), data.draw(st.integers(0, shape.world_size - 1))
    whole = steps_of(plan, rank)
    done = data.draw(st.integers(0, len(whole)))
    assert steps_of(plan, rank, done) == whole[done:]


@pytest.mark.slow
@given(totals, st.lists(topologies, max_size=4), st.data(), st.sampled_from([EpochPlan, GlobalPlan]))
def test_any_chain_of_topologies_loses_nothing(total, shapes, data, kind):
    history, seen = [], []
    for shape in shapes:
        plan = kind(total, history, shape)
        steps = data.draw(st.integers(0, max(plan.schedule.steps(0) - 1, 0)))
        seen += flat(flat(steps_of(plan, rank)[:steps] for rank in range(shape.world_size)))
        history.append((shape, steps))
    plan = kind(total, history, Topology(3, 2, 4, "keep"))
    seen += flat(flat(steps_of(plan, rank) for rank in range(3)))
    assert sorted(seen) == list(range(total))


def test_a_record_that_a_shortened_batch_held_back_survives_a_global_resume():
    plan = GlobalPlan(9, [(Topology(2, 1, 4, "keep"), 1)], Topology(1, 1, 4, "keep"))
    assert steps_of(plan, 0) == [[7, 8]]


def test_keep_shortens_the_last_batches():
    schedule = Schedule(33, Topology(4, 1, 4, "keep"))
    assert [list(schedule.batch_sizes(rank, 0)) for rank in (0, 3)] == [[4, 4, 1], [4, 3, 1]]


@given(st.lists(st.integers(0, 90), max_size=8), st.integers(1, 30), st.integers(1, 200), st.integers(0, 3), st.data())
def test_a_shuffled_order_is_complete_and_seekable(counts, length, buffer_size, epoch, data):
    seekable = np.array([data.draw(st.booleans()) for _ in counts], dtype=bool)
    line = scatter(cut_blocks(np.array(counts, dtype=np.int64), seekable, length), (epoch,))
    order = LocalOrder(line, 5, buffer_size, 32)

    def records(start, stop):
        groups = order.groups(start, stop)
        return flat(g.records(w, start, stop).tolist() for g in groups for w in g.covering(start, stop))

    whole = records(0, sum(counts))
    assert sorted(whole) == list(range(sum(counts)))
    start, stop = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    assert records(start, stop) == whole[start:stop]
    assert sorted(flat(range(*run) for run in order.select(start, stop))) == sorted(whole[start:stop])


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=4), st.sampled_from([None, 3]), st.data())
def test_a_mixture_draws_each_source_in_order_from_any_position(lengths, key, data):
    weights = [data.draw(st.integers(1, 9)) for _ in lengths]
    strategy = data.draw(st.sampled_from(["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]))
    mixture = Mixture.of(lengths, key and [weight / sum(weights) for weight in weights], strategy)
    low, start, high = sorted(data.draw(st.integers(0, mixture.total)) for _ in range(3))
    draws = list(mixture.draws((low, high), low, high, key))
    assert list(mixture.draws((low, high), start, high, key)) == draws[start - low :]
    for position in (start, high):
        drawn = [draws[: position - low].count(source) for source in range(len(lengths))]
        assert np.add(mixture.counts(low), drawn).tolist() == mixture.taken((low, high), position, key)
    supplied = np.array(mixture.counts(mixture.total))
    assert strategy == "all_exhausted" or (supplied <= lengths).all()
    assert strategy == "first_exhausted" or (supplied >= lengths).all()


@given(st.lists(st.integers(0, 10**10), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_byte_cuts_tile_every_shard(sizes, ranks, workers, whole):
    everything = [ByteRange(number) for number in range(len(sizes))]
    shares = [RangeCutter(everything, sizes, whole=whole).part(ranks, rank) for rank in range(ranks)]
    parts = [
        RangeCutter(share, sizes, whole=whole).part(workers, worker) for share in shares for worker in range(workers)
    ]
    assert all(parts)
    for number in range(len(sizes)):
        edges = sorted(piece[1:3] for part in parts for piece in widen(part, sizes, 16, 0) if piece.shard == number)
        assert (edges[0][0], edges[-1][1]) == (0, WHOLE_SHARD)
        assert all(before[1] == after[0] for before, after in pairwise(edges))
