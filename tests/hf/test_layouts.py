"""Datasets as people publish them. Each gives the right rows or says what is wrong, and sound ones raise no alarm.

Any warning that a test does not expect fails it.
"""

import gzip
import io
import json
import random
import struct
import tarfile
import zipfile

import datasets
import PIL.Image
import pytest
from datasets import Features, Value
from support.shard_cases import basic, entry, pack
from support.shards import by_rank, load, numbers, write_shards

import hf_shardsafe
from hf_shardsafe import ShardError, ShardSafeError, ShardSafeWarning
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.format import TFRecords

streamed_and_built = pytest.mark.parametrize("streaming", [True, False], ids=["streamed", "built"])
with_and_without_index = pytest.mark.parametrize(
    "index", ["auto", pytest.param("off", marks=pytest.mark.filterwarnings("ignore:The shards have no index"))]
)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def tar_of(count, first=0):
    return pack(basic(count, first)[0])


def named(folder, names, shard="a.tar"):
    return put(folder / shard, pack([(name, b"1") for name in names]))


def jpeg(**options):
    out = io.BytesIO()
    PIL.Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768)).save(out, "JPEG", **options)
    return out.getvalue()


def zipped(name="train.json"):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(name, "{}")
    return out.getvalue()


def from_folder(folder, streaming=True, **options):
    return hf_shardsafe.load_dataset(str(folder), split="train", streaming=streaming, **options)


def card(folder, path="data/*", options=""):
    config = f"configs:\n- config_name: default\n{options}  data_files:\n  - split: train\n    path: {path}\n"
    put(folder / "README.md", f"---\n{config}---\n")


def keys(rows):
    return [row["__key__"] for row in rows]


@pytest.fixture(params=["folder", "card", "hub", "pattern"])
def published(request, hub):
    """The folder to write shards to, and a function that loads it in one of the ways that people do."""
    folder = hub.root / "data"
    if request.param == "pattern":
        return folder, lambda: load(folder / "*")
    if request.param == "card":
        card(hub.root)
    return folder, lambda: from_folder(hub.repo if request.param == "hub" else hub.root)


# Which files are shards


@pytest.mark.slow
@pytest.mark.parametrize("name", ["b.tar.{:03d}", "b.tar_{}", "b.tar.gz.{:02d}", "b.tar.v{}"])
def test_whole_tars_with_numbered_names_are_read_beside_a_plain_one(published, name):
    folder, loaded = published
    put(folder / "a.tar", tar_of(1))
    for number in range(2):
        data = tar_of(3, 1 + 3 * number)
        put(folder / name.format(number), gzip.compress(data) if ".gz" in name else data)
    assert numbers(loaded()) == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("plain", [0, 3], ids=["alone", "beside a plain tar"])
@pytest.mark.parametrize("parts", [("b.tar.aa", "b.tar.ab"), ("b.tgz.00", "b.tgz.01"), ("b.tar.part1", "b.tar.part2")])
def test_the_parts_of_a_split_archive_are_one_shard(published, parts, plain):
    folder, loaded = published
    if plain:
        put(folder / "a.tar", tar_of(plain))
    data = gzip.compress(tar_of(6, plain)) if "tgz" in parts[0] else tar_of(6, plain)
    middle = len(data) // 3
    put(folder / parts[0], data[:middle])
    put(folder / parts[1], data[middle:])
    assert numbers(loaded()) == list(range(plain + 6))


@pytest.mark.slow
def test_a_split_archive_is_built_with_several_processes(tmp_path):
    put(tmp_path / "a.tar", tar_of(3))
    data = tar_of(6, 3)
    put(tmp_path / "b.tar.aa", data[:7000])
    put(tmp_path / "b.tar.ab", data[7000:])
    assert numbers(from_folder(tmp_path, streaming=False, num_proc=2)) == list(range(9))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_parts_whose_names_do_not_tell_get_advice(tmp_path, compress):
    data = compress(pack([(f"{number}.bin", random.Random(number).randbytes(3000)) for number in range(4)]))
    for part in (put(tmp_path / "xaa", data[:7000]), put(tmp_path / "xab", data[7000:])):
        with pytest.raises(ShardError, match="part of a split archive"):
            list(load(part))


