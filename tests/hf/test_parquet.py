import datetime
import decimal
import io
import random

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support.data_files import rows_of, spoil_group, stock_rows, write_files, write_rows
from support.shards import by_rank, flat, load, numbers
from support.simulation import simulate

import hf_shardsafe
from hf_shardsafe import ShardError, ShardSafeError, ShardSafeWarning, compat
from hf_shardsafe.errors import StorageError
from hf_shardsafe.formats.deferred import Spill
from hf_shardsafe.sources.parquet import chunks, footers
from hf_shardsafe.storage.session import Session


def png(shade):
    PIL.Image.new("RGB", (3, 2), (shade, 0, 0)).save(stored := io.BytesIO(), "PNG")
    return {"bytes": stored.getvalue(), "path": f"{shade}.png"}


def test_every_kind_of_column_is_as_in_stock(tmp_path):
    columns = {
        "when": pa.array([datetime.datetime(2020, 1, 2, 3), None], pa.timestamp("ms", "UTC")),
        "price": [decimal.Decimal("1.50"), None],
        "half": pa.array([0.1, None], pa.float32()),
        "raw": [b"\0\xff", None],
        "lang": pa.array(["en", "de"]).dictionary_encode(),
        "long": pa.array(["é", ""], pa.large_string()),
        "turns": [[{"role": "user", "scores": [1, None]}], []],
        "a.b": [{"c": 1}, None],
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "plain.parquet")
    ours, stock = load(path, "parquet"), stock_rows("parquet", path)
    assert (ours.features, list(ours)) == (stock.features, list(stock))

    features = {
        "image": datasets.Image(),
        "pages": compat.list_of(datasets.Image()),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "grid": datasets.Array2D((2, 2), "int32"),
        **({"extra": compat.Json()} if compat.Json else {}),
    }
    if not compat.LOWER_CASE_FIELDS:  # datasets 3 cannot store a sound without a library for it
        features["sound"] = datasets.Audio(decode=False)
    sound = {"bytes": b"RIFF", "path": "a.wav"}
    row = {
        "image": png(1),
        "pages": [png(2)],
        "sound": sound,
        "label": 1,
        "grid": [[1, 2], [3, 4]],
        "extra": {"a": [1]},
    }
    table = {name: [row[name], None if name == "image" else row[name]] for name in features}
    datasets.Dataset.from_dict(table, datasets.Features(features)).to_parquet(path := tmp_path / "media.parquet")
    ours, stock = load(path, "parquet"), stock_rows("parquet", path)

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return np.asarray(value).tolist() if isinstance(value, PIL.Image.Image | np.ndarray) else value

    assert ours.features == stock.features
    assert [plain(list(row.values())) for row in ours] == [plain(list(row.values())) for row in stock]
    assert next(iter(ours.decode(False)))["image"] == png(1)
    assert next(iter(ours.filter(lambda row: row["label"])))["image"].size == (3, 2)
    assert next(ours.with_format("arrow").iter(2))["image"].to_pylist() == [png(1), None]
    assert "<img" in hf_shardsafe.browse(ours)._repr_html_()


@pytest.mark.parametrize(
    "filters",
    [[("cls", ">=", 25), ("text", "<", "8")], [[("cls", "<", 3)], [("cls", "in", [44])]], pc.field("cls") > 99],
)
def test_filters_keep_the_rows_that_stock_keeps(tmp_path, filters):
    files = write_files(tmp_path, "parquet", [40, 25])
    for columns in (None, ["text"]):
        options = {"filters": filters, "columns": columns}
        assert list(load(files, "parquet", **options)) == list(stock_rows("parquet", files, **options))


def test_filtered_ranks_take_equal_steps_and_pass_over_row_groups(tmp_path):
    files = write_files(tmp_path, "parquet", [100, 50])
    spoil_group(tmp_path / "train-0.parquet", 0)  # the statistics rule it out, so it is never read
    dataset = load(files, "parquet", filters=[("cls", ">=", 70)]).shuffle(seed=0, buffer_size=20)
    before = simulate(dataset, 3, steps=2)
    after = simulate(dataset, 2, state=before.states[0])
    assert len(set(after.steps)) == 1
    assert sorted(before.rows + after.rows_without_padding) == list(range(70, 150))
    assert "before filtering" in str(hf_shardsafe.explain(dataset, world_size=2))
    assert "text" in dataset._repr_html_()
    with pytest.raises(ShardSafeError, match=r"train-0.parquet: filters= does not fit.*label"):
        load(files, "parquet", filters=[("label", "==", 1)])


