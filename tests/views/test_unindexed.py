"""Browsing shards that have no index: the right rows, at about the cost of their own bytes."""

import json
import pickle
import random
from collections import Counter

import pytest
import tfrecord
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shards import load, numbers, write_shards

from hf_shardsafe import ShardSafeError, ShardSafeWarning, browse
from hf_shardsafe.storage.shard import traffic
from hf_shardsafe.views import places

RECORD_BYTES = 100_000
LIMITS = {"remote_scan_bytes": 3_000_000}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    for compress in (False, True):
        write_shards(folder, [100] * 3, payload=RECORD_BYTES, compress=compress)
    return folder


@pytest.fixture
def remote(hub, written):
    """Loads 300 records, 30 MB in all, of which the limits allow a tenth to be scanned."""

    def open_dataset(compress=False, **limits):
        for shard in written.glob("*.gz" if compress else "*.tar"):
            (hub.root / shard.name).hardlink_to(shard)
        return load(f"{hub.files_url}/shard-{{000..002}}.tar{'.gz' * compress}", limits=LIMITS | limits)

    return open_dataset


def cost(action):
    """The result, and the bytes that it took, in records."""
    before = traffic.total
    return action(), (traffic.total - before) / RECORD_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("look", "expected"),
    [
        (lambda dataset: [browse(dataset)[0]], range(1)),
        (lambda dataset: list(browse(dataset)[:20]), range(20)),
        (lambda dataset: list(browse(dataset.take(20))), range(20)),
        (lambda dataset: map(browse(dataset).__getitem__, range(20)), range(20)),
        (lambda dataset: (row for _, row in zip(range(20), browse(dataset), strict=False)), range(20)),
    ],
    ids=["first", "slice", "take", "one by one", "iteration"],
)
def test_leading_rows_cost_about_their_own_bytes(remote, scans, look, expected):
    dataset = remote()
    found, records = cost(lambda: numbers(look(dataset)))
    assert found == list(expected)
    assert len(expected) <= records <= 1.5 * len(expected) + 5
    assert scans == []


@pytest.mark.parametrize("show", [browse, lambda dataset: dataset, lambda dataset: dataset.shuffle(seed=0).skip(200)])
def test_a_display_costs_about_what_it_shows(remote, show):
    shown = show(remote())
    page, records = cost(lambda: repr(shown) + shown._repr_html_())
    assert "000005" in page
    assert records <= 25


def test_a_display_does_not_follow_a_filter_past_the_remote_limit(remote):
    page, records = cost(remote().filter(lambda row: row["cls"] == 2 and row["bin"])._repr_html_)
    assert "000002" in page
    assert "Only the first" in page
    assert records <= 40


