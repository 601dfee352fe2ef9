"""Files are written by the tfrecord package."""

import gzip
import struct
import zlib

import datasets
import numpy as np
import pytest
import tfrecord
import torch
from datasets import Features, Value, interleave_datasets
from hypothesis import given
from hypothesis import strategies as st
from support.shard_cases import picture
from support.shards import batches, by_rank, flat, load, numbers
from tfrecord import example_pb2
from tfrecord.tools.tfrecord2idx import create_index

import hf_shardsafe
from hf_shardsafe import DataLoader, ShardError, ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.compat import list_of
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.format import TFRecords
from hf_shardsafe.index import lookup

LABEL = Features({"cls": Value("int64")})
quiet = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")
CODECS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def write(path, count, first=0, codec="plain"):
    path.parent.mkdir(exist_ok=True)
    writer = tfrecord.TFRecordWriter(str(path))
    for n in range(first, first + count):
        lists = {"ids": (list(range(-1, n % 4)), "int"), "weights": ([0.5, n], "float")}
        writer.write({"cls": (n, "int"), "name": (f"é{n}".encode(), "byte"), "image": (picture(n), "byte"), **lists})
    writer.close()
    path.write_bytes(CODECS[codec](path.read_bytes()))
    return str(path)


def frame(path, payloads):
    path.write_bytes(
        b"".join(part for data in payloads for part in TFRecords().encode(Record("", (), [data], 0, None)))
    )
    return str(path)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("codec", CODECS)
def test_inferred_features_keep_every_list_whole(tmp_path, codec, streaming):
    dataset = load(write(tmp_path / "a.tfrecord", 50, codec=codec), "tfrecord", streaming)
    kinds = {"cls": "int64", "ids": "int64", "image": "binary", "name": "binary", "weights": "float32"}
    assert dataset.features == Features({name: list_of(Value(kind)) for name, kind in kinds.items()})
    assert list(dataset)[47] == {
        "cls": [47],
        "ids": [-1, 0, 1, 2],
        "image": [picture(47)],
        "name": ["é47".encode()],
        "weights": [0.5, 47],
    }


@pytest.mark.parametrize("streaming", [True, False])
def test_given_features(tmp_path, streaming):
    path = write(tmp_path / "a.tfrecord", 5)
    features = Features(
        {**LABEL, "name": Value("string"), "image": datasets.Image(), "weights": datasets.Array2D((2, 1), "float32")}
    )
    row = list(load(path, "tfrecord", streaming, features=features))[3]
    assert (row["cls"], row["name"], row["image"].size, np.array(row["weights"]).tolist()) == (
        3,
        "é3",
        (6, 4),
        [[0.5], [3]],
    )
    assert row.keys() == features.keys()
    with pytest.raises(ShardSafeError, match=r"a\.tfrecord, offset \d+, field 'ids'.*single value"):
        list(load(path, "tfrecord", streaming, features=Features({"ids": Value("int64")})))
    sound = next(iter(load(path, "tfrecord", features=Features({"name": datasets.Audio(decode=False)}))))
    assert sound["name"]["bytes"] == "é0".encode()


def test_tensor_formats_give_arrays(tmp_path):
    dataset = load(write(tmp_path / "a.tfrecord", 4), "tfrecord", columns=["ids", "weights"])
    arrays, tensors = (list(dataset.with_format(name))[3] for name in ("numpy", "torch"))
    assert [(v.dtype, v.tolist()) for v in arrays.values()] == [(np.int64, [-1, 0, 1, 2]), (np.float32, [0.5, 3])]
    assert [(v.dtype, v.tolist()) for v in tensors.values()] == [
        (torch.int64, [-1, 0, 1, 2]),
        (torch.float32, [0.5, 3]),
    ]


def test_sequence_examples(tmp_path):
    writer = tfrecord.TFRecordWriter(str(tmp_path / "a.tfrecord"))
    writer.write({"cls": (3, "int")}, {"frames": ([[1.0, 2.0], [3.0]], "float"), "cls": ([7, 8], "int")})
    writer.close()
    for streaming in (True, False):
        (row,) = load(tmp_path / "a.tfrecord", "tfrecord", streaming)
        assert row == {"cls": [3], "frames": [[1, 2], [3]], "feature_lists.cls": [[7], [8]]}


values = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), max_size=40).map(lambda v: ("int64_list", v)),
    st.lists(st.floats(width=32, allow_nan=False), max_size=9).map(lambda v: ("float_list", v)),
    st.lists(st.binary(max_size=5), max_size=3).map(lambda v: ("bytes_list", v)),
)


@pytest.mark.slow
@quiet
@given(
    st.lists(st.dictionaries(st.sampled_from(["a", "b", "é"]), values, min_size=1), min_size=1, max_size=12),
    st.integers(1, 30),
)
def test_values_equal_protobufs(tmp_path_factory, examples, copies):
    messages = [
        example_pb2.Example(features={"feature": {name: {kind: {"value": v}} for name, (kind, v) in example.items()}})
        for example in examples
    ]
    path = frame(
        tmp_path_factory.mktemp("values") / "a.tfrecord",
        [m.SerializeToString() for m in messages for _ in range(copies)],
    )
    rows = [{name: value for name, value in row.items() if value is not None} for row in iter(load(path, "tfrecord"))]
    assert rows == [{name: v for name, (_, v) in example.items()} for example in examples for _ in range(copies)]


