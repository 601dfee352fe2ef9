"""The calls that docs/from-webdataset.md puts side by side give the same values."""

from itertools import islice

import numpy as np
import pytest
import webdataset as wds
from datasets import Image, Value, interleave_datasets
from support.shard_cases import picture
from support.shards import load, write_shards

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def members(n):
    image = (f"{n}.png", picture(n, "PNG")) if n % 3 == 2 else (f"{n}.jpg", picture(n, "JPEG"))
    return [(f"{n}.cls", b"%d" % n), image, (f"{n}.dat", b"data %d" % n), (f"{n}.pyd", b"pickle")]


def in_mode(dataset, mode):
    return dataset.take(2).cast_column("jpg", Image(mode=mode))


def either_image(row):
    return {"image": row.get("jpg") or row.get("png")}


#: The column to compare, the call in `webdataset`, and ours.
PAIRS = {
    "bytes": ("cls", lambda web: web, lambda ds: ds.cast_column("cls", Value("binary"))),
    "pil": ("jpg", lambda web: web.slice(2).decode("pil", only="jpg"), lambda ds: in_mode(ds, "RGB")),
    "pill": ("jpg", lambda web: web.slice(2).decode("pill", only="jpg"), lambda ds: in_mode(ds, "L")),
    "rgb8": (
        "jpg",
        lambda web: web.slice(2).decode("rgb8", only="jpg"),
        lambda ds: in_mode(ds, "RGB").with_format("numpy"),
    ),
    "torchrgb8": (
        "jpg",
        lambda web: web.slice(2).decode("torchrgb8", only="jpg"),
        lambda ds: in_mode(ds, "RGB").with_format("torch"),
    ),
    "own decoder": (
        "dat",
        lambda web: web.decode(wds.handle_extension("dat", bytes.upper), only="dat"),
        lambda ds: ds.cast_column("dat", Value("binary")).map(lambda row: {"dat": row["dat"].upper()}),
    ),
    "either name": (
        "image",
        lambda web: web.decode("pil", only="jpg png").rename(image="jpg;png"),
        lambda ds: ds.map(either_image, remove_columns=["jpg", "png"]),
    ),
    "skip": ("pyd", lambda web: web.slice(4, None), lambda ds: ds.skip(4)),
    "round robin": (
        "__key__",
        lambda web: islice(wds.RoundRobin([web, web]), 10),
        lambda ds: interleave_datasets([ds, ds]).take(10),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_both_calls_give_the_same_values(tmp_path, name):
    column, theirs, ours = PAIRS[name]
    shard = write_shards(tmp_path, [6], members=members).replace("*", "000")
    expected = [np.asarray(row[column]) for row in theirs(wds.WebDataset(shard, shardshuffle=False))]
    found = [np.asarray(row[column]) for row in ours(load(shard))]
    assert expected
    assert [(value.dtype, value.tolist()) for value in found] == [(value.dtype, value.tolist()) for value in expected]
