import io
import os
import tarfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets.distributed import split_dataset_by_node
from PIL import Image
from support.shards import load, numbers, unregistered, write_shards
from support.written import loaded, members

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, compat, write


def jpeg(number, kind="jpeg"):
    buffer = io.BytesIO()
    pixels = np.random.default_rng(number).integers(0, 255, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def photos(number):
    return [(f"{number:04d}.jpg", jpeg(number)), (f"{number:04d}.cls", b"%d" % number)]


def test_rows_come_back_from_even_indexed_shards_that_stock_loads(tmp_path):
    rows = [
        {
            "caption": f"number {n}",
            "cls": n,
            "score": n / 2 if n % 2 else n,
            "tags": {"even": n % 2 == 0},
            "embedding": np.full(3, n, np.float32),
            "note": "late" if n == 9 else None,
        }
        for n in range(10)
    ]
    written = write(iter(rows), tmp_path / "out", shards=3)
    assert written.records == {"train": 10}
    assert [len(list(tarfile.open(path))) // 5 for path in written.shards] == [4, 3, 3]  # noqa: SIM115
    ours = loaded(tmp_path / "out", limits={"local_scan_bytes": 0})
    assert len(ours) == 10
    assert [row["score.json"] for row in hf_shardsafe.metadata(ours)] == [row["score"] for row in rows]
    with unregistered():
        stock = list(datasets.load_dataset(str(tmp_path / "out"), split="train", streaming=True))
    for read in (list(ours), stock):
        names = ["caption.txt", "cls", "score.json", "tags.json", "embedding.npy", "note.txt"]
        expected = [[*list(row.values())[:4], [row["cls"]] * 3, row["note"]] for row in rows]
        assert [[row[name] for name in names] for row in read] == expected
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_shard_size_decides_the_number_of_shards(tmp_path):
    written = write(({"bin": bytes(9728)} for _ in range(20)), tmp_path / "out", shard_size=50_000)
    assert len(written.shards) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_shard_size_holds_for_rows_that_are_sorted_by_size(tmp_path, order):
    sizes = ([100] * 90 + [50_000] * 10)[::order]
    written = write(({"bin": bytes(size)} for size in sizes), tmp_path / "out", shard_size=100_000)
    assert max(map(os.path.getsize, written.shards)) < 150_000
    assert [len(row["bin"]) for row in loaded(tmp_path / "out")] == sizes


def paint(row):
    row["jpg"].paste((255, 0, 0), (0, 0, 16, 16))


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds,
        lambda ds: ds.with_format("torch"),
        lambda ds: ds.filter(lambda row: row["jpg"].width).map(lambda row: {"mean": np.mean(row["jpg"])}),
        lambda ds: (row for row in ds),
    ],
)
def test_unchanged_pictures_keep_their_bytes(tmp_path, steps):
    write(steps(load(write_shards(tmp_path / "in", [3, 2], members=photos))), tmp_path / "out")
    assert members(tmp_path / "out").items() >= members(tmp_path / "in").items()


def test_media_that_no_step_reads_is_not_decoded(tmp_path):
    files = write_shards(tmp_path / "in", [3], members=lambda n: [(f"{n}.jpg", jpeg(n)[: -99 if n == 1 else None])])
    write(load(files).map(lambda row: {"cls": 0}), tmp_path / "all")
    assert members(tmp_path / "all").items() >= members(tmp_path / "in").items()
    with pytest.warns(ShardSafeWarning, match="[Ss]kipp"):
        write(load(files, on_error="skip"), tmp_path / "sound")
    assert members(tmp_path / "sound") == {"0.jpg": jpeg(0), "2.jpg": jpeg(2)}


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8"])
@pytest.mark.parametrize("steps", [lambda ds: ds, lambda ds: ds.map(lambda row: {"cls": len(row["npy"])})])
def test_arrays_keep_their_type(tmp_path, dtype, steps):
    array = (np.arange(6).reshape(2, 3) * 1.1).astype(dtype)
    write([{"npy": array}], tmp_path / "in")
    write(steps(loaded(tmp_path / "in")), tmp_path / "out")
    assert members(tmp_path / "out").items() >= members(tmp_path / "in").items()


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds,
        lambda ds: ds.map(lambda row: {"cls": 0}),
        lambda ds: ds.map(lambda row: {"n": row["jpg"].width}),
        iter,
    ],
    ids=["declared", "unread", "read", "rows"],
)
def test_a_cast_of_pictures_is_kept(tmp_path, steps, mode):
    dataset = load(write_shards(tmp_path / "in", [1], members=photos)).cast_column("jpg", datasets.Image(mode=mode))
    write(steps(dataset), tmp_path / "out")
    assert next(iter(loaded(tmp_path / "out")))["jpg"].mode == mode
    assert mode == "L" or members(tmp_path / "out")["0000.jpg"] == jpeg(0)