def test_numbers_that_are_not_packed(tmp_path):
    def nested(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    ints = nested(3, b"\x08\x05" + nested(1, b"\x06\x07") + nested(1, b"\x08"))
    floats = nested(2, b"\x0d" + struct.pack("<f", 1.5))
    example = nested(
        1, b"".join(nested(1, nested(1, name) + nested(2, value)) for name, value in ((b"i", ints), (b"f", floats)))
    )
    assert (
        list(load(frame(tmp_path / "a.tfrecord", [example] * 40), "tfrecord")) == [{"i": [5, 6, 7, 8], "f": [1.5]}] * 40
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecords", "a.tfrecord-00000-of-00008", "a.tfrecord.gz"])
def test_folders_and_repos(hub, name):
    write(hub.root / "train" / name, 3, codec="gzip" if name.endswith("gz") else "plain")
    write(hub.root / "test" / name, 2, 3)
    (hub.root / "train" / "dataset_info.json").write_text("{}")
    for source in (str(hub.root), hub.repo):
        splits = hf_shardsafe.load_dataset(source, streaming=True, features=LABEL)
        assert (numbers(splits["train"]), numbers(splits["test"])) == ([0, 1, 2], [3, 4])


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
@pytest.mark.parametrize("codec", CODECS)
def test_each_record_once_for_any_ranks_and_workers(tmp_path, codec, index):
    dataset = load(
        write(tmp_path / "a.tfrecord", 60, codec=codec), "tfrecord", features=LABEL, index=index, remainder="keep"
    )
    assert sorted(flat(by_rank(dataset.shuffle(seed=0), 7, epoch=1))) == list(range(60))
    steps = batches(torch.utils.data.DataLoader(dataset, 4, num_workers=3))
    assert sorted(flat(steps)) == list(range(60))
    assert len(steps) == 15 or index == "off"


def test_a_weighted_mix_resumes_on_another_world_size(tmp_path):
    parts = [load(write(tmp_path / f"{n}.tfrecord", n, 100 * n), "tfrecord", features=LABEL) for n in (80, 20)]
    mixed, seen, state = interleave_datasets(parts, [0.8, 0.2], seed=0).shuffle(seed=0), [], None
    for world_size, steps in ((4, 2), (3, 99)):
        loaders = [DataLoader(mixed, 5, rank=rank, world_size=world_size) for rank in range(world_size)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += flat(batches(batch for _, batch in zip(range(steps), loader, strict=False)))
        state = loaders[0].state_dict()
    assert sorted(seen) == [*range(2000, 2020), *range(8000, 8080)]


@pytest.mark.parametrize("sidecar", ["a.tfindex", "a.tfrecord.index", "published"])
def test_existing_indexes_spare_the_scan(tmp_path, monkeypatch, sidecar):
    path = write(tmp_path / "data" / "a.tfrecord", 30)
    if sidecar == "published":
        assert main(["index", str(tmp_path / "data")]) == 0
    else:
        create_index(path, str(tmp_path / "data" / sidecar))
    monkeypatch.setattr(lookup, "scan", None)
    options = {"features": LABEL, "limits": {"local_scan_bytes": 0}, "cache_dir": str(tmp_path / "cold")}
    dataset = hf_shardsafe.load_dataset(str(tmp_path / "data"), split="train", streaming=True, **options)
    assert (len(dataset), flat(by_rank(dataset, 3))) == (30, list(range(30)))


def test_a_stale_tfindex_is_not_trusted(tmp_path):
    create_index(write(tmp_path / "a.tfrecord", 30), str(tmp_path / "a.tfindex"))
    with pytest.warns(ShardSafeWarning, match=r"a\.tfindex does not match"):
        assert len(load(write(tmp_path / "a.tfrecord", 31), "tfrecord")) == 31


@pytest.mark.slow
def test_every_flipped_byte_and_every_cut_is_an_error(tmp_path):
    example = example_pb2.Example(features={"feature": {"cls": {"int64_list": {"value": [1]}}}}).SerializeToString()
    path, size = tmp_path / "a.tfrecord", len(example) + 16
    frame(path, [example] * 3)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for spoiled in [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]] + [whole[:at]] * bool(at % size):
            path.write_bytes(spoiled)
            with pytest.raises(ShardError, match=rf"a\.tfrecord, offset {at // size * size}: .*(CRC|truncated)"):
                list(iter(hf_shardsafe.TFRecord(data_files=str(path)).as_streaming_dataset("train")))


def test_impostors_and_absurd_lengths(tmp_path):
    length = struct.pack("<Q", 1 << 60)
    absurd = length + list(TFRecords().encode(Record("", (), [length], 0, None)))[3]
    for content, words in [(b"version https://git-lfs.github.com/spec/v1\n", "LFS"), (absurd, "member_bytes")]:
        (tmp_path / "a.tfrecord").write_bytes(content)
        with pytest.raises(ShardError, match=rf"a\.tfrecord, offset 0: .*{words}"):
            load(tmp_path / "a.tfrecord", "tfrecord")
    with pytest.raises(ShardError, match="not an Example"):
        list(load(frame(tmp_path / "a.tfrecord", [b"plain text, not a message"]), "tfrecord"))


@quiet
@pytest.mark.parametrize("index", ["auto", "off"])
def test_skip(tmp_path, index):
    path = tmp_path / "a.tfrecord"
    create_index(write(path, 30), str(tmp_path / "offsets"))
    offsets, content = np.loadtxt(tmp_path / "offsets", int)[:, 0], bytearray(path.read_bytes())
    content[offsets[4] + 1] ^= 1
    content[offsets[17] + 30] ^= 1
    path.write_bytes(content[:-9])
    dataset = load(path, "tfrecord", features=LABEL, on_error="skip", remainder="keep", index=index)
    assert numbers(dataset) == flat(by_rank(dataset, 7)) == [n for n in range(29) if n not in (4, 17)]