def test_a_damaged_row_group_is_named_or_skipped(tmp_path):
    files = write_files(tmp_path, "parquet", [900, 300], group_rows=300)
    spoil_group(tmp_path / "train-0.parquet", 1)
    with pytest.raises(ShardError, match=r"train-0.parquet: rows 300 to 599 \(of row group 1\).*on_error"):
        list(load(files, "parquet"))
    sound = [*range(300), *range(600, 1200)]
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        dataset = load(files, "parquet", on_error="skip")
        assert numbers(dataset) == sorted(numbers(dataset.shuffle(seed=0))) == sound
        assert sorted(simulate(dataset, 3, batch_size=50).rows_without_padding) == sound


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-20], "truncated"),
        (lambda data: data[:-60] + b"\xff" * 52 + data[-8:], "footer is corrupt"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_file_with_no_sound_footer_is_named_or_skipped(tmp_path, damage, cause):
    files = write_files(tmp_path, "parquet", [20, 20])
    (path := tmp_path / "train-0.parquet").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ShardError, match=f"train-0.parquet: .*{cause}"):
        list(load(files, "parquet"))
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        assert numbers(load(files, "parquet", on_error="skip")) == list(range(20, 40))


def test_a_broken_picture_names_its_row(tmp_path):
    path = write_rows(tmp_path / "0.parquet", [{"image": png(0)}, {"image": {"bytes": b"no", "path": "x"}}])
    with pytest.raises(ShardError, match=r"0.parquet: row 1: cannot decode 'image'"):
        list(load(path, "parquet").cast_column("image", datasets.Image()))


def test_a_file_that_changes_is_no_damage_to_skip(tmp_path, hub):
    write_files(hub.root, "parquet", [2000], text_bytes=200, group_rows=2000)
    dataset = load(f"{hub.files_url}/train-0.parquet", "parquet", on_error="skip").skip(1)
    assert next(iter(dataset))["cls"] == 1
    write_files(hub.root, "parquet", [2001], text_bytes=200, group_rows=2001)
    with pytest.raises(StorageError, match="changed while in use"):
        list(dataset)


def varied_table(rows):
    chance = random.Random(0)

    def text():
        return chance.choice([None, "common", chance.randbytes(20).hex()])

    columns = {
        "cls": pa.array(range(rows)),
        "text": [text() for _ in range(rows)],
        "lang": pa.array([chance.choice(["en", "de"]) for _ in range(rows)]).dictionary_encode(),
        "flag": [chance.choice([None, True, False]) for _ in range(rows)],
        "image": [chance.choice([None, {"bytes": chance.randbytes(30), "path": text()}]) for _ in range(rows)],
        "tokens": [chance.choice([None, [], [chance.getrandbits(30) for _ in range(9)]]) for _ in range(rows)],
        "turns": [[{"a": text(), "b": number}] * (number % 3) for number in range(rows)],
        "pair": pa.array([[number, 1] for number in range(rows)], pa.list_(pa.int64(), 2)),
    }
    return pa.table(columns).append_column(pa.field("required", pa.int64(), nullable=False), pa.array(range(rows)))


@pytest.mark.parametrize(
    "options", [{}, {"write_page_index": True}, {"data_page_version": "2.0", "compression": "zstd"}], ids=str
)
def test_a_read_that_begins_at_a_later_page_gives_the_same_rows(tmp_path, monkeypatch, options):
    table, path, entered = varied_table(1500), tmp_path / "0.parquet", set()
    small_pages = {"data_page_size": 500, "write_batch_size": 37, "dictionary_pagesize_limit": 2000}
    pq.write_table(table, path, row_group_size=1000, write_page_checksum=True, **small_pages, **options)
    monkeypatch.setattr(chunks, "_SMALL_CHUNK_BYTES", 0)
    monkeypatch.setattr(
        chunks, "_spliced", lambda *args, real=chunks._spliced: entered.add(args[0].leaf) or real(*args)
    )
    dataset, rows = load(path, "parquet"), table.to_pylist()
    for first in (1, 37, 74, 500, 990, 999, 1300, 1499):
        assert list(dataset.skip(first).take(60)) == rows[first : first + 60]
    assert list(dataset.skip(700)) == rows[700:]
    assert entered >= ({0, 1, 4, 5, 6} if options else {0, 1, 4, 5})


