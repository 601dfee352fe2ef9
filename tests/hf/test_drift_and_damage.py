import gzip
import io
import json
import tarfile

import datasets
import numpy as np
import pytest
from datasets import Features, Value, concatenate_datasets
from datasets.distributed import split_dataset_by_node
from support.shard_cases import basic, entry, npy, pack
from support.shards import by_rank, flat, load, members_of, numbers, write_shards

import hf_shardsafe
from hf_shardsafe import ShardError, ShardSafeError, ShardSafeWarning
from hf_shardsafe.cli.main import main
from hf_shardsafe.storage.shard import traffic

quiet = pytest.mark.filterwarnings("ignore::hf_shardsafe.ShardSafeWarning")


def shard(tmp_path, members, name="data.tar", **options):
    (tmp_path / name).write_bytes(pack(members, **options))
    return str(tmp_path / name)


def drifting(tmp_path, late):
    """The last document lies far beyond the sample."""
    documents = [{"score": 1, "note": None}] * 300 + [late]
    return shard(tmp_path, [(f"{i}.json", json.dumps(document).encode()) for i, document in enumerate(documents)])


@pytest.mark.slow
@pytest.mark.parametrize("late", [{"score": 0.75}, {"score": 1, "new": "x"}, {"note": "text"}, {"score": 2**63}])
def test_a_late_value_is_delivered_or_refused_but_never_cast(tmp_path, late):
    dataset = load(drifting(tmp_path, late))
    assert list(dataset.rename_column("json", "j").remove_columns("__url__"))[-1]["j"] == late
    assert list(dataset.cast_column("__key__", Value("int32")))[-1]["json"] == late
    other = datasets.Dataset.from_dict({"x": [1]}).to_iterable_dataset()
    for encoded in (dataset.with_format("arrow"), concatenate_datasets([dataset, other]).with_format("arrow")):
        with pytest.raises(ShardSafeError, match=r"data\.tar, record '300', field 'json'.*features="):
            list(encoded)
    built = load(drifting(tmp_path, late), streaming=False)[300]["json"]
    assert {key: value for key, value in built.items() if value is not None} == late


def test_given_features_refuse_a_lossy_cast_and_a_string_holds_any_json(tmp_path):
    path = drifting(tmp_path, {"score": 0.75})
    with pytest.raises(ShardSafeError, match=r"at 'score', 0\.75 does not fit int64"):
        list(load(path, features=Features({"json": {"score": Value("int64")}})))
    assert load(path, streaming=False, features=Features({"json": Value("string")}))[300] == {"json": '{"score": 0.75}'}


def test_a_late_array_type_is_not_narrowed(tmp_path):
    arrays = [np.ones(2, "float32")] * 99 + [np.array([0.1, 0.2])]
    path = shard(tmp_path, [(f"{i}.npy", npy(array)) for i, array in enumerate(arrays)])
    with pytest.raises(ShardSafeError, match="float32"):
        list(load(path).with_format("arrow"))
    assert load(path, streaming=False)[99]["npy"] == list(load(path))[99]["npy"] == [0.1, 0.2]


def test_a_late_field_is_delivered_with_one_warning_and_an_index_declares_it(tmp_path):
    path = shard(tmp_path, basic(200)[0] + [("0199.id", b"7"), ("0200.id", b"8")])
    dataset = load(path)
    with pytest.warns(ShardSafeWarning, match="'id'") as caught:
        assert [row.get("id") for row in dataset][-3:] == [None, 7, 8]
    assert (len(caught), "id" in dataset.features) == (1, False)
    assert list(load(path, columns=["cls"]))[-1] == {"cls": None, "__key__": "0200", "__url__": path}
    assert main(["index", path]) == 0
    assert load(path).features["id"] == Value("int64")


def test_unwanted_columns_are_not_decoded(tmp_path):
    path = shard(tmp_path, [("0.cls", b"1"), ("0.json", b"not json")])
    assert numbers(load(path, columns=["cls"])) == numbers(load(path).select_columns("cls")) == [1]


def test_concatenated_tars_with_ignore_zeros(tmp_path):
    (tmp_path / "both.tar").write_bytes(pack(basic(8)[0]) + pack(basic(8, 8)[0]))
    for index in ("auto", "off"):
        dataset = load(tmp_path / "both.tar", ignore_zeros=True, index=index, remainder="keep")
        assert [flat(by_rank(dataset, world_size)) for world_size in (1, 2, 5)] == [list(range(16))] * 3


@pytest.mark.slow
def test_scattered_members_are_caught_at_any_distance_by_a_scan(tmp_path):
    members = [(f"{i}.cls", b"1") for i in range(30_000)]
    dataset = load(shard(tmp_path, [*members, ("10000.txt", b"late")]))
    with pytest.raises(ShardError, match=r"record '10000'.*not adjacent.*repack"):
        len(dataset)


def test_a_repeated_key_with_the_same_fields_is_another_record(tmp_path):
    assert numbers(load(shard(tmp_path, basic(3)[0] * 2))) == [0, 1, 2] * 2