@pytest.mark.filterwarnings("ignore:The column")
@pytest.mark.parametrize(
    ("column", "value", "name", "kind"),
    [
        ("jpeg", Image.new("RGB", (2, 2)), "jpeg", "JPEG"),
        ("left.jpg", Image.new("RGBA", (2, 2)), "left.png", "PNG"),
        ("webp", Image.new("RGB", (2, 2)), "webp", "WEBP"),
        ("tif", Image.new("L", (2, 2)), "tif", "TIFF"),
        ("png", Image.new("F", (2, 2)), "tiff", "TIFF"),
        ("rgb", Image.new("RGB", (2, 2)), "rgb.png", "PNG"),
        ("png", jpeg(0), "jpg", "JPEG"),
        ("image", {"bytes": jpeg(0, "gif"), "path": None}, "image.gif", "GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_is_named_for_its_format(tmp_path, column, value, name, kind):
    write([{"__key__": "a", column: value}], tmp_path / "out")
    assert list(members(tmp_path / "out")) == [f"a.{name}"]
    assert next(iter(loaded(tmp_path / "out")))[name].format == kind


def test_a_picture_opened_from_memory_keeps_its_bytes(tmp_path):
    write([{"jpg": Image.open(io.BytesIO(jpeg(0)))}], tmp_path / "out")
    assert list(members(tmp_path / "out").values()) == [jpeg(0)]


@pytest.mark.parametrize("decode", [True, False])
def test_pictures_inside_dicts_become_members(tmp_path, decode):
    (tmp_path / "a.jpg").write_bytes(jpeg(0))
    turn = {"image": datasets.Image(decode=decode), "n": datasets.Value("int64")}
    features = datasets.Features({"pair": turn, "turns": [turn]})
    value = {"image": str(tmp_path / "a.jpg"), "n": 1}
    write(datasets.Dataset.from_dict({"pair": [value], "turns": [[value]]}, features=features), tmp_path / "out")
    found = {name.partition(".")[2]: data for name, data in members(tmp_path / "out").items()}
    assert found == {
        "pair.image.jpg": jpeg(0),
        "pair.n.json": b"1",
        "turns.0.image.jpg": jpeg(0),
        "turns.0.n.json": b"1",
    }


def test_splits_must_agree_on_their_classes(tmp_path):
    def labelled(*names):
        features = datasets.Features({"cls": datasets.ClassLabel(names=list(names))})
        return datasets.Dataset.from_dict({"cls": [0]}, features=features)

    with pytest.raises(ShardSafeError, match="cast it to one"):
        write({"train": labelled("cat", "dog"), "test": labelled("dog")}, tmp_path / "out")


def test_a_picture_changed_in_place_is_encoded_again(tmp_path):
    write(load(write_shards(tmp_path / "in", [1], members=photos)).map(paint), tmp_path / "out")
    assert next(iter(loaded(tmp_path / "out")))["jpg"].getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=3)


@pytest.mark.parametrize("form", ["dataset", "stream", "opened"])
def test_a_dataset_keeps_its_files_labels_and_number_types(tmp_path, form):
    paths = [tmp_path / "a.jpg", tmp_path / "b.png"]
    paths[0].write_bytes(jpeg(0))
    paths[1].write_bytes(jpeg(1, "png"))
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "vector": datasets.Sequence(datasets.Value("float32")),
    }
    columns = {"image": list(map(str, paths)), "label": [1, 0], "vector": [[0.5], [1.5, 2]]}
    table = datasets.Dataset.from_dict(columns, features=datasets.Features(features))
    rows = {
        "dataset": table,
        "stream": table.to_iterable_dataset(),
        "opened": [{"image": Image.open(p)} for p in paths],
    }
    with pytest.warns(ShardSafeWarning, match=r"'image' is read back as \['image.jpg', 'image.png'\]"):
        write(rows[form], tmp_path / "out")
    found = members(tmp_path / "out")
    assert [found["000000000.image.jpg"], found["000000001.image.png"]] == [path.read_bytes() for path in paths]
    if form != "opened":
        assert loaded(tmp_path / "out").features["label.cls"].names == ["cat", "dog"]
        assert np.load(io.BytesIO(found["000000001.vector.npy"])).dtype == np.float32


def test_a_list_of_pictures_gives_a_member_for_each(tmp_path):
    pictures = [[{"bytes": jpeg(n), "path": None} for n in range(count)] for count in (2, 0, 1)]
    table = datasets.Dataset.from_dict({"images": pictures, "cls": [0, 1, 2]})
    write(table.cast_column("images", datasets.Sequence(datasets.Image())), tmp_path / "out")
    found = {name: data for name, data in members(tmp_path / "out").items() if "images" in name}
    assert found == {
        "000000000.images.0.jpg": jpeg(0),
        "000000000.images.1.jpg": jpeg(1),
        "000000002.images.0.jpg": jpeg(0),
    }
    assert [row["images.1.jpg"] is None for row in loaded(tmp_path / "out")] == [False, True, True]


@pytest.mark.parametrize("streaming", [True, False])
def test_stock_loads_rows_that_differ(tmp_path, streaming):
    def row(n):
        mixed = {"json": {"a": n if n % 2 else "x"}} if compat.Json else {}
        return {"Caption": "a" if n else None, "png": jpeg(n, "png") if n % 2 else None, "raw": b"%d" % n, **mixed}

    write(map(row, range(7)), tmp_path / "out")
    with unregistered():
        stock = list(datasets.load_dataset(str(tmp_path / "out"), split="train", streaming=streaming))
    caption = "caption.txt" if compat.LOWER_CASE_FIELDS else "Caption.txt"
    for read in (stock, list(loaded(tmp_path / "out"))):
        found = [(one[caption], one["png"] is None, one["raw"], one.get("json")) for one in read]
        assert found == [(one["Caption"], not one["png"], one["raw"], one.get("json")) for one in map(row, range(7))]


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table])
def test_a_table_gives_its_rows(tmp_path, kind):
    write(kind({"__key__": ["a", "b"], "cls": [4, 5]}), tmp_path / "out")
    assert members(tmp_path / "out") == {"a.cls": b"4", "b.cls": b"5"}


