import pytest
from datasets import interleave_datasets
from support.shards import batches, flat, load, write_shards

from hf_shardsafe import DataLoader, explain
from hf_shardsafe.storage.shard import traffic


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
@pytest.mark.parametrize("kind", ["plain", "shuffled", "mixed"])
def test_explain_agrees_with_the_loader(tmp_path, remainder, kind):
    dataset = load(write_shards(tmp_path, [50, 30, 23], payload=200_000), remainder=remainder)
    dataset = dataset if kind == "plain" else dataset.shuffle(seed=0)
    dataset = interleave_datasets([dataset, dataset.take(9)], [0.9, 0.1], seed=0) if kind == "mixed" else dataset
    for plan in explain(dataset, world_size=4, batch_size=5).ranks:
        before = traffic.total
        steps = batches(DataLoader(dataset, 5, rank=plan.rank, world_size=4))
        assert (plan.records, plan.steps) == (len(flat(steps)), len(steps))
        assert plan.bytes == pytest.approx(traffic.total - before, rel=0.3)
        assert kind == "mixed" or plan.padded == plan.records - len(set(flat(steps)))
    assert kind == "mixed" or sum(p.dropped for p in explain(dataset, world_size=4).ranks) == 3 * (remainder == "drop")


@pytest.mark.slow
def test_explain_stays_small_at_1024_ranks_and_says_what_it_cannot_know(tmp_path):
    pattern = write_shards(tmp_path, [25] * 100)
    plan = explain(load(pattern).shuffle(seed=0), world_size=1024, num_workers=2, batch_size=2)
    assert (len(plan.ranks), len(str(plan).splitlines())) == (1024, 4)
    assert len(plan._repr_html_()) < 500_000
    assert "ranks 992-1023" in plan._repr_html_()
    uncounted = explain(load(pattern, index="off"), world_size=3)
    assert ({plan.steps for plan in uncounted.ranks}, "no index" in str(uncounted)) == ({None}, True)
    assert "before filtering" in str(explain(load(pattern).filter(bool), world_size=3))
