"""A field is decoded when it is first needed, and never if it is not."""

import copy
import json
import pickle
from itertools import islice

import datasets
import pytest
from datasets import Value, concatenate_datasets, interleave_datasets
from PIL import Image
from support.shard_cases import picture
from support.shards import by_rank, flat, load, numbers, through_json, write_shards

from hf_shardsafe import DataLoader, ShardError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.decode import images
from hf_shardsafe.storage.shard import traffic

quiet = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
both_sources = pytest.mark.parametrize("index", ["auto", "off"])


def photos(tmp_path, broken=(), count=40):
    def members(n):
        image = picture(n, "JPEG")[:-40] if n in broken else picture(n, "JPEG")
        return [(f"{n}.cls", b"%d" % n), (f"{n}.jpg", image), (f"{n}.json", json.dumps({"n": n}).encode())]

    return write_shards(tmp_path, [count // 2] * 2, members=members)


@pytest.fixture
def decoded(monkeypatch):
    calls, real = [], images.decode_image
    monkeypatch.setattr(images, "decode_image", lambda *args: calls.append(args) or real(*args))
    return calls


def tenth(row):
    return row["json"]["n"] % 10 == 0


async def tenth_later(row):
    return tenth(row)


async def marked_later(row):
    return {"mark": 1}


FILTERS = {
    "plain": lambda ds: ds.filter(tenth),
    "input_columns": lambda ds: ds.filter(lambda meta: meta["n"] % 10 == 0, input_columns="json"),
    "batched": lambda ds: ds.filter(lambda b: [n % 10 == 0 for n in b["cls"]], batched=True, batch_size=7),
    "async": lambda ds: ds.filter(tenth_later),
    "after a map": lambda ds: ds.map(lambda row: {"mark": 1}).filter(tenth),
    "after a map in place": lambda ds: ds.map(lambda row: row.update(mark=1) or row).filter(tenth),
    "after an async map": lambda ds: ds.map(marked_later).filter(tenth),
    "after a rename": lambda ds: ds.rename_column("jpg", "x").filter(tenth).rename_column("x", "jpg"),
    "after a cast": lambda ds: ds.map().cast_column("jpg", datasets.Image(mode="L")).filter(tenth),
    "after a repeat": lambda ds: ds.repeat(None).filter(tenth).take(4),
    "after a mix": lambda ds: interleave_datasets([ds.take(20), ds.skip(20)], stopping_strategy="all_exhausted").filter(
        tenth
    ),
    "shuffled": lambda ds: ds.filter(tenth).shuffle(seed=0),
    "twice": lambda ds: ds.filter(lambda row: row["cls"] % 2 == 0).filter(tenth),
    "then looked at": lambda ds: (
        ds.filter(tenth).filter(lambda row: row["jpg"].width).map(lambda r: {"w": r["jpg"].width})
    ),
}


@pytest.mark.slow
@both_sources
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("step", FILTERS)
def test_a_filter_decodes_only_the_images_that_it_keeps(tmp_path, decoded, step, on_error, index):
    if (step, on_error) == ("after a mix", "skip"):
        pytest.skip("take() counts sound records, so it must decode them")
    rows = list(FILTERS[step](load(photos(tmp_path, broken={7}), on_error=on_error, index=index)))
    assert sorted(numbers(rows)) == [0, 10, 20, 30]
    assert all(type(row) is dict and isinstance(row["jpg"], Image.Image) for row in rows)
    assert len(decoded) == 4


def test_a_filter_after_a_batched_map_or_under_a_format_is_lazy_too(tmp_path, decoded):
    dataset = load(photos(tmp_path, broken={7}))
    doubled = dataset.map(lambda batch: {"twice": [2 * n for n in batch["cls"]]}, batched=True, batch_size=6)
    assert [(row["twice"], row["jpg"].format) for row in doubled.filter(tenth)] == [
        (n, "JPEG") for n in (0, 20, 40, 60)
    ]
    tensors = dataset.with_format("torch").filter(lambda row: row["cls"].item() % 10 == 0 and row["jpg"].ndim == 3)
    assert [row["jpg"].shape[0] for row in tensors] == [3] * 4
    assert len(decoded) == 8


REMOVALS = {
    "remove": lambda ds: ds.remove_columns("jpg"),
    "remove in a map": lambda ds: ds.map(lambda row: row, remove_columns="jpg"),
    "remove in a batched map": lambda ds: ds.map(lambda batch: batch, batched=True, remove_columns="jpg"),
    "remove after a map": lambda ds: ds.map(lambda row: {"n": row["cls"]}).remove_columns("jpg"),
    "select after a filter": lambda ds: ds.filter(lambda row: True).select_columns("cls"),
    "remove before a batch": lambda ds: ds.map().remove_columns("jpg").batch(1).map(lambda b: {"cls": b["cls"][0]}),
}


@pytest.mark.parametrize("step", REMOVALS)
def test_a_removed_column_is_never_decoded(tmp_path, decoded, step):
    rows = list(REMOVALS[step](load(photos(tmp_path, broken={7}))))
    assert (numbers(rows), decoded) == (list(range(40)), [])
    assert all(type(row) is dict and "jpg" not in row for row in rows)


UNREAD = {
    "remove": (0.1, lambda ds: ds.remove_columns("bin")),
    "rename": (0.1, lambda ds: ds.rename_columns({"bin": "json", "json": "bin"}).select_columns(["cls", "bin"])),
    "batch": (0.1, lambda ds: ds.batch(1).remove_columns("bin").map(lambda batch: {"cls": batch["cls"][0]})),
    "input_columns": (0.1, lambda ds: ds.map(lambda n: {"m": n}, input_columns="cls", remove_columns="bin")),
    "a filter that keeps all": (0.1, lambda ds: ds.filter(lambda row: row["cls"] >= 0).select_columns("cls")),
    "a filter that keeps a tenth": (0.25, lambda ds: ds.filter(tenth)),
}


@pytest.mark.slow
@pytest.mark.parametrize("step", UNREAD)
def test_bytes_that_no_step_uses_are_not_fetched(hub, step):
    main(["index", write_shards(hub.root, [60], payload=1 << 20)])
    share, apply = UNREAD[step]
    dataset = apply(load(f"{hub.files_url}/shard-000.tar"))
    before = traffic.total
    rows = list(dataset)
    assert traffic.total - before < share * (60 << 20)
    assert numbers(rows) == list(range(0, 60, 10 if "tenth" in step else 1))
    assert all(len(row["bin"]) == 1 << 20 for row in rows if "tenth" in step)


def test_a_function_sees_an_ordinary_dict_however_it_reads(tmp_path):
    readers = [
        lambda row: row.get("jpg"),
        lambda row: row.pop("jpg"),
        lambda row: row.setdefault("jpg"),
        lambda row: dict(row)["jpg"],
        lambda row: {**row}["jpg"],
        lambda row: (lambda **values: values["jpg"])(**row),
        lambda row: dict(row.items())["jpg"],
        lambda row: list(row.values())[list(row).index("jpg")],
        lambda row: dict(row.popitem() for _ in range(len(row)))["jpg"],
        lambda row: row.copy()["jpg"],
        lambda row: (row | {"a": 1})["jpg"],
        lambda row: ({"a": 1} | row)["jpg"],
        lambda row: copy.deepcopy(row)["jpg"],
        lambda row: pickle.loads(pickle.dumps(row))["jpg"],
    ]
    dataset = load(photos(tmp_path)).take(1)
    (plain,) = dataset
    for read in readers:
        (row,) = dataset.map(lambda row, read=read: {"seen": read(row).tobytes()})
        assert row["seen"] == plain["jpg"].tobytes()
    assert list(dataset.filter(lambda row: isinstance(row, dict) and row == plain and "Pending" not in repr(row)))


def test_a_change_in_place_is_kept_and_an_untouched_image_keeps_its_bytes(tmp_path):
    dataset = load(photos(tmp_path)).take(1)
    assert next(iter(dataset.map(lambda row: row["jpg"].thumbnail((2, 2)))))["jpg"].width == 2
    (row,) = dataset.filter(tenth).cast_column("jpg", datasets.Image(decode=False))
    assert row["jpg"] == {"bytes": picture(0, "JPEG"), "path": "0.jpg"}
    assert next(iter(dataset.map().cast_column("jpg", Value("binary"))))["jpg"] == picture(0, "JPEG")


def wrapping(row):
    try:
        return {"width": row["jpg"].width}
    except ValueError as error:
        raise RuntimeError("no picture") from error


LATE_FAILURES = {
    "at the consumer": lambda ds: ds.filter(lambda row: True),
    "in a filter": lambda ds: ds.filter(lambda row: row["jpg"].width),
    "in a batched filter": lambda ds: ds.filter(lambda b: [i.width for i in b["jpg"]], batched=True, batch_size=6),
    "in a map": lambda ds: ds.map(lambda row: {"width": row["jpg"].width}),
    "in a batched map": lambda ds: ds.map(lambda b: {"w": [i.width for i in b["jpg"]]}, batched=True, batch_size=6),
    "after an async map": lambda ds: ds.map(marked_later),
    "with threads": lambda ds: ds.decode(num_threads=2).filter(lambda row: True),
    "after decode": lambda ds: ds.decode(False).filter(lambda row: True).decode(),
    "after a cast": lambda ds: ds.decode(False).rename_column("jpg", "x").cast_column("x", datasets.Image()),
}


@pytest.mark.slow
@both_sources
@pytest.mark.parametrize("step", LATE_FAILURES)
def test_a_late_failure_is_named_or_skipped(tmp_path, step, index):
    pattern, apply = photos(tmp_path, broken={7, 25}), LATE_FAILURES[step]
    with pytest.raises(ShardError, match=r"shard-000\.tar, record '7'"):
        list(apply(load(pattern, index=index)))
    with pytest.warns(ShardSafeWarning) as caught:
        assert numbers(apply(load(pattern, index=index, on_error="skip"))) == [n for n in range(40) if n not in (7, 25)]
    assert "Skipped 2 of 40 records" in str(caught[-1].message)


@quiet
@both_sources
def test_counting_steps_count_only_sound_records(tmp_path, index):
    dataset = load(photos(tmp_path, broken={2, 3, 8}), index=index, on_error="skip", remainder="keep")
    sound = [n for n in range(40) if n not in (2, 3, 8)]
    for even in (
        dataset.filter(lambda row: row["cls"] % 2 == 0),
        dataset.map(wrapping).filter(lambda r: r["cls"] % 2 == 0),
    ):
        assert numbers(even.take(5)) == [0, 4, 6, 10, 12]
        assert numbers(even.skip(5).remove_columns("jpg")) == list(range(14, 40, 2))
    assert [batch["cls"] for batch in dataset.map().batch(3)][:2] == [[0, 1, 4], [5, 6, 7]]
    assert numbers(dataset.filter(lambda row, index: index < 4, with_indices=True)) == sound[:4]
    assert sorted(flat(by_rank(concatenate_datasets([dataset.map(wrapping)]), 3))) == sound


@pytest.mark.slow
@quiet
@both_sources
def test_a_resume_among_late_failures_is_exact(tmp_path, index):
    pattern = photos(tmp_path, broken={4, 5, 20})

    def make():
        dataset = load(pattern, index=index, on_error="skip").shuffle(seed=0)
        return dataset.filter(lambda batch: [n % 3 > 0 for n in batch["cls"]], batched=True, batch_size=8)

    expected = numbers(make())
    for stop in range(0, len(expected), 3):
        before, after = make(), make()
        seen = numbers(islice(iter(before), stop))
        after.load_state_dict(through_json(before.state_dict()))
        assert seen + numbers(after) == expected


def kinds(rows):
    return [(type(row) is dict, isinstance(row["jpg"], Image.Image)) for row in rows]


def test_a_collate_function_gets_plain_decoded_rows(tmp_path):
    loader = DataLoader(load(photos(tmp_path)).filter(tenth), batch_size=2, num_workers=2, collate_fn=kinds, timeout=60)
    assert flat(loader) == [(True, True)] * 4


def test_decode_size_reaches_every_place_that_decodes(tmp_path):
    pattern = photos(tmp_path)
    dataset = load(pattern, decode_size=1).take(1)
    full = next(iter(load(pattern)))["jpg"].width
    late = dataset.decode(False).filter(tenth).decode()
    unpacked = dataset.with_format("arrow").filter(lambda table: [True], batched=True).with_format(None)
    for one in (dataset, dataset.map(), late, unpacked):
        assert next(iter(one))["jpg"].width < full
