"""`take` and `skip` count the rows that are delivered, and not the records that `on_error="skip"` leaves out."""

from collections import Counter
from itertools import islice

import pytest
from datasets import concatenate_datasets
from support.shards import by_rank, flat, load, numbers, through_json, write_shards
from support.simulation import simulate
from support.stored_runs import in_process_group

from hf_shardsafe import ShardSafeError
from hf_shardsafe.checkpoint import legacy
from hf_shardsafe.hf.dataset import gaps

pytestmark = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
BAD = {2, 3, 7, 21, 40}


def refusing(bad):
    def check(row):
        if row["cls"] in bad:
            raise ValueError("a bad record")

    return check


def checked(dataset, bad=BAD):
    return dataset.map(refusing(bad), on_error="skip")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The records in `BAD` have a damaged JSON member."""

    def members(n):
        return [(f"{n:02d}.cls", b"%d" % n), (f"{n:02d}.json", b"{" if n in BAD else b"{}")]

    folder = tmp_path_factory.mktemp("cuts")
    return {
        "sound": write_shards(folder / "sound", [25, 35]),
        "damaged": write_shards(folder / "damaged", [25, 35], members=members),
    }


@pytest.fixture(params=["auto", "off"])
def loaded(request, shards):
    return lambda name="sound", **options: load(shards[name], index=request.param, max_error_rate=1, **options)


PIPELINES = {
    "a map": lambda loaded: checked(loaded()),
    "a load": lambda loaded: loaded("damaged", on_error="skip"),
    "a shuffle": lambda loaded: checked(loaded().shuffle(seed=1, buffer_size=9)),
    "a filter": lambda loaded: checked(loaded().filter(lambda row: row["cls"] % 5)),
    "a batched map": lambda loaded: checked(loaded().map(lambda batch: batch, batched=True, batch_size=4)),
    "a repeat": lambda loaded: checked(loaded()).repeat(2),
    "the same shards twice": lambda loaded: concatenate_datasets([checked(loaded())] * 2),
    "an earlier skip": lambda loaded: checked(loaded()).skip(4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_take_gives_the_first_rows_and_skip_the_others(loaded, name):
    dataset = PIPELINES[name](loaded)
    rows = numbers(dataset)
    assert not BAD & set(rows)
    for count in (0, 2, 6, 30, 500):
        assert numbers(dataset.take(count)) == rows[:count]
        assert sorted(numbers(dataset.skip(count))) == sorted(rows[count:])
    for cut, expected in ((dataset.take(30), rows[:30]), (dataset.skip(30), rows[30:])):
        run = simulate(cut.shuffle(seed=2, buffer_size=5), ranks=2, workers=2, batch_size=1, epoch=1)
        assert Counter(run.rows_without_padding) == Counter(expected)


def test_later_steps_do_not_move_the_cut(loaded):
    dataset = loaded("damaged", on_error="skip")
    assert numbers(dataset.take(4).select_columns("cls")) == [0, 1, 4, 5]
    assert numbers(checked(dataset.take(4), {1})) == [0, 4, 5]
    assert {type(row) for row in dataset.take(4)} == {dict}


def test_a_take_of_an_endless_repeat(loaded):
    for endless in (checked(loaded()).repeat(None), checked(loaded().repeat(None))):
        assert numbers(endless.take(70)) == numbers(islice(endless, 70))
        assert len(simulate(endless.take(70), ranks=2, batch_size=1).rows_without_padding) == 70


@pytest.mark.parametrize("cut", [lambda ds: ds.take(30), lambda ds: ds.skip(10)], ids=["take", "skip"])
def test_a_record_that_fails_in_one_job_and_not_in_the_next_costs_only_itself(shards, cut):
    def job(bad):
        return cut(checked(load(shards["sound"], max_error_rate=1), bad)).shuffle(seed=0, buffer_size=8)

    first = simulate(job({2, 3}), ranks=2, batch_size=2, steps=4)
    rest = simulate(job({2}), ranks=3, batch_size=2, state=first.states[0])
    seen = Counter(first.rows + rest.rows_without_padding)
    assert max(seen.values()) == 1
    assert set(numbers(job({2, 3}))) & set(numbers(job({2}))) <= seen.keys()


def test_a_datasets_own_state_resumes_past_the_gaps(loaded):
    dataset, resumed = checked(loaded()).take(6), checked(loaded()).take(6)
    before = numbers(islice(dataset, 4))
    resumed.load_state_dict(through_json(dataset.state_dict()))
    assert before + numbers(resumed) == [0, 1, 4, 5, 6, 8]


def test_an_epoch_that_a_release_began_goes_on_counting_skipped_records(loaded):
    def as_released(dataset):
        return dataset.derived(dataset._spec, legacy.under_rules(dataset._spec.node, 2))

    assert numbers(as_released(checked(loaded()).take(6))) == [0, 1, 4, 5]
    assert numbers(as_released(checked(loaded()).skip(6)))[:3] == [6, 8, 9]


def test_a_distant_cut_counts_records_and_reads_nothing_before_it(shards, monkeypatch):
    monkeypatch.setattr(gaps, "_MOST_RECORDS", 20)
    called = []
    dataset = checked(load(shards["sound"]).map(lambda row: called.append(row["cls"])))
    assert numbers(dataset.skip(50)) == called == list(range(50, 60))
    assert numbers(dataset.take(50)) == [number for number in range(50) if number not in BAD]


def test_the_rows_before_a_cut_are_read_once_and_not_for_a_preview(shards):
    called = []
    rest = checked(load(shards["sound"]).map(lambda row: called.append(row["cls"]))).skip(6)
    rest._repr_html_()
    assert 0 not in called
    assert len(numbers(rest) + numbers(rest.shuffle(seed=0)) + flat(by_rank(rest, 1))) == 3 * 49
    assert called.count(0) == 1


def test_a_function_that_always_fails_ends_the_search(shards):
    endless = checked(load(shards["sound"]).repeat(None), range(60))
    with pytest.raises(ShardSafeError, match="max_error_rate"):
        list(endless.take(3))


@pytest.mark.slow
def test_in_a_process_group_one_rank_reads_up_to_the_cut(shards, monkeypatch, tmp_path):
    log = tmp_path / "looks"

    def note(row):
        if row["cls"] == 0:
            with log.open("a") as file:
                file.write("x")

    def read(rank):
        def share(dataset):
            return by_rank(dataset, 2)[rank]

        uncounted = checked(load(shards["sound"], index="off", remainder="keep"))
        rest = checked(load(shards["sound"], remainder="keep").map(note)).skip(6)
        return [share(rest), share(uncounted.take(6)), share(uncounted.skip(4).filter(bool).take(6))]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rest, first, later = (sorted(one + other) for one, other in zip(*in_process_group(2, read), strict=True))
    sound = [number for number in range(60) if number not in BAD]
    assert (rest, first, later) == (sound[6:], sound[:6], sound[4:10])
    assert log.read_text() == "x"