def test_a_map_of_arrow_becomes_a_list(tmp_path):
    write(pa.table({"json": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))}), tmp_path / "out")
    assert [row["json"] for row in loaded(tmp_path / "out")] == [[{"key": "a", "value": 1}]]


@pytest.mark.skipif(not compat.Json, reason="this release of datasets has no Json")
def test_json_with_the_key_that_cards_reserve(tmp_path):
    documents = [{"_type": "photo", "width": 3}, {"parts": [{"_type": "Image"}]}]
    write([{"json": documents[0], "more": documents[1]}], tmp_path / "out")
    with unregistered():
        stock = list(datasets.load_dataset(str(tmp_path / "out"), split="train", streaming=True))
    for (row,) in (stock, loaded(tmp_path / "out")):
        assert [row["json"], row["more.json"]] == documents


def test_a_dict_gives_splits(tmp_path):
    write({"test_clean": [{"cls": 1}], "test_other": [{"cls": 2}, {"cls": 3}]}, tmp_path / "out")
    splits = hf_shardsafe.load_dataset(str(tmp_path / "out"), streaming=True)
    assert {name: numbers(split) for name, split in splits.items()} == {"test_clean": [1], "test_other": [2, 3]}


def test_nothing_appears_unless_whole_and_nothing_is_overwritten_unasked(tmp_path):
    def failing():
        yield {"cls": 5}
        raise RuntimeError("lost the GPU")

    out = tmp_path / "out"
    with pytest.raises(RuntimeError, match="GPU"):
        write(failing(), out)
    assert not list(tmp_path.iterdir())
    write([{"cls": 1}, {"cls": 2}], out, shards=2)
    with pytest.raises(ShardSafeError, match="overwrite=True"):
        write([{"cls": 3}], out)
    with pytest.raises(RuntimeError, match="GPU"):
        write(failing(), out, overwrite=True)
    write(loaded(out).map(lambda row: {"cls": row["cls"] + 10}), out, overwrite=True)
    assert numbers(loaded(out)) == [11, 12]
    (out / "thesis.tex").touch()
    with pytest.raises(ShardSafeError, match=r"thesis\.tex"):
        write([{"cls": 3}], out, overwrite=True)


