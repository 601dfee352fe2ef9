import io
import json
import pickle
import shutil

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets.distributed import split_dataset_by_node
from PIL import Image
from support.shard_cases import npy, picture
from support.shards import load, numbers, write_shards

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, join, subset

NAMED = [n for n in reversed(range(103)) if n % 4]
FRAME = pd.DataFrame(
    {"key": [f"{n:06d}" for n in NAMED], "caption": [f'é, "{n}"' for n in NAMED], "score": [n / 4 for n in NAMED]}
)
EXPECTED = [(n, f'é, "{n}"', n / 4) if n % 4 else (n, None, None) for n in range(103)]


def added(dataset):
    return [(row["cls"], row["caption"], row["score"]) for row in dataset]


def as_kind(kind, folder):
    path = folder / f"table.{kind}"
    if kind == "parquet":
        FRAME.to_parquet(path)
    elif kind == "jsonl":
        FRAME.to_json(path, orient="records", lines=True)
    elif kind == "json":
        FRAME.to_json(path, orient="records", indent=2)
    elif kind in ("csv", "tsv", "csv.gz"):
        FRAME.to_csv(path, index=False, sep="\t" if kind == "tsv" else ",")
    else:
        return {
            "pandas": FRAME.astype({"caption": "category"}),
            "indexed": FRAME.set_index("key"),
            "integers": FRAME.astype({"key": int}),
            "arrow": pa.Table.from_pandas(FRAME),
            "datasets": datasets.Dataset.from_pandas(FRAME).shuffle(seed=0),
            "stream": datasets.Dataset.from_pandas(FRAME).to_iterable_dataset(),
        }[kind]
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "parquet",
        "jsonl",
        "json",
        "csv",
        "tsv",
        "csv.gz",
        "pandas",
        "indexed",
        "integers",
        "arrow",
        "datasets",
        "stream",
    ],
)
def test_every_kind_of_table(uneven, tmp_path, kind):
    joined = join(load(uneven), as_kind(kind, tmp_path), on="key")
    assert list(joined.features) == ["cls", "json", "__key__", "__url__", "caption", "score"]
    assert added(joined) == EXPECTED


@pytest.mark.slow
def test_inner_is_a_counted_subset_that_workers_read(uneven):
    joined = pickle.loads(pickle.dumps(join(load(uneven), FRAME, on="key", how="inner").shuffle(seed=0)))
    assert len(joined) == len(NAMED)
    assert sorted(added(hf_shardsafe.DataLoader(joined, None, num_workers=2))) == [row for row in EXPECTED if row[1]]


@pytest.mark.parametrize("index", ["auto", "off"])
def test_left_follows_any_step(uneven, index):
    dataset = load(uneven, index=index).shuffle(seed=0).filter(lambda row: row["cls"] % 5).take(30)
    assert added(join(dataset, FRAME, on="key")) == [EXPECTED[n] for n in numbers(dataset)]


@pytest.mark.slow
def test_remote_files_and_a_changed_file(uneven, hub):
    for name in ("a.parquet", "a.csv"):
        for factor in (1, 2):
            frame = FRAME.assign(score=FRAME.score * factor)
            frame.to_parquet(hub.root / name) if "parquet" in name else frame.to_csv(hub.root / name, index=False)
            for url in (f"{hub.files_url}/{name}", f"hf://datasets/{hub.repo}/{name}", hub.root / name):
                assert added(join(load(uneven), url, on="key"))[2][2] == factor / 2


def test_formats_and_undecoded_media_after_a_join(tmp_path):
    dataset = load(write_shards(tmp_path, [2], members=lambda n: [(f"{n}.png", picture(n) + b"tail")]))
    columns = {"__key__": ["1"], "mask": [{"bytes": picture(9), "path": None}], "vector": [[1.0, 2.0]]}
    joined = join(dataset, datasets.Dataset.from_dict(columns).cast_column("mask", datasets.Image()))
    first, second = joined
    assert (first["mask"], first["vector"], second["vector"]) == (None, None, [1.0, 2.0])
    assert second["mask"].tobytes() == Image.open(io.BytesIO(picture(9))).tobytes()
    assert list(joined.with_format("torch"))[1]["vector"].tolist() == [1.0, 2.0]
    assert list(joined.with_format("arrow"))[1]["png"][0]["bytes"].as_py() == picture(1) + b"tail"


