"""A row reaches the record that it names, or there is an error."""

import shutil

import datasets
import pandas as pd
import pytest
from support.shard_cases import pack
from support.shards import load, numbers

import hf_shardsafe
from hf_shardsafe import ShardSafeError, ShardSafeWarning, join, metadata, subset


def shard(path, keys, first=0, field="cls"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack([(f"{key}.{field}", b"%d" % n) for n, key in enumerate(keys, first)]))
    return load(path, key_split="last")


def taken(dataset, names):
    """For each record, the name of the row that it took."""
    return [row["v"] for row in join(dataset, [{"__key__": name, "v": str(name)} for name in names])]


def labels(dataset):
    return metadata(dataset).rename_column("cls", "v")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("train-0.tar", "validation-0.tar"), ("train/0.tar", "val/0.tar"), ("cats/0.tar", "dogs/0.tar")],
)
def test_the_table_of_other_shards_is_refused(tmp_path, ours, theirs):
    dataset, table = shard(tmp_path / ours, "abc"), labels(shard(tmp_path / theirs, "ab", first=5))
    for call in (join, subset):
        with pytest.raises(ShardSafeError, match=rf"{theirs}.*{ours}.*drop the column __url__"):
            call(dataset, table)
    assert [row["v"] for row in join(dataset, table.remove_columns("__url__"))] == [5, 6, None]


@pytest.mark.parametrize(
    ("named", "chosen"),
    [
        (["0.tar"], [0]),
        (["./train/0.tar"], [0]),
        (["/gone/0.tar"], [0]),
        (["s3://bucket/train/0.tar?signature=1"], [0]),
        (["hf://datasets/a/b@main/0.tar"], [0]),
        (["/gone/val2017/0.tar"], None),
        (["cats/0.tar"], None),
        (["/gone/1.tar"], None),
        (["/gone/cats/0.tar", "/gone/dogs/0.tar"], None),
        (["/gone/extra/0.tar", "/gone/train/0.tar"], [1]),
    ],
)
@pytest.mark.filterwarnings("ignore:1 of the 2 rows")
def test_which_urls_name_a_shard(tmp_path, named, chosen):
    dataset, table = shard(tmp_path / "train" / "0.tar", "ab"), {"__key__": ["a", "b"][: len(named)], "__url__": named}
    if chosen:
        assert numbers(subset(dataset, table)) == chosen
    else:
        with pytest.raises(ShardSafeError, match="belong to other shards"):
            subset(dataset, table)


def test_a_copy_takes_the_table_of_its_original(tmp_path):
    table = labels(shard(tmp_path / "old" / "0.tar", "ab"))
    copy = load(shutil.copytree(tmp_path / "old", tmp_path / "new") / "0.tar")
    assert [row["v"] for row in join(copy, table)] == [0, 1]


def test_another_folder_of_the_same_server_is_no_copy(hub):
    shard(hub.root / "cats" / "0.tar", "ab")
    with pytest.raises(ShardSafeError, match="belong to other shards"):
        subset(load(f"{hub.files_url}/cats/0.tar"), {"__key__": ["a"], "__url__": [f"{hub.files_url}/dogs/0.tar"]})


@pytest.mark.parametrize("step", [lambda ds: ds, lambda ds: ds.filter(bool)])
def test_a_stream_may_have_shards_of_its_own_but_not_of_another_split(tmp_path, step):
    train = shard(tmp_path / "images" / "train-0.tar", "ab")
    captions = step(shard(tmp_path / "captions" / "0.tar", "ba", field="txt"))
    assert [row["txt"] for row in join(train, captions)] == ["1", "0"]
    other = step(shard(tmp_path / "images" / "val-0.tar", "ba", field="txt"))
    with pytest.raises(ShardSafeError, match="belong to other shards"):
        join(train, other)
    assert [row["txt"] for row in join(train, other.remove_columns("__url__"))] == ["1", "0"]


def test_paired_shards_whose_keys_repeat(tmp_path):
    for number in range(2):
        shard(tmp_path / "images" / f"{number}.tar", "ab", first=2 * number)
        shard(tmp_path / "captions" / f"{number}.tar", "ab", first=2 * number, field="txt")
    images, captions = load(tmp_path / "images" / "*.tar"), load(tmp_path / "captions" / "*.tar")
    table = metadata(captions).map(lambda row: {"__url__": row["__url__"].rpartition("/")[2]})
    for other in (captions, table):
        assert [row["txt"] for row in join(images, other)] == list("0123")


def test_a_key_after_its_shard_stays_with_that_shard(tmp_path):
    with pytest.warns(ShardSafeWarning, match="'1.tar/b'"):
        assert taken(shard(tmp_path / "0.tar", "ab"), ["0.tar/a", "1.tar/b"]) == ["0.tar/a", None]


@pytest.mark.parametrize(
    ("stored", "names", "expected"),
    [
        (["a", "b", "c", "a.v2"], ["a.v2", "b.v2", "c.v2"], [None, None, None, "a.v2"]),
        (["a", "b", "a.jpg"], ["a.jpg", "b.jpg"], [None, "b.jpg", "a.jpg"]),
        (["train/1", "train/2"], ["train/1.jpg", "val/2.jpg"], ["train/1.jpg", None]),
        (["train/1", "train/2"], ["/d/train/1.jpg", "/d/val/2.jpg"], ["/d/train/1.jpg", None]),
        (["1", "2"], ["1.jpg", "val/2.jpg"], ["1.jpg", None]),
        (["0001", "0002", "0003"], ["0001", 2, "003"], ["0001", "2", None]),
        (["12", "7"], ["12.5", "7.0"], [None, "7.0"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.* name no record")
def test_a_respelling_takes_no_other_record(tmp_path, stored, names, expected):
    assert taken(shard(tmp_path / "0.tar", stored), names) == expected


@pytest.mark.parametrize(
    ("stored", "names", "words"),
    [
        (["train/0001"], ["val/0001.jpg"], "No row"),
        (["a", "a_png", "b"], ["a.png", "b.jpg"], "'a.png' may name the record 'a' or 'a_png'"),
        (["07", "007"], [7], "'7' may name the record '07' or '007'"),
        (["1", "2"], ["train/1.jpg", "val/1.jpg"], "'train/1.jpg' and 'val/1.jpg' are different files"),
        ([2**53, 2**53 + 1], pd.Series([2**53 + 1, None]), "lost the last digits"),
    ],
)
def test_a_doubtful_key_is_an_error(tmp_path, stored, names, words):
    with pytest.raises(ShardSafeError, match=words):
        subset(shard(tmp_path / "0.tar", stored), names)


def test_a_list_of_mixed_and_long_keys(tmp_path):
    assert numbers(subset(shard(tmp_path / "0.tar", ["a", "07", 2**70, "b"]), ["a", 7, 2**70])) == [0, 1, 2]


def test_browse_refuses_a_key_that_two_records_have(tmp_path):
    shard(tmp_path / "cats.tar", "ab")
    shard(tmp_path / "dogs.tar", "bc", first=2)
    view = hf_shardsafe.browse(load(tmp_path / "*.tar"))
    assert view["c"]["cls"] == 3
    with pytest.raises(ShardSafeError, match=r"'b' is in .*cats.tar and in .*dogs.tar"):
        view["b"]
    twice = hf_shardsafe.browse(datasets.concatenate_datasets([load(tmp_path / "cats.tar")] * 2))
    assert twice["b"]["cls"] == 1