def test_the_working_directory_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write([{"cls": 1}], ".")
    assert sorted(path.name for path in tmp_path.cwd().iterdir()) == [".shardsafe", "README.md", "train-000000.tar"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([], "no record"),
        ([{"a": None}], "no value"),
        ([{"__key__": "a", "cls": 1}, {"__key__": "a", "cls": 2}], "Several rows have the key 'a'"),
        ([{"cls": 1}, {"cls": 0.5}], "Record '000000001': cannot write the column 'cls'"),
        ([{"json": b"{"}], "cannot write the column 'json'"),
        ([{"x": object()}], "type object"),
        ([{"a": "x", "a.txt": "y"}], "another column"),
        ([{"Caption": "x", "caption": "y"}], "another column"),
        ([{"jpg": np.zeros((2, 2), np.uint8)}], "no such file"),
        ([{"wav": "clip.wav"}], "no such file"),
        ([{"a": "x"}, {"a": Image.new("L", (1, 1))}], "one kind"),
        ([{"a": Image.new("L", (1, 1))}, {"a": "x"}], "one kind"),
        ([{"__key__": "/data/a", "cls": 1}], "outside the folder"),
        ([{"__key__": "a/../../b", "cls": 1}], "outside the folder"),
        ([{"a/b": 1}], "rename"),
        ([{"__key__": ["a", "b"], "cls": [1, 2]}], "not batches"),
        ([{"__key__": "README", "txt": "x"}], "pass over"),
        (["a"], "dicts"),
        ([{"json": {"id": 2**64}}], "as text"),
        ([{"txt": "ж".encode("cp1251")}], "as UTF-8"),
        (pd.DataFrame({"a": [1, "x"]}), "list of dicts"),
    ],
)
def test_rows_that_would_not_come_back_are_refused(tmp_path, rows, words):
    with pytest.raises(ShardSafeError, match=words):
        write(rows, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_endless_stream_is_refused(tmp_path, uneven):
    with pytest.raises(ShardSafeError, match="without end"):
        write(load(uneven).repeat(None), tmp_path / "out")


def test_a_split_stream_is_written_without_padding(tmp_path, uneven):
    assert write(split_dataset_by_node(load(uneven), 3, 4), tmp_path / "out").records == {"train": 25}


def test_keys_that_repeat_across_shards_can_be_joined_back(tmp_path):
    files = write_shards(tmp_path / "in", [2, 2, 2], members=lambda n: [(f"{n % 2}.cls", b"%d" % n)])
    write(
        load(files).shuffle(seed=0).map(lambda row: {"twice": 2 * row["cls"]}, remove_columns="cls"), tmp_path / "out"
    )
    joined = hf_shardsafe.join(load(files), loaded(tmp_path / "out"))
    assert [(row["cls"], row["twice.json"]) for row in joined] == [(n, 2 * n) for n in range(6)]


def test_a_key_with_a_dot_is_escaped_and_can_be_joined_back(tmp_path):
    files = write_shards(tmp_path / "in", [2], members=lambda n: [(f"cat.{n}.cls", b"%d" % n)])
    dataset = load(files, key_split="last")
    with pytest.warns(ShardSafeWarning, match="cat%2E0"):
        write(({"__key__": row["__key__"], "txt": row["__key__"]} for row in dataset), tmp_path / "out")
    assert [row["txt"] for row in hf_shardsafe.join(dataset, loaded(tmp_path / "out"))] == ["cat.0", "cat.1"]