def test_a_readme_with_other_members_is_a_record(tmp_path):
    path = shard(tmp_path, [("a/README.txt", b"x"), ("a/README.cls", b"1"), ("README.txt", b"about"), (".b.cls", b"2")])
    assert [row["__key__"] for row in load(path)] == ["a/README"]


def test_a_nested_tar_past_the_sample_is_an_error_under_byte_cuts(tmp_path):
    path = shard(tmp_path, [*basic(40)[0], ("0039.bin", pack(basic(200, 1000)[0])), *basic(40, 40)[0]])
    with pytest.raises(ShardError, match="hf-shardsafe index"):
        numbers(split_dataset_by_node(load(path, index="off", remainder="keep", columns=["cls"]), 0, 2))
    assert flat(by_rank(load(path, columns=["cls"]), 2)) == list(range(80))


@pytest.fixture
def spoiled(tmp_path):
    """Records 5 and 13 cannot be read, 35 to 39 are cut off, and the last file is a web page."""
    pattern = write_shards(tmp_path, [20, 20, 20, 1])
    members = flat(map(members_of, range(20)))
    members[2 * 5] = ("000005.cls", b"five")
    blob = bytearray(pack(members))
    blob[13 * 2048 + 1024 + 3] ^= 1
    (tmp_path / "shard-000.tar").write_bytes(blob)
    (tmp_path / "shard-001.tar").write_bytes((tmp_path / "shard-001.tar").read_bytes()[: 15 * 2048 + 1540])
    (tmp_path / "shard-003.tar").write_text("<html>Sign in</html>")
    return pattern, [n for n in range(60) if n not in (5, 13, 35, 36, 37, 38, 39)]


def test_skip_saves_the_rest_and_reports_each_loss(spoiled):
    pattern, saved = spoiled
    with pytest.warns(ShardSafeWarning) as caught:
        assert numbers(load(pattern, on_error="skip")) == saved
    reports = "\n".join(str(warning.message) for warning in caught)
    for part in ("record '000005'", "checksum", "truncated", "shard-003.tar: this is an HTML", "Skipped 4 of 57"):
        assert part in reports


@quiet
def test_skip_gives_the_same_rows_in_every_mode(spoiled):
    pattern, saved = spoiled
    assert numbers(load(pattern, on_error="skip", streaming=False)) == saved
    for index in ("auto", "off"):
        dataset = load(pattern, on_error="skip", remainder="keep", index=index)
        for world_size in (2, 7, 30):
            assert flat(by_rank(dataset, world_size)) == saved
            assert sorted(flat(by_rank(dataset.shuffle(seed=0), world_size))) == saved
    padded = by_rank(load(pattern, on_error="skip"), 4)
    assert ({len(part) for part in padded}, sorted(set(flat(padded)))) == ({15}, saved)


@quiet
def test_skip_saves_the_start_of_a_cut_gzip_shard(tmp_path):
    (tmp_path / "cut.tgz").write_bytes(gzip.compress(pack(basic(400)[0]), 0)[: 300 * 2048])
    assert numbers(load(tmp_path / "cut.tgz", on_error="skip")) == list(
        range(len(numbers(load(tmp_path / "cut.tgz", on_error="skip"))))
    )
    assert 298 <= len(numbers(load(tmp_path / "cut.tgz", on_error="skip"))) <= 300


@quiet
def test_skip_stops_past_the_error_rate(spoiled, tmp_path):
    with pytest.raises(ShardSafeError, match=r"4 of 57 records failed, more than max_error_rate=0\.05"):
        list(load(spoiled[0], on_error="skip", max_error_rate=0.05))
    rows = iter(load(shard(tmp_path, [(f"{i}.cls", b"x" if i else b"0") for i in range(5000)]), on_error="skip"))
    next(rows)
    with pytest.raises(ShardSafeError, match="101 of 102 records failed"):
        next(rows)


def zipped_zeros():
    out = io.BytesIO()
    np.savez_compressed(out, zeros=np.zeros(1 << 20))
    return out.getvalue()


@pytest.mark.parametrize(
    ("limit", "value", "member"),
    [
        ("member_bytes", 1000, ("9.bin", bytes(1001))),
        ("header_bytes", 1000, entry("9.cls", b"1", pax_headers={"comment": "x" * 2000})),
        ("expanded_bytes", 1 << 20, ("9.txt.gz", gzip.compress(bytes(8 << 20)))),
        ("expanded_bytes", 1 << 20, ("9.npz", zipped_zeros())),
        ("json_depth", 50, ("9.json", b"[" * 51 + b'"]]]"' + b"]" * 51)),
    ],
    ids=["member", "header", "gzip", "npz", "json"],
)
@pytest.mark.filterwarnings("ignore:.*no record has both")
def test_limits_refuse_by_name_and_defaults_admit(tmp_path, limit, value, member):
    path = shard(tmp_path, [*basic(1)[0], member], fmt=tarfile.PAX_FORMAT)
    with pytest.raises(ShardError, match=f"data.tar.*{limit}"):
        list(load(path, limits={limit: value}))
    assert len(list(load(path))) == 2