@pytest.mark.slow
@pytest.mark.parametrize("group_rows", [1000, 24_000])
def test_ranks_fetch_only_their_own_bytes(hub, tmp_path, group_rows):
    write_files(hub.root, "parquet", [24_000], text_bytes=1100, group_rows=group_rows)
    size = (hub.root / "train-0.parquet").stat().st_size
    for columns, most in ((None, 1.3), (["cls"], 0.1)):
        hub.reset()
        seen = []
        for rank in range(4):
            dataset = load(f"{hub.files_url}/train-0.parquet", "parquet", cache_dir=tmp_path / f"{rank}{most}")
            dataset = dataset.select_columns(columns) if columns else dataset
            seen += numbers(datasets.distributed.split_dataset_by_node(dataset.shuffle(seed=0), rank, 4))
        assert sorted(seen) == list(range(24_000))
        assert hub.stats()["body_bytes"] <= most * size


@pytest.mark.parametrize("counts", [[6000], [400] * 15])
@pytest.mark.filterwarnings("ignore:A shuffle window")
def test_memory_stays_within_the_limit(tmp_path, counts):
    for number, count in enumerate(counts):
        rows = rows_of(number * count, count, 2000)
        write_rows(tmp_path / f"{number}.parquet", rows, **({"write_batch_size": 64} if len(counts) == 1 else {}))
    limit, before, seen, peak = 6 << 20, pa.total_allocated_bytes(), [], 0
    for row in load(f"{tmp_path}/*.parquet", "parquet", limits={"buffer_bytes": limit}).shuffle(seed=0):
        seen.append(row["cls"])
        peak = max(peak, pa.total_allocated_bytes() - before)
    assert sorted(seen) == list(range(6000))
    assert peak < limit  # the files hold twice that


def test_a_window_of_values_that_has_no_room_waits_in_a_file(tmp_path, monkeypatch):
    written, real = [], Spill._write
    monkeypatch.setattr(Spill, "_write", lambda spill, data: written.append(len(data)) or real(spill, data))
    files = write_files(tmp_path, "parquet", [200], text_bytes=10_000)
    with pytest.warns(ShardSafeWarning, match="waits in a temporary file"):
        rows = list(load(files, "parquet", limits={"buffer_bytes": 1 << 20}).shuffle(seed=0))
    assert rows == list(load(files, "parquet").shuffle(seed=0))
    assert sum(written) > 1_400_000


def test_a_look_reads_one_footer_and_ranks_share_the_rest(tmp_path, monkeypatch):
    files, fetched = write_files(tmp_path, "parquet", [5, 6, 7]), []
    real = footers._fetch_footer
    monkeypatch.setattr(footers, "_fetch_footer", lambda *args: fetched.append(args[2].name) or real(*args))
    assert numbers(load(files, "parquet").take(3)) == [0, 1, 2]
    assert set(fetched) == {"train-0.parquet"}

    class Exchange(dict):
        def claim(self, name):
            return name not in self

        publish, collect = dict.__setitem__, dict.get

    exchange, ranks = Exchange(), [load(files, "parquet")._spec.node.child for _ in range(3)]
    fetched.clear()
    for source in ranks:
        with Session() as session:
            source.share_counts(session, exchange)
            assert source.counts(session).tolist() == [5, 6, 7]
    assert len(fetched) == 3


def test_the_order_of_a_shuffle_is_part_of_the_format(tmp_path):
    dataset = load(write_files(tmp_path, "parquet", [9, 5], group_rows=2), "parquet")
    assert flat(by_rank(dataset.shuffle(seed=0, buffer_size=4), 2)) == [6, 13, 7, 0, 12, 11, 1, 4, 9, 10, 5, 8, 3, 2]


