"""On clean data, the stock builder is the oracle."""

import gzip
import io
import json
import threading
import wave
from itertools import islice

import datasets
import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Features, Value, concatenate_datasets, interleave_datasets
from PIL import Image
from support.shard_cases import npy, pack, picture
from support.shards import change_unnoticed, load, numbers, stock, unregistered, write_shards
from webdataset import tenbin

from hf_shardsafe import compat
from hf_shardsafe.decode import images


def plain(value):
    if isinstance(value, Image.Image):
        return "image", value.size, value.tobytes()
    if isinstance(value, pa.Table):
        return "table", plain(value.to_pydict())
    if isinstance(value, pd.DataFrame):
        return "frame", plain(value.to_dict("list"))
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def saved(write, value):
    out = io.BytesIO()
    write(out, value)
    return out.getvalue()


def sound(out, frames):
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2 * frames))


def encoded_cbor(value):
    import cbor2

    return cbor2.dumps(value)


MEMBERS = {
    "txt": lambda i: f"caption é {i}".encode(),
    "cls": lambda i: b"%d" % i,
    "json": lambda i: json.dumps({"a": i, "b": [0.5, 1.5], "c": {"d": "x", "e": None}, "f": [{"g": True}]}).encode(),
    "png": picture,
    "left.jpg": lambda i: picture(i, "JPEG"),
    "JPEG": lambda i: picture(i, "JPEG"),
    "npy": lambda i: npy(np.arange(i + 1, dtype="int32")),
    "matrix.npy": lambda i: npy(np.full((2, 3), i, "float32")),
    "npz": lambda i: saved(lambda out, v: np.savez(out, **v), {"x": np.arange(3) + i}),
    "pth": lambda i: saved(lambda out, v: torch.save(v, out), {"w": torch.ones(2) * i}),
    "ten": lambda i: bytes(tenbin.encode_buffer([np.arange(3, dtype="int32") + i])),
    "mp": lambda i: msgpack.packb({"a": [i, 2], "b": b"raw"}),
    "cbor": lambda i: encoded_cbor({"a": i}),
    "txt.gz": lambda i: gzip.compress(b"squeezed %d" % i),
    "json.gz": lambda i: gzip.compress(b'{"a": %d}' % i),
    "bin": lambda i: bytes([i]) * 3,
}


def shard_of(tmp_path, fields, count=7):
    members = [(f"dir/{i}.{field}", make(i)) for i in range(count) for field, make in fields.items()]
    (tmp_path / "data.tar").write_bytes(pack(members))
    return str(tmp_path / "data.tar")


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("field", MEMBERS)
def test_rows_and_features(tmp_path, field, streaming):
    path = shard_of(tmp_path, {field: MEMBERS[field]})
    ours, theirs = load(path, streaming=streaming), stock(path, streaming)
    assert type(ours) is not type(theirs) or ours.cache_files != theirs.cache_files
    assert list(ours.features.items()) == list(theirs.features.items())
    assert plain(list(ours)) == plain(list(theirs))


@pytest.mark.parametrize("field", ["wav", "mp4", "glb"])
def test_other_media_columns(tmp_path, field):
    path = shard_of(tmp_path, {field: lambda i: saved(sound, i + 1)})
    ours, theirs = load(path), stock(path)
    assert ours.features == theirs.features
    expected = [saved(sound, i + 1) for i in range(7)]
    if field in compat.MEDIA_BY_EXTENSION:
        expected = [{"bytes": data, "path": f"dir/{i}.{field}"} for i, data in enumerate(expected)]
        assert load(path, streaming=False).data[field].to_pylist() == expected
    assert [row[field] for row in ours.decode(False)] == expected


@pytest.mark.parametrize("streaming", [True, False])
def test_given_features_select_and_convert(tmp_path, streaming):
    path = shard_of(tmp_path, {field: MEMBERS[field] for field in ("cls", "json", "png", "txt", "matrix.npy")})
    features = Features(
        {
            "cls": datasets.ClassLabel(num_classes=7),
            "json": {"a": Value("float64"), "absent": Value("string")},
            "png": datasets.Image(mode="L"),
            "matrix.npy": datasets.Array2D((2, 3), "float32"),
            "nowhere": Value("int32"),
        }
    )
    ours = load(path, streaming=streaming, features=features)
    # The stock builder of datasets 3 can only select columns when it is not streaming.
    theirs = stock(path, streaming and not compat.LOWER_CASE_FIELDS, features=features)
    assert ours.features == theirs.features == features
    assert plain(list(ours)) == plain(list(theirs))


