from hypothesis import given
from hypothesis import strategies as st

from hf_shardsafe.plan.padding_last import last_batch_size, padded_last, records_in_last_step
from hf_shardsafe.plan.schedule import Topology


@given(st.integers(1, 150), st.integers(1, 9), st.integers(1, 4), st.integers(1, 9))
def test_cutting_the_last_step_leaves_each_record_once(total, world_size, workers, size):
    last_batch = last_batch_size(total, world_size, size)
    earlier, last_step, steps = [], [], set()
    for rank in range(world_size):
        by_step = {}
        for worker in range(workers):
            reads = padded_last(total, Topology(world_size, workers, size, "pad"), last_batch, rank, worker)
            rows = [row for read in reads for row in range(read.start, read.stop)]
            by_step |= {at // size * workers + worker: rows[at : at + size] for at in range(0, len(rows), size)}
        *whole, last = (by_step[step] for step in range(len(by_step)))
        assert [len(batch) for batch in (*whole, last)] == [size] * len(whole) + [last_batch]
        steps.add(len(by_step))
        earlier += [row for batch in whole for row in batch]
        last_step += last
    assert len(steps) == 1
    assert sorted(earlier + last_step[: records_in_last_step(total, world_size, last_batch)]) == list(range(total))
