"""Which decoder a member gets, and what its failure says."""

import json

import datasets
import numpy as np
import pytest
from datasets import ClassLabel, Features, Value
from support.shard_cases import npy, pack, save
from support.shards import load

from hf_shardsafe import ShardError, ShardSafeError, compat
from hf_shardsafe.decode.example_rows import DecodeExample
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.storage.shard import Shard

both_modes = pytest.mark.parametrize("streaming", [True, False])
INTEGERS = compat.list_of(Value("int64"))

DECLARED = {
    "id": (b"007\n", Value("string"), "007"),
    "a.cls": (b"0.25", Value("float32"), 0.25),
    "b.cls": (b"tabby cat", Value("string"), "tabby cat"),
    "c.cls": (b"dog\n", ClassLabel(names=["cat", "dog"]), 1),
    "d.cls": (b"1", ClassLabel(names=["1", "2"]), 1),
    "e.cls": (b"[3, 4]", INTEGERS, [3, 4]),
    "f.cls": (b"007", Value("binary"), b"007"),
    "g.cls": (b"9007199254740993", Value("int64"), 2**53 + 1),
    "score": (b"1e-3", Value("float64"), 0.001),
    "flag": (b"False", Value("bool"), False),
    "meta": (b'{"a": 1}', {"a": Value("int64")}, {"a": 1}),
    "tokens": (npy(np.arange(2)), INTEGERS, [0, 1]),
    "txt": (b" as it is\n", Value("string"), " as it is\n"),
}


def shard_of(tmp_path, members):
    save(tmp_path, pack(members), "data.tar")
    return tmp_path / "data.tar"


@both_modes
def test_a_declared_feature_chooses_the_decoder(tmp_path, streaming):
    path = shard_of(tmp_path, [(f"0.{name}", stored) for name, (stored, _, _) in DECLARED.items()])
    features = Features({name: feature for name, (_, feature, _) in DECLARED.items()})
    expected = {name: value for name, (_, _, value) in DECLARED.items()}
    assert list(load(path, streaming=streaming, features=features)) == [expected]


def test_a_cast_chooses_the_decoder_and_still_refuses_a_loss(tmp_path):
    dataset = load(shard_of(tmp_path, [("0.cls", b"007"), ("1.cls", b"0.5")]))
    assert [row["cls"] for row in dataset.cast_column("cls", Value("string"))] == ["007", "0.5"]
    with pytest.raises(ShardSafeError, match=r"0\.5 does not fit int32"):
        list(dataset.cast_column("cls", Value("int32")))


@both_modes
def test_what_pillow_can_never_decode_is_bytes(tmp_path, streaming):
    content = b"\x89HDF\r\n\x1a\n" + bytes(99)
    names = ["h5", "hdf", "grib", "bufr", "mpg"]
    dataset = load(shard_of(tmp_path, [(f"0.{name}", content) for name in names]), streaming=streaming)
    assert [dataset.features[name] for name in names] == [Value("binary")] * len(names)
    assert next(iter(dataset))["h5"] == content


@pytest.mark.parametrize("field", ["jpg", "json", "cls", "npy", "txt"])
def test_the_error_for_a_member_shows_a_way_to_its_bytes(tmp_path, field):
    path = shard_of(tmp_path, [(f"0.{field}", b"\xff junk")])
    with pytest.raises(ShardError, match=rf"features=.*cast_column\('{field}', Value\(\"binary\"\)\)"):
        list(load(path))
    assert next(iter(load(path).cast_column(field, Value("binary"))))[field] == b"\xff junk"
    assert load(path, streaming=False, features=Features({field: Value("binary")}))[0] == {field: b"\xff junk"}


@pytest.mark.parametrize("place", [0, 150])
def test_nan_is_a_missing_value_unless_it_stands_among_numbers(tmp_path, place):
    usual = {"caption": "x", "tags": ["a"], "box": {"w": 1}, "safe": True, "width": 3}
    documents = [dict.fromkeys(usual, float("nan")) if n == place else usual for n in range(160)]
    path = shard_of(tmp_path, [(f"{n}.json", json.dumps(document).encode()) for n, document in enumerate(documents)])
    built = load(path, streaming=False)
    missing = built[place]["json"]
    assert np.isnan(missing.pop("width"))
    assert missing == dict.fromkeys(["caption", "tags", "box", "safe"])
    assert (len(built), built[1]["json"]) == (160, usual)
    declared = load(path, features=Features({"json": {"caption": Value("string")}}))
    assert list(declared)[place] == {"json": {"caption": None}}


def test_inference_fetches_little_of_large_members():
    fetched = []

    def deferred(content):
        return Deferred(0, len(content), lambda start, stop: fetched.append(stop - start) or content[start:stop])

    text, array = b"x" * 100_000, npy(np.zeros((500, 500), "float32"))
    payloads = [deferred(content) for content in (bytes(10**6), bytes(10**6), array, text)]
    records = [Record(str(n), ("bin", "jpg", "npy", "txt"), payloads, 0, Shard("a.tar")) for n in range(5)]
    features = DecodeTar().infer(records)
    matrix = compat.list_of(compat.list_of(Value("float32")))
    assert list(features.values())[:4] == [Value("binary"), datasets.Image(), matrix, Value("string")]
    assert sum(fetched) < 2 * len(text)


def test_records_that_are_not_parsed_are_bytes():
    record = Record("", ("example",), (b"\x09 another message", None), 0, Shard("a.tfrecord"))
    features = DecodeExample(parse=False).infer([record])
    assert features == Features({"record": Value("binary")})
    assert DecodeExample(features, parse=False).row_maker()(record) == {"record": b"\x09 another message"}
    with pytest.raises(ShardError, match=r"a\.tfrecord, offset 0.*parse=False"):
        DecodeExample().row_maker()(record)