@pytest.fixture(params=["table", "shards"])
def with_masks(request, tmp_path):
    """Four pictures, joined to masks and vectors. Both pictures of record 3 are broken."""

    def file(number):
        return picture(number) + b"tail" if number % 10 < 3 else picture(number)[:-30]

    def members(n):
        return [(f"{n}.mask.png", file(10 + n)), (f"{n}.npy", npy([n, 0.5]))]

    dataset = load(write_shards(tmp_path, [4], members=lambda n: [(f"{n}.png", file(n))]))
    other = load(write_shards(tmp_path / "other", [4], members=members)).decode(request.param == "shards")
    if request.param == "table":
        other = datasets.Dataset.from_list(list(other)).remove_columns("__url__")
        other = other.cast_column("mask.png", datasets.Image())
    return join(dataset, other)


def test_a_join_decodes_only_what_is_used(with_masks):
    sound = with_masks.filter(lambda row: row["npy"][0] < 3)
    assert [row["mask.png"].tobytes() for row in sound] == [
        Image.open(io.BytesIO(picture(10 + n))).tobytes() for n in range(3)
    ]
    assert list(with_masks.select_columns("npy")) == [{"npy": [n, 0.5]} for n in range(4)]
    with pytest.raises(ShardSafeError, match=r"(key|record) '3'"):
        list(with_masks.select_columns("mask.png"))


def test_joined_media_keeps_its_bytes(with_masks, tmp_path):
    stored = [picture(1) + b"tail", picture(11) + b"tail"]
    three = with_masks.take(3)
    hf_shardsafe.write(three.map(lambda row: {"cls": 0}), tmp_path / "out")
    for rows in (list(three.decode(False)), list(load(tmp_path / "out" / "*.tar").decode(False))):
        assert [rows[1][column]["bytes"] for column in ("png", "mask.png")] == stored
    table = list(three.with_format("arrow"))[1]
    assert [table[column][0]["bytes"].as_py() for column in ("png", "mask.png")] == stored
    row = list(three.with_format("torch"))[1]
    assert (row["npy"].tolist(), row["mask.png"].shape) == ([1, 0.5], row["png"].shape)
    back = three.with_format("arrow").map(lambda table: table, batched=True, features=three.features).with_format(None)
    assert isinstance(next(iter(back))["mask.png"], Image.Image)


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_other_shards_in_any_order(uneven, hub, remote):
    order = np.random.default_rng(0).permutation(NAMED).tolist()

    def members(place):
        key = f"{order[place]:06d}"
        return [(f"{key}.json", b"{}"), (f"{key}.npy", npy([order[place]] * 2)), (f"{key}.txt", key.encode())]

    files = write_shards(hub.root, [40, len(NAMED) - 40], members=members)
    other = load(f"{hub.files_url}/shard-{{000..001}}.tar" if remote else files)
    with pytest.raises(ShardSafeError, match=r"Both sides .*\['json'\]"):
        join(load(uneven), other)
    other = other.remove_columns("json")
    rows = [(row["npy"], row["txt"]) for row in join(load(uneven), other.shuffle(seed=0))]
    assert rows == [([n, n], f"{n:06d}") if n % 4 else (None, None) for n in range(103)]
    assert numbers(join(load(uneven), subset(other, ["000007", "000002"]), how="inner")) == [2, 7]
    short = other.filter(lambda row: row["npy"][0] < 4).rename_column("txt", "name")
    assert numbers(join(load(uneven), short, on="name", how="inner")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("member", "named"),
    [
        ("clip{}.bin", "clip{}.wav"),
        ("./clip{}.bin", "clip{}"),
        ("clip{}.bin", "/data/clip{}.wav"),
        ("./audio/clip{}.bin", "/data/audio/clip{}.WAV"),
        ("audio/clip{}.bin", "clip{}.wav"),
        ("clip{}.16k.dcm", "clip{}.16k.dcm"),
        ("images/{:04d}.bin", "{}"),
        ("a.b/cat%2E{}.bin", "a.b/cat.{}"),
        ("_data_a_b_clip{}.bin", "/data/a.b/clip{}.wav"),
        ("{:09d}.bin", "{}.0"),
        ("cafe\u0301{}.bin", "caf\xe9{}"),
        ("caf\xe9{}.bin", "cafe\u0301{}"),
        ("cats/cat_{}.bin", "cats\\cat.{}.jpg"),
    ],
)
def test_a_manifest_names_files(tmp_path, member, named):
    dataset = load(write_shards(tmp_path, [12], members=lambda n: [(member.format(n), b"")]))
    lines = [json.dumps({"audio_filepath": named.format(n), "text": f"words {n}"}) for n in range(12)]
    (tmp_path / "manifest.json").write_text("\n".join(lines))
    joined = join(dataset, tmp_path / "manifest.json", on="audio_filepath")
    assert [row["text"] for row in joined] == [f"words {n}" for n in range(12)]