def test_empty_files_give_neither_rows_nor_features(tmp_path):
    pq.write_table(pa.table({}), tmp_path / "0.parquet")  # as from an empty DataFrame
    pq.write_table(pa.table({"cls": pa.nulls(0)}), tmp_path / "1.parquet")
    write_rows(tmp_path / "2.parquet", rows_of(0, 3))
    pq.write_table(pa.table({}), tmp_path / "3.parquet")
    dataset = load(tmp_path / "*.parquet", "parquet")
    assert (len(dataset), dataset.features["cls"]) == (3, datasets.Value("int64"))
    assert sorted(numbers(dataset.shuffle(seed=0))) == [0, 1, 2]
    assert numbers(load(tmp_path / "*.parquet", "parquet", filters=[("cls", ">", 0)])) == [1, 2]
    assert list(load(tmp_path / "0.parquet", "parquet", filters=[("cls", ">", 0)])) == []


def test_columns_that_datasets_cannot_describe(tmp_path):
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"cls": [7], "tags": tags}), path := tmp_path / "map.parquet")
    with pytest.raises(ShardSafeError, match=r"map.parquet: the column 'tags' is map<.*columns="):
        load(path, "parquet")
    for options in ({"columns": ["cls"]}, {"features": datasets.Features({"cls": datasets.Value("int8")})}):
        assert list(load(path, "parquet", **options)) == [{"cls": 7}]
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), path := tmp_path / "twice.parquet")
    with pytest.raises(ShardError, match="several columns named 'a'"):
        load(path, "parquet")


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="older releases cannot store string_view")
@pytest.mark.skipif(datasets.__version__.startswith("3."), reason="it has no feature for string_view")
def test_what_a_filter_cannot_do_is_no_damage_to_skip(tmp_path):
    table = pa.table({"cls": [0, 1, 2], "text": pa.array(["a", "b", "c"], pa.string_view())})
    pq.write_table(table, path := tmp_path / "rows.parquet")
    assert list(load(path, "parquet", filters=[("cls", "==", 1)], on_error="skip")) == [{"cls": 1, "text": "b"}]
    with pytest.raises(ShardSafeError, match="it gives int64, not true or false"):
        load(path, "parquet", filters=pc.field("cls"), on_error="skip")


def test_nested_numbers_have_the_types_of_stock_in_a_format(tmp_path):
    features = {"grid": datasets.Array2D((1, 2), "float32"), "box": {"xy": compat.list_of(datasets.Value("float64"))}}
    table = {"grid": [[[1, 2]]], "box": [{"xy": [0.5, 1]}]}
    datasets.Dataset.from_dict(table, datasets.Features(features)).to_parquet(path := tmp_path / "rows.parquet")
    (row,) = load(path, "parquet").with_format("numpy")
    assert repr(row) == repr({"grid": np.float32([[1, 2]]), "box": {"xy": np.float32([0.5, 1])}})


def test_text_that_pandas_stored_mixes_with_other_text(tmp_path):
    pq.write_table(pa.table({"text": pa.array(["a"], pa.large_string())}), tmp_path / "rows.parquet")
    lines = load(write_rows(tmp_path / "rows.jsonl", [{"text": "b"}]), "json")
    both = datasets.concatenate_datasets([lines, load(tmp_path / "rows.parquet", "parquet")])
    assert (both.features["text"].dtype, list(both)) == ("large_string", [{"text": "b"}, {"text": "a"}])


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="older releases store no counts of levels")
def test_a_footer_that_contradicts_itself_does_not_abort_the_process(tmp_path):
    write_rows(tmp_path / "1.parquet", rows_of(0, 3))
    path = write_rows(tmp_path / "0.parquet", rows_of(3, 3), store_schema=False)
    optional, required = b"\x25\x02\x18\x04text", b"\x25\x00\x18\x04text"
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(ShardError, match=r"0.parquet: rows 0 to 2 .*histogram"):
        list(load(path, "parquet"))
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        assert numbers(load(tmp_path / "*.parquet", "parquet", on_error="skip")) == [0, 1, 2]