def test_default_limits(tmp_path):
    with pytest.raises(ShardError, match="json_depth"):
        list(load(shard(tmp_path, [("0.json", b"[" * 200_000)])))
    with pytest.raises(ShardSafeError, match="brace_names"):
        load(f"{tmp_path}/{{0..999999999999}}.tar")


def test_names_cannot_drive_the_terminal(tmp_path):
    with pytest.raises(ShardError) as caught:
        list(load(shard(tmp_path, [("\x1b[2J\x07.cls", b"x")])))
    assert str(caught.value).isprintable()
    assert "\\x1b[2J" in str(caught.value)


@pytest.mark.parametrize("world_size", [1, 2, 9])
def test_skip_keeps_the_positions_of_a_published_index(tmp_path, world_size):
    members = [entry("folder", type=tarfile.DIRTYPE), *basic(300)[0]]
    path = tmp_path / "data.tar"
    main(["index", shard(tmp_path, members[1:101] + members[:1] + members[101:])])
    blob = bytearray(path.read_bytes())
    blob[50 * 2048] ^= 1  # the folder's header, which is no record
    blob[512 + 199 * 2048 : 512 + 202 * 2048] = bytes(3 * 2048)
    path.write_bytes(blob)
    (tmp_path / "sizes.json").write_text('{"data.tar": 100}')
    with pytest.warns(ShardSafeWarning) as caught:
        parts = by_rank(load(path, on_error="skip", remainder="keep"), world_size)
    assert flat(parts) == [n for n in range(300) if n not in (199, 200, 201)]
    assert "offset 102400" in "".join(str(warning.message) for warning in caught)


def test_skip_reports_a_checksum_that_fails_after_the_last_record(tmp_path):
    path = tmp_path / "data.tgz"
    path.write_bytes(gzip.compress(pack(basic(254)[0]), 0))
    main(["index", str(path)])
    path.write_bytes(path.read_bytes().replace(b"caption 7\0", b"caption 8\0"))
    with pytest.warns(ShardSafeWarning) as caught:
        list(load(path, on_error="skip", max_error_rate=1))
    assert "may be wrong" in str(caught[0].message)


def test_links_in_a_compressed_shard_take_a_few_passes(tmp_path):
    files = [(f"{i}.txt", b"%d" % i * 9000) for i in range(200)]
    links = [entry(f"l{i}.txt", type=tarfile.LNKTYPE, linkname=f"{199 - i}.txt") for i in range(200)]
    (tmp_path / "data.tgz").write_bytes(packed := gzip.compress(pack(files + links), 0))
    before = traffic.total
    texts = [row["txt"] for row in load(tmp_path / "data.tgz")]
    assert texts[200:] == texts[199::-1]
    assert traffic.total - before < 5 * len(packed)


def test_a_cards_features_drop_nothing_silently(tmp_path):
    shard(tmp_path, [(f"{i}.json", json.dumps({"a": 1} if i < 5 else {"a": 0.5, "b": 2}).encode()) for i in range(6)])

    def last_under(dtype):
        columns = [{"name": "json", "struct": [{"name": "a", "dtype": dtype}]}]
        columns += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
        (tmp_path / "README.md").write_text(f"---\ndataset_info: {json.dumps({'features': columns})}\n---\n")
        return list(hf_shardsafe.load_dataset(str(tmp_path), split="train", streaming=True))[-1]["json"]

    assert last_under("int64") == {"a": 0.5, "b": 2}  # only the stock builder's guess
    with pytest.warns(ShardSafeWarning, match="keys inside 'json'"):
        assert last_under("float64") == {"a": 0.5}
    with pytest.raises(ShardSafeError, match="does not fit float64"):
        list(load(shard(tmp_path, [("0.cls", b"%d" % (2**53 + 1))]), features=Features({"cls": Value("float64")})))


def test_a_label_with_a_bom_and_a_tar_with_no_record(tmp_path):
    assert numbers(load(shard(tmp_path, [("0.cls", b"\xef\xbb\xbf7\r\n")]))) == [7]
    with pytest.warns(ShardSafeWarning, match="KEY.FIELD"):
        assert list(load(shard(tmp_path, [("one", b"1"), ("two", b"2")]))) == []


@pytest.mark.parametrize("declared", ["features", "cast after a map", "built"])
def test_a_member_that_does_not_fit_its_feature_is_skipped(tmp_path, declared):
    path = shard(tmp_path, [(f"{n}.cls", b"cat" if n == 2 else b"%d" % n) for n in range(5)])
    features = Features({"cls": Value("int64")})
    with pytest.warns(ShardSafeWarning) as caught:
        if declared == "cast after a map":
            words = load(path, features=Features({"cls": Value("string")}), on_error="skip")
            rows = list(
                words.map(lambda row: {"cls": row["cls"] if row["cls"] == "cat" else int(row["cls"])}).cast(features)
            )
        else:
            rows = list(load(path, features=features, on_error="skip", streaming=declared == "features"))
    assert [row["cls"] for row in rows] == [0, 1, 3, 4]
    assert "'cls' does not fit its feature" in str(caught[0].message)