def test_a_stream_of_unknown_features_is_joined_whole_on_every_rank(tmp_path):
    def late(row):
        return {"value": None if row["cls"] < 300 else row["cls"] / 2, **({"tag": "x"} if row["cls"] == 599 else {})}

    dataset = load(write_shards(tmp_path, [600]))
    other = split_dataset_by_node(dataset.map(late, remove_columns=["cls", "json"]), 1, 2)
    rows = [(row["value"], row["tag"]) for row in join(dataset, other)]
    assert rows == [(None if n < 300 else n / 2, "x" if n == 599 else None) for n in range(600)]


def test_other_shards_go_by_the_column_that_is_named_key(tmp_path):
    dataset = load(
        write_shards(tmp_path, [3], members=lambda n: [(f"{n}.cls", b"%d" % n), (f"{n}.txt", b"%d" % (2 - n))])
    )
    other = dataset.rename_columns({"__key__": "old", "txt": "__key__"})
    assert numbers(join(dataset.remove_columns("cls"), other)) == [2, 1, 0]


def test_a_cache_that_was_deleted_is_named(uneven, cache):
    joined = join(load(uneven), FRAME, on="key")
    shutil.rmtree(cache / "shardsafe" / "tables-v2")
    with pytest.raises(ShardSafeError, match="is gone"):
        list(joined)


def test_the_tables_of_img2dataset(tmp_path):
    files = write_shards(tmp_path, [2, 2])
    pq.write_table(pa.table({"key": ["000001", "000000"], "error": [None, None]}), tmp_path / "00000.parquet")
    pq.write_table(pa.table({"key": ["000003", "000009"], "error": ["", "404"]}), tmp_path / "00001.parquet")
    (tmp_path / "00000_stats.json").write_text("{}")
    with pytest.warns(ShardSafeWarning, match="1 of the 4 rows .* '000009'"):
        assert [row["error"] for row in join(load(files), tmp_path, on="key")] == [None, None, None, ""]


def test_repeated_keys_go_by_their_shard(tmp_path):
    dataset = load(write_shards(tmp_path, [3, 3], members=lambda n: [(f"{n % 3}.cls", b"%d" % n)]))
    frame = hf_shardsafe.metadata(dataset).to_pandas().rename(columns={"cls": "again"})[::-1]
    assert [row["again"] for row in join(dataset, frame)] == list(range(6))
    with pytest.raises(ShardSafeError, match="name several records"):
        join(dataset, frame.drop(columns="__url__")[:3])
    with pytest.raises(ShardSafeError, match="__key__ and __url__"):
        list(join(dataset.remove_columns("__url__"), frame))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ds: join(ds, FRAME), r"no column '__key__'.*'key'.*on="),
        (lambda ds: join(ds, FRAME, on="caption"), "No row"),
        (lambda ds: join(ds, FRAME, on="key", how="outer"), '"left" or "inner"'),
        (lambda ds: join(ds, FRAME.assign(cls=1), on="key"), r"Both sides .*\['cls'\]"),
        (lambda ds: list(join(ds.map(lambda row: {"score": 1}), FRAME, on="key")), r"Both sides .*\['score'\]"),
        (lambda ds: join(ds, pd.concat([FRAME, FRAME[:1]]), on="key"), "repeat a key, such as '000102'"),
        (lambda ds: join(ds, FRAME[["key"]], on="key"), "no column to add"),
        (lambda ds: list(join(ds.map(lambda row: {"__key__": "x"}), FRAME, on="key")), "as stored"),
        (lambda ds: join(ds, ds.repeat(None)), "without end"),
        (lambda ds: join(ds, "missing.csv"), "missing.csv"),
    ],
)
def test_mistakes(uneven, call, words):
    with pytest.raises(ShardSafeError, match=words):
        call(load(uneven))
