"""Endless repeats and weighted mixes, across ranks and changes of topology."""

from collections import Counter

import pytest
from datasets import interleave_datasets
from support.shards import flat, load, write_shards
from support.simulation import simulate

pytestmark = pytest.mark.filterwarnings("ignore:.*is compressed, so each reader")
LEVELS = {"indexed": {}, "no index": {"index": "off"}}
TOPOLOGIES = [(3, 2, 4), (2, 1, 5), (4, 3, 2)]
SMALL = 1000


def through_topologies(dataset, steps):
    runs, state = [], None
    for topology in TOPOLOGIES:
        runs.append(simulate(dataset, *topology, state=state, steps=steps))
        assert runs[-1].steps == [steps] * topology[0]
        state = runs[-1].states[0]
    return flat(run.rows for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("options", LEVELS.values(), ids=LEVELS)
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "gzip"])
def test_an_endless_repeat_gives_every_record_about_equally_often(tmp_path, options, compress):
    files = write_shards(tmp_path, [40, 7, 33, 20], compress=compress)
    dataset = load(files, columns=["cls"], **options).shuffle(seed=0, buffer_size=10)
    seen = Counter(through_topologies(dataset.filter(lambda row: row["cls"] % 5).repeat(None), steps=27))
    assert seen.keys() == {number for number in range(100) if number % 5}
    laps = seen.total() / len(seen)
    assert laps - 3 < min(seen.values()) <= max(seen.values()) < laps + 3


@pytest.mark.parametrize("options", LEVELS.values(), ids=LEVELS)
def test_the_first_lap_of_an_endless_repeat_loses_and_repeats_nothing_on_a_resume(tmp_path, options):
    dataset = load(write_shards(tmp_path, [300, 300]), columns=["cls"], **options).shuffle(seed=0).repeat(None)
    rows = through_topologies(dataset, steps=5)
    assert len(rows) == len(set(rows)) == 150


@pytest.mark.slow
@pytest.mark.parametrize("options", LEVELS.values(), ids=LEVELS)
@pytest.mark.parametrize("endless", [True, False], ids=["endless", "all_exhausted"])
def test_weights_hold_when_a_source_has_fewer_records_than_there_are_readers(tmp_path, options, endless):
    large = load(write_shards(tmp_path / "large", [500, 500]), columns=["cls"], **options)
    small = load(write_shards(tmp_path / "small", [5], first=SMALL), columns=["cls"], **options)
    if endless:
        mix = interleave_datasets([large.repeat(None), small.repeat(None)], [0.8, 0.2], seed=0)
    else:
        mix = interleave_datasets([large, small], [0.8, 0.2], seed=0, stopping_strategy="all_exhausted")
    rows = simulate(mix, 4, 3, 5, steps=60 if endless else None).rows
    from_small = Counter(number for number in rows if number >= SMALL)
    assert from_small.total() / len(rows) == pytest.approx(0.2, abs=0.03)
    assert min(from_small.values()) > from_small.total() / 5 * 0.6
    assert endless or set(rows) == set(range(SMALL + 5))


@pytest.mark.parametrize("options", LEVELS.values(), ids=LEVELS)
def test_a_first_exhausted_mix_ends_when_the_job_has_read_a_source(tmp_path, options):
    large = load(write_shards(tmp_path / "large", [400]), columns=["cls"], **options).filter(lambda row: True)
    small = load(write_shards(tmp_path / "small", [50], first=SMALL), columns=["cls"], **options)
    mix = interleave_datasets([large, small], [0.8, 0.2], seed=0)
    first = simulate(mix, 3, 2, 4, steps=5)
    rows = first.rows + simulate(mix, 2, 1, 3, state=first.states[0]).rows_without_padding
    assert len(rows) == len(set(rows))
    assert sum(number >= SMALL for number in rows) == 50
    assert 50 / len(rows) == pytest.approx(0.2, abs=0.06)