@pytest.mark.slow
def test_a_sample_costs_about_its_own_bytes_and_says_how_it_was_drawn(remote, hub, scans):
    view = browse(remote().map(lambda row: {"twice": 2 * row["cls"]}))
    hub.reset()
    with pytest.warns(ShardSafeWarning, match="by byte offset, which favours large records"):
        rows, records = cost(lambda: list(view.sample(12, seed=0)))
        assert hub.stats()["requests"] <= 12 * 12
        again, other = view.sample(12, seed=0), view.sample(12, seed=1)
    assert len(set(numbers(rows))) == len(again) == 12
    assert all(row["bin"] == random.Random(row["twice"] // 2).randbytes(RECORD_BYTES) for row in rows)
    assert numbers(rows) == numbers(again) != numbers(other)
    assert {number // 100 for number in numbers(rows)} == {0, 1, 2}
    assert records <= 3 * 12
    assert "favours large records" in again._repr_html_()
    assert scans == []


@pytest.mark.filterwarnings("ignore:These shards have no index")
def test_a_sample_by_offset_can_reach_every_record(tmp_path):
    view = browse(load(write_shards(tmp_path, [12] * 3, payload=RECORD_BYTES), limits={"local_scan_bytes": 0}))
    seen = Counter(number for seed in range(100) for number in numbers(view.sample(8, seed=seed)))
    assert seen.keys() == set(range(36))
    assert max(seen.values()) < 2.5 * 800 / 36


def test_a_sample_of_compressed_shards_holds_leading_records_and_says_so(remote):
    view = browse(remote(compress=True))
    with pytest.warns(ShardSafeWarning, match="first records of shards"):
        found, records = cost(lambda: numbers(view.sample(6, seed=0)))
    assert sorted(found) == [0, 1, 100, 101, 200, 201]
    assert records <= 60


def test_a_sample_of_tfrecords(tmp_path):
    writer = tfrecord.TFRecordWriter(str(tmp_path / "a.tfrecord"))
    for number in range(2000):
        writer.write({"cls": (number, "int"), "blob": (bytes(1000), "byte")})
    writer.close()
    view = browse(load(tmp_path / "a.tfrecord", "tfrecord", limits={"local_scan_bytes": 0}))
    with pytest.warns(ShardSafeWarning, match="by byte offset"):
        assert len({str(row["cls"]) for row in view.sample(10, seed=0)}) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("need", "expected"),
    [(len, 300), (lambda view: view[-1]["cls"], 299), (lambda view: view["000123"]["cls"], 123)],
    ids=["len", "last", "key"],
)
def test_a_scan_past_the_remote_limit_shows_its_size_and_progress(remote, monkeypatch, capsys, need, expected):
    monkeypatch.setattr("datasets.are_progress_bars_disabled", lambda: False)
    view = browse(remote())
    with pytest.warns(ShardSafeWarning, match=r"goes through about 30\.\d MB.*hf-shardsafe index"):
        assert need(view) == expected
    assert "Scanning: 100%" in capsys.readouterr().err
    row, records = cost(lambda: view[250])
    assert (row["cls"], len(view.sample(3))) == (250, 3)
    assert records < 1.5


def test_a_far_row_says_what_it_costs(remote):
    view = browse(remote())
    with pytest.warns(ShardSafeWarning, match=r"finding row 120 goes through about 12\.\d MB"):
        assert view[120]["cls"] == 120


@pytest.mark.slow
@pytest.mark.parametrize("need", [len, lambda view: view[250], lambda view: view["000123"]], ids=["len", "far", "key"])
def test_a_scan_past_both_limits_is_refused_with_the_command(remote, need):
    view = browse(remote(local_scan_bytes=10_000_000))
    before = traffic.total
    with pytest.raises(ShardSafeError, match=r"about \d\d\.\d MB.*hf-shardsafe index"):
        need(view)
    assert traffic.total == before
    assert view and view[3]["cls"] == 3


def test_leading_rows_need_no_allowance(remote):
    view = browse(remote(local_scan_bytes=0, remote_scan_bytes=0))
    assert (view[3]["cls"], numbers(view[10:12])) == (3, [10, 11])


@pytest.mark.slow
def test_stated_counts_give_the_length_and_a_far_row_scans_one_shard(remote, hub, scans):
    (hub.root / "sizes.json").write_text(json.dumps({f"shard-00{shard}.tar": 100 for shard in range(3)}))
    view = browse(remote())
    assert (len(view), view[1]["cls"], scans) == (300, 1, [])
    with pytest.warns(ShardSafeWarning, match=r"scans that shard, about 10\.\d MB"):
        assert (view[250]["cls"], scans) == (250, ["shard-002.tar"])


STEPS = {
    "plain": lambda dataset: dataset,
    "shuffle": lambda dataset: dataset.shuffle(seed=1, buffer_size=20),
    "take": lambda dataset: dataset.take(60),
    "skip": lambda dataset: dataset.skip(45),
    "shuffle and take": lambda dataset: dataset.shuffle(seed=1, buffer_size=20).take(60),
    "split": lambda dataset: split_dataset_by_node(dataset, 1, 2),
}
BOUNDS = st.none() | st.integers(-110, 110)
LOOKS = st.lists(st.integers(-110, 110) | st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 1, 7, -9])), max_size=5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(cut by bytes|is compressed)")
@pytest.mark.parametrize("compress", [False, True], ids=["tar", "gzip"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_any_order_of_looks_gives_the_datasets_own_rows(tmp_path, monkeypatch, step, compress):
    monkeypatch.setattr(places, "_KEPT_BYTES", 3000)  # so that most rows are fetched again
    dataset = step(load(write_shards(tmp_path, [50, 30, 20, 3], compress=compress), index="off"))
    expected = numbers(iter(dataset))

    @settings(max_examples=5)
    @given(LOOKS)
    def check(looks):
        view = browse(dataset)
        for look in looks:
            if isinstance(look, slice):
                assert numbers(iter(view[look])) == expected[look]
                view = pickle.loads(pickle.dumps(view))
            elif -len(expected) <= look < len(expected):
                assert view[look]["cls"] == expected[look]
            else:
                with pytest.raises(IndexError):
                    view[look]
        assert (numbers(iter(view)), len(view)) == (expected, len(expected))

    check()


def test_an_interrupted_look_loses_no_row(uneven, monkeypatch):
    view = browse(load(uneven, index="off"))
    view[2]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(places.Places, "add_record", interrupt)
        view[3]
    assert numbers(iter(view)) == list(range(103))