async def doubled_later(row):
    return {"twice": 2 * row["cls"]}


async def odd_later(row):
    return row["cls"] % 2


def twice_each(batch):
    return {"cls": [n for n in batch["cls"] for _ in range(2)]}


ALL = ["cls", "txt", "png", "npy", "__key__", "__url__"]
STEPS = {
    "map": lambda ds: ds.map(lambda row: {"size": row["png"].size[0]}),
    "map in place": lambda ds: ds.map(lambda row: row.update(cls=1) or row, remove_columns="txt"),
    "map indices": lambda ds: ds.map(lambda c, i, by: {"i": (c + i) * by}, True, "cls", fn_kwargs={"by": 3}),
    "map batched": lambda ds: ds.map(twice_each, batched=True, batch_size=3, remove_columns=ALL),
    "map drop last": lambda ds: ds.map(lambda b, i: {"i": i}, True, batched=True, batch_size=3, drop_last_batch=True),
    "map async": lambda ds: ds.map(doubled_later),
    "map features": lambda ds: ds.map(remove_columns=ALL[1:], features=Features({"cls": Value("int64")})),
    "filter": lambda ds: ds.filter(lambda row: row["cls"] % 2),
    "filter indices": lambda ds: ds.filter(lambda row, i: i > 2, with_indices=True),
    "filter batched": lambda ds: ds.filter(lambda b: [n > 2 for n in b["cls"]], batched=True, batch_size=2),
    "filter async": lambda ds: ds.filter(odd_later),
    "filter take skip": lambda ds: ds.filter(lambda row: row["cls"] != 2).skip(2).take(3),
    "batch": lambda ds: ds.batch(3),
    "batch drop last": lambda ds: ds.batch(3, drop_last_batch=True),
    "take skip": lambda ds: ds.skip(2).take(3),
    "past the end": lambda ds: ds.take(70).skip(6),
    "repeat": lambda ds: ds.take(2).repeat(3),
    "repeat for ever": lambda ds: ds.repeat(None).take(16),
    "cast_column": lambda ds: ds.cast_column("png", datasets.Image(decode=False)).cast_column("cls", Value("string")),
    "decode off": lambda ds: ds.decode(False),
    "decode threads": lambda ds: ds.decode(False).decode(num_threads=2),
    "rename": lambda ds: ds.rename_column("png", "image").rename_columns({"cls": "label"}),
    "rename then cast": lambda ds: ds.rename_column("png", "image").cast_column("image", datasets.Image(mode="L")),
    "remove": lambda ds: ds.remove_columns(["txt", "npy"]),
    "select": lambda ds: ds.select_columns(["txt", "cls"]),
    "select after map": lambda ds: ds.map(lambda row: {"x": 1}).select_columns("x"),
    "add": lambda ds: ds.add_column("extra", list("abcdefg")),
    "torch": lambda ds: ds.with_format("torch"),
    "numpy": lambda ds: ds.with_format("numpy"),
    "torch map": lambda ds: ds.with_format("torch").map(lambda row: {"sum": row["npy"].sum(), "one": [1]}),
    "torch filter": lambda ds: ds.with_format("torch").filter(lambda row: row["npy"].numel() > 3),
    "torch batch": lambda ds: ds.select_columns(["cls", "png"]).with_format("torch").batch(2),
    "format off": lambda ds: ds.with_format("torch").with_format(None),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_methods_give_stock_rows(tmp_path, step):
    path = shard_of(tmp_path, {field: MEMBERS[field] for field in ALL[:4]})
    ours, theirs = STEPS[step](load(path)), STEPS[step](stock(path))
    assert ours.features == theirs.features
    if step == "torch filter" and compat.LOWER_CASE_FIELDS:  # datasets 3 cannot run this one
        assert [int(row["cls"]) for row in ours] == [3, 4, 5, 6]
        return
    expected = list(theirs)
    if step.startswith(("filter", "decode threads")):  # before version 5, stock can leave images encoded here
        for row in expected:
            row["png"] = datasets.Image().decode_example(row["png"]) if isinstance(row["png"], dict) else row["png"]
    assert plain(list(ours)) == plain(expected)


def test_table_formats(tmp_path):
    dataset = load(shard_of(tmp_path, {field: MEMBERS[field] for field in ALL[:4]}))
    tables = list(dataset.with_format("arrow").iter(4))
    assert [table.schema for table in tables] == [dataset.features.arrow_schema] * 2
    assert pa.concat_tables(tables)["png"][6].as_py() == {"bytes": picture(6), "path": "dir/6.png"}
    frames = dataset.select_columns("cls").with_format("pandas")
    frames = frames.map(lambda frame: frame.assign(more=frame.cls + 1), batched=True, batch_size=3)
    frames = frames.filter(lambda frame: frame.more > 5, batched=True)
    assert [frame.to_dict("records") for frame in frames] == [[{"cls": 5, "more": 6}], [{"cls": 6, "more": 7}]]
    assert [batch["cls"] for batch in dataset.iter(3, drop_last_batch=True)] == [[0, 1, 2], [3, 4, 5]]


def everything(batch):
    return [True] * len(batch["cls"])


UNDER_A_FORMAT = {
    "batch": lambda ds: ds.batch(2),
    "batch uncounted": lambda ds: ds.repeat(None).batch(2).take(3),
    "rename": lambda ds: ds.rename_column("cls", "label"),
    "remove": lambda ds: ds.remove_columns("cls"),
    "batch by column": lambda ds: ds.batch(by_column="cls"),
    "batch filter": lambda ds: ds.batch(2).filter(everything, batched=True),
    "filter": lambda ds: ds.filter(everything, batched=True),
    "concatenate": lambda ds: concatenate_datasets([ds.filter(everything, batched=True), ds]),
    "map": lambda ds: ds.map(lambda given: given, features=ds.features),
    "map cast": lambda ds: ds.map(lambda given: given, features=ds.features).cast_column("cls", Value("int32")),
    "map batched": lambda ds: ds.map(lambda given: given, batched=True, features=ds.features),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", UNDER_A_FORMAT)
def test_a_format_that_is_taken_off_leaves_no_trace(tmp_path, step):
    mixed = {"json": lambda i: json.dumps({"a": "text" if i % 2 else i}).encode()} if compat.Json else {}
    dataset = load(shard_of(tmp_path, {field: MEMBERS[field] for field in ("cls", "left.jpg", "npy")} | mixed))
    apply = UNDER_A_FORMAT[step]
    expected = list(apply(dataset))
    for name in ("arrow",) if "map" in step else ("arrow", "numpy"):
        rows = list(apply(dataset.with_format(name)).with_format(None))
        assert plain(rows) == plain(expected)
        assert list(map(type, rows[0].values())) == list(map(type, expected[0].values()))
    table = next(iter(apply(dataset.with_format("arrow"))))
    first = {
        name: values[0] if "batch" in step.split()[:1] else values for name, values in table.to_pylist()[0].items()
    }
    assert first["left.jpg"]["bytes"] == picture(0, "JPEG")
    assert first.get("json") == next(iter(dataset.with_format("arrow"))).to_pylist()[0].get("json")


@pytest.mark.skipif(not compat.Json, reason="needs the Json feature")
@pytest.mark.parametrize("name", ["arrow", "pandas"])
def test_a_table_function_gives_mixed_values_back_as_they_were(tmp_path, name):
    values = [{"a": value} for value in ("12", 3, "x", [1], "true")]
    dataset = load(shard_of(tmp_path, {"json": lambda i: json.dumps(values[i]).encode()}, 5))
    mapped = dataset.with_format(name).map(lambda table: table, features=dataset.features)
    assert [row["json"] for row in mapped.with_format(None)] == values


def test_an_error_in_the_next_row_of_an_interleave_loses_none(uneven):
    failures = [OSError("once")]

    def flaky(row):
        if row["cls"] == 3 and failures:
            raise failures.pop()
        return True

    dataset = load(uneven)
    mixed, seen = interleave_datasets([dataset.take(5).filter(flaky), dataset.skip(50)]), []
    with pytest.raises(OSError, match="once"):
        seen.extend(row["cls"] for row in mixed)
    mixed.load_state_dict(mixed.state_dict())
    assert seen + numbers(mixed) == [0, 50, 1, 51, 2, 52, 3, 53, 4]


def test_decoding_threads_give_the_rows_before_a_failed_read(tmp_path):
    pattern, shard = write_shards(tmp_path, [60]), tmp_path / "shard-000.tar"
    dataset, seen = load(pattern), {0: [], 8: []}
    change_unnoticed(shard, lambda blob: blob[: 2048 * 50] + b"X" + blob[2048 * 50 + 1 :])
    for threads, rows in seen.items():
        with pytest.raises(ValueError, match="corrupt"):
            rows.extend(row["cls"] for row in dataset.decode(num_threads=threads))
    assert seen[0] == seen[8] == list(range(49))


def test_decoding_threads_work_at_once_and_keep_the_position(tmp_path, monkeypatch):
    dataset = load(shard_of(tmp_path, {field: MEMBERS[field] for field in ("cls", "png")}, 12))
    together, real = threading.Barrier(3, timeout=30), images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *a, **k: (together.wait(), real(*a, **k))[1])
    threaded = dataset.decode(num_threads=3)
    rows = iter(threaded)
    assert numbers(islice(rows, 6)) == list(range(6))
    saved = threaded.state_dict()
    assert numbers(rows) == list(range(6, 12))
    threaded.load_state_dict(saved)
    assert numbers(threaded) == list(range(6, 12))


def test_decoding_threads_report_and_skip_damage(tmp_path):
    path = shard_of(tmp_path, {"cls": MEMBERS["cls"], "png": lambda i: b"junk" if i == 4 else picture(i)})
    with pytest.raises(ValueError, match=r"dir/4\.png"):
        list(load(path).decode(num_threads=3))
    with pytest.warns(UserWarning, match="Skipped"):
        assert numbers(load(path, on_error="skip").decode(num_threads=3)) == [0, 1, 2, 3, 5, 6]


@pytest.mark.skipif(not hasattr(datasets.IterableDataset, "to_parquet"), reason="needs datasets 4")
def test_exports_and_columns(uneven, tmp_path):
    dataset = load(uneven)
    dataset.to_parquet(str(tmp_path / "out.parquet"))
    assert pd.read_parquet(tmp_path / "out.parquet").cls.tolist() == list(dataset["cls"]) == list(range(103))
    assert dataset.to_list() == list(dataset)


def test_batch_by_column(uneven):
    dataset = load(uneven).take(7).map(lambda row: {"group": row["cls"] // 3})
    assert [row["cls"] for row in dataset.batch(by_column="group")] == [[0, 1, 2], [3, 4, 5], [6]]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
@pytest.mark.parametrize("counts", [(3, 4, 5), (5, 3, 5), (4, 4)])
def test_interleave_and_concatenate(tmp_path, counts, strategy):
    files = [write_shards(tmp_path / str(i), [count], first=100 * i) for i, count in enumerate(counts)]
    with unregistered():
        turns = numbers(interleave_datasets(list(map(stock, files)), stopping_strategy=strategy))
        joined = numbers(concatenate_datasets(list(map(stock, files))))
    mixed = interleave_datasets(list(map(load, files)), stopping_strategy=strategy)
    assert (numbers(mixed), len(mixed)) == (turns, len(turns))
    uncounted = [load(pattern, index="off") for pattern in files]
    for stop in range(len(turns) + 1):
        before, after = (interleave_datasets(uncounted, stopping_strategy=strategy) for _ in range(2))
        seen = numbers(islice(rows := iter(before), stop))
        after.load_state_dict(before.state_dict())
        assert seen + numbers(after) == seen + numbers(rows) == turns
    assert numbers(concatenate_datasets(list(map(load, files)))) == joined


def test_combining_with_other_formats_and_columns(uneven, tmp_path):
    ours = load(uneven).select_columns("cls").take(3)
    other = datasets.Dataset.from_dict({"cls": [7, 8, 9]}).to_iterable_dataset()
    assert numbers(interleave_datasets([ours, other], stopping_strategy="all_exhausted")) == [0, 7, 1, 8, 2, 9]
    assert sorted(numbers(concatenate_datasets([other, ours]).shuffle(seed=0))) == [0, 1, 2, 7, 8, 9]
    with pytest.warns(UserWarning, match="axis=1.* gives a stock dataset"):
        beside = concatenate_datasets([ours, ours.rename_column("cls", "again")], axis=1)
    assert list(beside) == [{"cls": n, "again": n} for n in range(3)]
    texts = load(shard_of(tmp_path, {"txt": MEMBERS["txt"]}, 1)).select_columns("txt")
    assert list(concatenate_datasets([ours.take(1), texts])) == [
        {"cls": 0, "txt": None},
        {"cls": None, "txt": "caption é 0"},
    ]
