import random

from support.shards import load, members_of, write_shards
from support.simulation import simulate

from hf_shardsafe.storage.recent import RecentBytes
from hf_shardsafe.storage.shard import Shard, traffic


def test_any_range_is_right_and_what_is_held_is_not_fetched_again():
    draws, shard, fetched = random.Random(0), Shard("a"), []
    content = draws.randbytes(50_000)

    def fetch(start, stop):
        fetched.extend(range(start, min(stop, len(content))))
        return content[start:stop]

    for limit, fits in [(1 << 20, True), (20_000, False)]:
        recent = RecentBytes(limit)
        fetched.clear()
        for start in draws.choices(range(51_000), k=100):
            stop = start + draws.randrange(4000)
            assert recent.read(shard, start, stop, fetch) == content[start:stop]
        assert (len(fetched) == len(set(fetched))) == fits


def test_a_rank_that_gives_rows_away_does_not_read_its_window_again(tmp_path):
    """The first rank's window holds all that is kept. The second reads its own shard, and then that window."""
    write_shards(tmp_path, [300, 300], members=lambda number: members_of(number, payload=2000))
    dataset = load(tmp_path / "shard*", index="off", remainder="drop").shuffle(seed=0)
    dataset = dataset.filter(lambda row: row["cls"] < 300)
    before = traffic.total
    assert len(set(simulate(dataset, 2).rows)) > 290
    assert traffic.total - before < 1.7 * sum(path.stat().st_size for path in tmp_path.glob("shard*"))