@pytest.mark.slow
def test_manifests_and_other_files_beside_the_shards_are_passed_over(published):
    folder, loaded = published
    write_shards(folder, [2, 2, 2, 2])
    put(folder / "cuts.jsonl.gz", gzip.compress(b"{}\n"))
    for name in ("shard-000.tar.idx", "shard-000.tar.sha1", "labels.tsv", "preview.png", "LICENSE", "SHA256SUMS"):
        put(folder / name, "x")
    assert numbers(loaded()) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_a_zip_beside_the_shards_is_named_and_left_out(published, shards):
    folder, loaded = published
    write_shards(folder, [3] * shards)
    put(folder / "annotations.zip", zipped())
    with pytest.warns(ShardSafeWarning, match=r"Left out '.*annotations\.zip'"):
        assert numbers(loaded()) == list(range(3 * shards))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train-2", tar_of(1)),
        ("train-2.bin", gzip.compress(tar_of(1))),
        ("train-1.tar.bak", tar_of(3)),
        ("train-2.tar.gpg", b"secret"),
        ("train-2.tfrecord", b""),
        ("extra.tar", tar_of(1)),
        ("test.jsonl", b"{}"),
        ("test.zip", zipped("notes.xyz")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_nothing_that_may_be_a_shard_is_left_out_without_a_word(hub, place, name, data):
    put(hub.root / "train-0.tar", tar_of(3))
    put(hub.root / "train-1.tar", tar_of(3, 3))
    put(hub.root / name, data)
    with pytest.warns(ShardSafeWarning, match=f"Left out '.*/{name}'"):
        assert numbers(from_folder(hub.repo if place == "hub" else hub.root)) == list(range(6))


def test_files_that_were_not_asked_for_or_are_no_tars_are_not_mentioned(tmp_path):
    write_shards(tmp_path, [2, 2])
    put(tmp_path / "tokenizer.model", b"\n\x0e" * 400)
    assert numbers(from_folder(tmp_path)) == [0, 1, 2, 3]
    assert numbers(from_folder(tmp_path, data_files="shard-001.tar")) == [2, 3]
    card(tmp_path, "shard-000.tar")
    assert numbers(from_folder(tmp_path)) == [0, 1]


@pytest.mark.parametrize("manifest", ["manifests/manifest_{}.json", "cuts.{}.jsonl.gz"])
def test_manifests_that_outvote_the_tars_are_mentioned(tmp_path, manifest):
    write_shards(tmp_path, [3, 3])
    for number in range(2):
        line = json.dumps({"audio_filepath": f"{number}.wav"}).encode() + b"\n"
        put(tmp_path / manifest.format(number), gzip.compress(line) if manifest.endswith("gz") else line)
    with pytest.warns(ShardSafeWarning, match=r"json data.*shard-000\.tar' and 1 more.*data_files="):
        assert list(next(iter(from_folder(tmp_path)))) == ["audio_filepath"]
    assert numbers(from_folder(tmp_path, data_files="*.tar")) == list(range(6))


@streamed_and_built
def test_a_shard_named_twice_is_mentioned_once(tmp_path, streaming):
    write_shards(tmp_path, [2, 2, 2])
    files = f"{tmp_path}/shard-{{000..001}}.tar::{tmp_path}/shard-{{001..002}}.tar"
    with pytest.warns(ShardSafeWarning, match=r"shard-001\.tar' more than once, so 1 of its 4") as caught:
        assert numbers(load(files, streaming=streaming)) == [0, 1, 2, 3, 2, 3, 4, 5]
    assert sum(issubclass(warning.category, ShardSafeWarning) for warning in caught) == 1


def test_a_card_whose_patterns_overlap_is_mentioned(tmp_path):
    write_shards(tmp_path, [2, 2])
    card(tmp_path, "['*.tar', shard-001.tar]")
    with pytest.warns(ShardSafeWarning, match="more than once"):
        from_folder(tmp_path)


def test_a_stale_sidecar_does_not_stop_a_read_that_does_not_depend_on_it(tmp_path):
    files = write_shards(tmp_path, [3, 3])
    put(tmp_path / "sizes.json", json.dumps({"shard-000.tar": 4, "shard-001.tar": 4}))
    with pytest.warns(ShardSafeWarning, match=r"sizes\.json"):
        assert numbers(list(load(files))) == list(range(6))


# Which members are records


@streamed_and_built
def test_hidden_members_are_passed_over(tmp_path, streaming):
    members = basic(4)[0]
    members[3:3] = [(".0001.txt.swp", b"x")]
    members += [(".metadata.json", b"{}"), ("sub/.0003.cls", b"9")]
    dataset = load(put(tmp_path / "a.tar", pack(members)), streaming=streaming)
    assert (numbers(dataset), len(dataset)) == ([0, 1, 2, 3], 4)
    assert dataset.column_names == ["cls", "txt", "__key__", "__url__"]


def test_a_shard_of_nothing_but_hidden_members_is_mentioned(tmp_path):
    with pytest.warns(ShardSafeWarning, match=r"'\.1\.cls', but no record"):
        assert list(iter(load(named(tmp_path, [".0.cls", ".1.cls"])))) == []


@with_and_without_index
@pytest.mark.parametrize(
    "link",
    [
        entry("v1.0/0001.cls", type=tarfile.LNKTYPE, linkname="v1.0/0001.cls"),
        entry("v1.x", type=tarfile.SYMTYPE, linkname="v1.0"),
        entry("v1.0/up.one", type=tarfile.SYMTYPE, linkname=".."),
    ],
    ids=["listed twice", "folder", "parent"],
)
@pytest.mark.parametrize("place", [3, 4, 16], ids=["inside a record", "between records", "last"])
def test_links_that_add_nothing_are_passed_over(tmp_path, link, place, index):
    members = basic(8, key="v1.0/{:04d}")[0]
    members.insert(place, link)
    dataset = load(put(tmp_path / "a.tar", pack(members)), index=index)
    assert [(row["cls"], row["txt"]) for row in dataset] == [(number, f"caption {number}") for number in range(8)]
    assert {number for part in by_rank(dataset, 2) for number in part} == set(range(8))


def test_a_link_to_itself_whose_file_is_missing_is_an_error(tmp_path):
    members = [*basic(2)[0], entry("0002.txt", type=tarfile.LNKTYPE, linkname="0002.txt")]
    with pytest.raises(ShardError, match=r"0002\.txt is a link"):
        list(load(put(tmp_path / "a.tar", pack(members))))


@pytest.mark.parametrize("digits", [24, 5000])
def test_a_pax_size_may_have_leading_zeros(tmp_path, digits):
    member = entry("0.txt", b"hello", pax_headers={"size": "5".zfill(digits)})
    assert [row["txt"] for row in load(put(tmp_path / "a.tar", pack([member], tarfile.PAX_FORMAT)))] == ["hello"]


@pytest.mark.parametrize(("builder", "rest"), [("webdataset", tar_of(3)), ("webdataset", b""), ("tfrecord", b"")])
def test_a_file_of_another_kind_shows_its_first_bytes(tmp_path, builder, rest):
    path = put(tmp_path / "a.bin", b"download: x.tar to \x1b[0mstdout\n" + rest)
    with pytest.raises(ShardError, match=r"not a \w+ file.*download: x\.tar to \\x1b"):
        list(load(path, builder))


# Dots in names

PETS = [f"train/{kind}.{number}.cls" for kind in ("cat", "dog") for number in range(20)]


@streamed_and_built
@pytest.mark.parametrize(
    ("names", "member"),
    [
        (PETS, "train/cat.0.cls"),
        ([f"{second}.{second * 7 % 10}.{field}" for second in range(9) for field in ("cls", "txt")], "0.0.cls"),
        ([*(f"{number}.cls" for number in range(8)), "take 2.0.cls"], "take 2.0.cls"),
    ],
    ids=["merged", "changing fields", "one stray"],
)
def test_dots_in_names_are_noticed_and_the_advice_works(tmp_path, names, member, streaming):
    path = named(tmp_path, names)
    words = f"'{member}'.*key_split=\"last\""
    is_stray = member.startswith("take")
    with pytest.warns(ShardSafeWarning, match=words) if is_stray else pytest.raises(ShardSafeError, match=words):
        load(path, streaming=streaming)
    expected = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
    assert keys(load(path, streaming=streaming, key_split="last")) == expected
    assert len(load(path, streaming=streaming, key_split="first")) <= len(expected)


@pytest.mark.filterwarnings("ignore:.*first dot")
def test_dotted_fields_that_are_asked_for_are_meant(tmp_path):
    assert len(load(named(tmp_path, PETS), columns=["0.cls"])) == 2


def test_shuffled_dotted_names_get_the_right_advice(tmp_path):
    path = named(tmp_path, ["cat.0.cls", "dog.1.cls", "cat.2.cls"])
    with pytest.raises(ShardError, match=r"not adjacent.*'cat\.2\.cls'.*key_split"):
        list(iter(load(path, index="off", key_split="first")))


@with_and_without_index
def test_keys_may_end_at_the_last_dot_on_every_path(tmp_path, index):
    members = []
    for number in range(300):
        members += [(f"v1.0/cat.{number}.cls", b"%d" % number), (f"v1.0/cat.{number}.txt.gz", gzip.compress(b"x"))]
    path = put(tmp_path / "a.tar", pack(members))
    dataset = load(path, key_split="last", index=index)
    assert [(row["__key__"], row["txt.gz"]) for row in dataset] == [(f"v1.0/cat.{n}", "x") for n in range(300)]
    assert sorted(n for part in by_rank(dataset.shuffle(seed=0), 3) for n in part) == list(range(300))


@streamed_and_built
def test_a_cache_made_under_one_rule_does_not_serve_the_other(tmp_path, streaming):
    named(tmp_path, PETS)
    for rule, records in [("first", 2), ("last", 40), ("first", 2)]:
        assert len(load(tmp_path / "a.tar", streaming=streaming, key_split=rule)) == records
        card(tmp_path, "a.tar", f"  key_split: {rule}\n")
        assert len(from_folder(tmp_path, streaming)) == records


def test_many_large_clips_of_many_frames_raise_no_alarm(tmp_path):
    """The sample holds five of the records, which is fewer than their fields."""
    members = [(f"clip{clip}.{frame:03d}.bin", bytes(3000)) for clip in range(20) for frame in range(12)]
    assert len(load(put(tmp_path / "a.tar", pack(members)))) == 20


# Fields that are never together, and features that match none


@streamed_and_built
def test_paired_shards_are_noticed(tmp_path, streaming):
    named(tmp_path, [f"{number}.cls" for number in range(6)], "labels/0.tar")
    named(tmp_path, [f"{number}.txt" for number in range(6)], "captions/0.tar")
    with pytest.warns(ShardSafeWarning, match=r"no record has both 'txt' and 'cls'.*hf_shardsafe\.join"):
        assert len(from_folder(tmp_path, streaming)) == 12


@streamed_and_built
@pytest.mark.parametrize(
    ("declared", "missing"),
    [(["cls", "txt"], "'cls', 'txt'"), (["input.cls", "txt"], "'txt'"), (["label", "__key__"], "'label'")],
)
def test_features_that_match_no_member_are_noticed(tmp_path, declared, missing, streaming):
    path = named(tmp_path, [f"{number}.{field}" for number in range(3) for field in ("input.cls", "outputs.txt")])
    features = Features(dict.fromkeys(declared, Value("string")))
    with pytest.warns(ShardSafeWarning, match=rf"features= names \[{missing}\].*'input\.cls', 'outputs\.txt'"):
        load(path, streaming=streaming, features=features)


def test_features_for_a_late_field_or_another_split_raise_no_alarm(tmp_path):
    late = named(tmp_path, [*(f"{number}.txt" for number in range(50)), "49.cls"])
    features = Features({"txt": Value("string"), "cls": Value("int64")})
    assert list(load(late, features=features))[-1] == {"txt": "1", "cls": 1}
    files = {"train": str(named(tmp_path, ["0.txt"], "b.tar")), "other": str(named(tmp_path, ["0.cls"], "c.tar"))}
    assert list(load(files, features=Features({"cls": Value("int64")}))) == [{"cls": None}]


# Members that need a declared type, or some lenience


def test_a_declared_feature_chooses_the_decoder(tmp_path):
    path = put(tmp_path / "a.tar", pack([("0.id", b"007"), ("0.cls", b"0.25")]))
    features = Features({"id": Value("string"), "cls": Value("float32")})
    assert list(load(path, features=features)) == [{"id": "007", "cls": 0.25}]


def test_an_hdf5_member_is_bytes(tmp_path):
    data = b"\x89HDF\r\n\x1a\n" + bytes(99)
    assert [row["h5"] for row in load(put(tmp_path / "a.tar", pack([("0.h5", data)])))] == [data]


def test_a_late_nan_in_a_text_field_does_not_stop_a_build(tmp_path):
    captions = [float("nan") if number == 50 else "x" for number in range(60)]
    members = [(f"{number}.json", json.dumps({"caption": text}).encode()) for number, text in enumerate(captions)]
    built = load(put(tmp_path / "a.tar", pack(members)), streaming=False)
    assert [row["json"]["caption"] for row in built] == ["x"] * 50 + [None] + ["x"] * 9


def test_a_bad_exif_tag_does_not_cost_a_sound_picture(tmp_path):
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", 282, 2, 4, 0x636261)
    data = jpeg(exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert [row["jpg"].size for row in load(put(tmp_path / "a.tar", pack([("0.jpg", data)])))] == [(16, 16)]


def test_a_build_that_skips_keeps_no_broken_image(tmp_path):
    path = put(tmp_path / "a.tar", pack([("0.jpg", jpeg()), ("1.jpg", jpeg()[:-60]), ("2.jpg", jpeg())]))
    with pytest.warns(ShardSafeWarning, match="record '1'|Skipped 1 of 3"):
        assert keys(load(path, streaming=False, on_error="skip")) == ["0", "2"]


@streamed_and_built
def test_tfrecords_of_another_message_come_as_bytes(tmp_path, streaming):
    message = b"\x09" + struct.pack("<d", 0.1) + b"\x2a\x04scn1"
    framed = b"".join(TFRecords().encode(Record("", ("example",), [message], 0, None)))
    path = put(tmp_path / "v.tfrecord-00000-of-00001", framed * 40)
    assert list(load(path, "tfrecord", streaming, parse=False)) == [{"record": message}] * 40


# Options


def test_decode_size_acts_on_streamed_rows_only(tmp_path):
    path = put(tmp_path / "a.tar", pack([("0.jpg", jpeg())]))
    assert [row["jpg"].size for row in load(path, decode_size=8)] == [(8, 8)]
    with pytest.warns(ShardSafeWarning, match="decode_size has no effect"):
        assert [row["jpg"].size for row in load(path, streaming=False, decode_size=8)] == [(16, 16)]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("on_errors", "on_error="),
        ("keysplit", "key_split="),
        ("steaming", "streaming="),
        ("retries", "limits={'retries': ...}"),
    ],
)
@pytest.mark.parametrize("source", ["pattern", "folder"])
def test_a_mistyped_option_gets_a_suggestion(tmp_path, typed, meant, source):
    files = write_shards(tmp_path, [1])
    with pytest.raises(ShardSafeError) as caught:
        load(files, **{typed: 1}) if source == "pattern" else from_folder(tmp_path, **{typed: 1})
    assert f"Unknown option '{typed}'. Did you mean {meant}?" in str(caught.value)
    assert isinstance(caught.value, TypeError)


def test_options_of_the_other_format_are_refused(tmp_path):
    files = write_shards(tmp_path, [1])
    with pytest.raises(ShardSafeError, match="parse=False is for TFRecord"):
        load(files, parse=False)
    with pytest.raises(ShardSafeError, match="key_split is for tar"):
        load(files, "tfrecord", key_split="last")


def test_a_subclass_may_have_options_of_its_own(tmp_path):
    class Config(hf_shardsafe.WebDataset.BUILDER_CONFIG_CLASS):
        def __init__(self, language="en", **options):
            super().__init__(**options)
            self.language = language

    class Builder(hf_shardsafe.WebDataset):
        BUILDER_CONFIG_CLASS = Config

    builder = Builder(data_files=write_shards(tmp_path, [2]), language="fr", remainder="keep")
    assert isinstance(builder.as_streaming_dataset("train"), datasets.IterableDataset)
    assert builder.config.language == "fr"
