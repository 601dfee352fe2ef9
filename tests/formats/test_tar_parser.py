"""Our parser against `tarfile`."""

import gzip
import io
import json
import tarfile
from itertools import groupby

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.memory_file import Memory
from support.shard_cases import basic, entry, pack
from support.shards import flat

from hf_shardsafe import ShardError
from hf_shardsafe.decode.members import load_json
from hf_shardsafe.formats.base import CorruptRecord, ParseOptions, no_field
from hf_shardsafe.formats.tar import reader
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.formats.tar.names import split_name

TAR = Tar()


def parse(data, start=0, stop=None, chunk=1 << 16, **options):
    with TAR.opened(Memory(data)) as file:
        return flat(TAR.read(file, start, stop, ParseOptions(**options), chunk))


def contents(records):
    return [(key, dict(zip(fields, payloads, strict=True))) for key, fields, payloads, *_ in records]


def oracle(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members = [(member.name, archive.extractfile(member).read()) for member in archive if member.isfile()]
    named = [
        (f"{name[: len(name) - len(base)]}{base.partition('.')[0]}", base, body)
        for name, body in members
        for base in [name.rpartition("/")[2]]
    ]
    return [
        (key, {base.partition(".")[2]: body for _, base, body in run}) for key, run in groupby(named, lambda m: m[0])
    ]


@st.composite
def shards(draw):
    stem = draw(st.sampled_from(["", "a.b/", "./", "é写 ", "x" * 97, "d" * 90 + "/", "\udce9"]))
    fmt = draw(st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    layouts = st.lists(st.sampled_from(["cls", "txt", "left.png", "a"]), min_size=1, unique=True)
    usual, members = draw(layouts), []
    mtime, size = draw(st.sampled_from([1, 1.5])), draw(st.sampled_from([0, 1, 511, 512, 513, 30_000]))
    odd = draw(st.dictionaries(st.integers(0, 60), layouts, max_size=3))
    decoy = pack([("9.txt", b"x")])[:1024] if draw(st.booleans()) else None
    for number in range(draw(st.integers(0, 60))):
        for field in odd.get(number, usual):
            data = decoy if decoy and number in odd else bytes([number + 1]) * (size + number % 2)
            members.append(entry(f"{stem}{number}.{field}", data, mtime=mtime))
        if number + 1 in odd:
            members.append(entry(f"folder{number}", type=tarfile.DIRTYPE))
    return pack(members, fmt, encoding="utf-8"), decoy is not None


@pytest.mark.slow
@given(shards(), st.sampled_from([1, 1 << 14, 1 << 20]), st.data())
def test_records_equal_tarfiles_in_any_span(shard, chunk, data):
    blob, _ = shard
    records = parse(blob, chunk=chunk)
    assert contents(records) == oracle(blob)
    assert contents(parse(gzip.compress(blob, 1), chunk=chunk)) == oracle(blob)
    assert [record[3] for record in parse(blob, chunk=1, wanted=no_field)] == [record[3] for record in records]
    if records:
        first, last = sorted(data.draw(st.integers(0, len(records) - 1)) for _ in range(2))
        assert contents(parse(blob, records[first][3], records[last][3], chunk)) == contents(records[first:last])


@pytest.mark.slow
@given(shards(), st.data())
def test_byte_cuts_find_true_boundaries(shard, data):
    blob, has_decoy = shard
    starts = {record[3] for record in parse(blob)}
    cut = TAR.boundary(Memory(blob), data.draw(st.integers(1, len(blob))), ParseOptions())
    if cut is None or cut in starts:
        assert contents(parse(blob, 0, cut) + (parse(blob, cut) if cut else [])) == oracle(blob)
    else:
        assert has_decoy
        with pytest.raises(ShardError, match="nested"):
            parse(blob, 0, cut)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("wanted", [None, no_field])
def test_a_cut_at_any_byte_is_an_error_unless_only_padding_is_lost(fmt, wanted):
    key = "{:04d}" if fmt == tarfile.USTAR_FORMAT else "k" * 120 + "{:04d}"
    blob = pack(basic(3, key=key)[0], fmt)
    whole, end = contents(parse(blob, wanted=wanted)), -(-len(blob.rstrip(b"\0")) // 512) * 512
    for length in range(end + 1024):
        if length < end + 512:
            with pytest.raises(ShardError, match=r"memory\.tar"):
                parse(blob[:length], wanted=wanted)
        else:
            assert contents(parse(blob[:length], wanted=wanted)) == whole


def test_a_cut_at_any_byte_of_a_gzip_shard_is_an_error():
    blob = gzip.compress(pack(basic(20)[0]))
    for length in range(len(blob)):
        with pytest.raises(ShardError, match=r"memory\.tar"):
            parse(blob[:length])


def test_a_scan_and_a_read_that_skip_damage_agree_on_a_cut_gzip_shard():
    blob, usual = pack(basic(3)[0]), frozenset(parse(pack(basic(1)[0]))[0].fields)
    for length in range(2048, 4096 + 1, 64):
        cut = gzip.compress(blob, 0)[: length + 15]  # stored as it is, after 15 bytes of headers
        scanned, read = (parse(cut, skip=True, usual=usual, wanted=wanted) for wanted in (no_field, None))
        assert [(type(item), item.offset) for item in scanned] == [(type(item), item.offset) for item in read]


@pytest.mark.slow
@pytest.mark.parametrize("record", [0, 37, 99])
def test_any_flipped_header_byte_is_caught_by_both_readers(record):
    blob = pack(basic(100)[0])
    for at in range(record * 2048, record * 2048 + 512):
        if not 154 <= at % 512 <= 155:  # the two bytes after the checksum's digits are outside it
            with pytest.raises(ShardError):
                parse(blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :])


@pytest.mark.slow
@given(st.integers(0, 120), st.integers(1, 9), st.sampled_from([0, 0x55]))
def test_skipping_gives_only_whole_records_and_spans_agree(block, blocks, filler):
    blob = bytearray(pack(basic(30)[0]))
    blob[block * 512 : (block + blocks) * 512] = bytes([filler]) * 512 * blocks
    options = {"skip": True, "usual": frozenset({"cls", "txt"})}
    items = parse(bytes(blob), **options)
    good = [item for item in items if not isinstance(item, CorruptRecord)]
    assert {fields for _, fields, *_ in good} == {("cls", "txt")}
    assert len(good) >= 30 - blocks // 4 - 2
    edges = [0, *(item.offset if isinstance(item, CorruptRecord) else item[3] for item in items[1:]), None]
    for number, item in enumerate(items):
        (again,) = parse(bytes(blob), edges[number], edges[number + 1], **options)
        assert (
            isinstance(again, CorruptRecord)
            if isinstance(item, CorruptRecord)
            else contents([again]) == contents([item])
        )


def test_runs_of_small_records_take_the_bulk_path(monkeypatch):
    runs = []
    monkeypatch.setattr(reader, "parse_run", lambda *args, real=reader.parse_run: runs.append(real(*args)) or runs[-1])
    for fmt, mtime in ((tarfile.USTAR_FORMAT, 1), (tarfile.PAX_FORMAT, 1.5)):
        runs.clear()
        parse(pack([entry(name, data, mtime=mtime) for name, data in basic(1000)[0]], fmt))
        assert sum(len(run.keys) for run in runs if run) > 950


@pytest.mark.parametrize("odd", [b"", b"\0", b"ab\0", b"a\0b", b"x" * 512, b"x" * 513])
def test_short_payloads_come_whole_whatever_they_and_their_padding_hold(odd):
    members = [(f"{number:04d}.bin", odd if number == 300 else b"%d" % number) for number in range(400)]
    blob = bytearray(pack(members, tarfile.USTAR_FORMAT))
    for padding in (0, 0x55):
        blob[100 * 512 + 512 + 2] = padding  # just after the two bytes of record 50
        records = parse(bytes(blob), 0, len(blob.rstrip(b"\0")) + 511 & -512, chunk=1 << 20)
        assert [record.payloads[0] for record in records] == [data for _, data in members]


@pytest.mark.parametrize("fmt", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gib(fmt, tmp_path):
    from support.shards import load

    big = tarfile.TarInfo("0000.bin")
    big.size = (9 << 30) + 1
    with (tmp_path / "big.tar").open("wb") as file:
        file.write(big.tobuf(fmt))
        file.seek((9 << 30) + 512, 1)
        file.write(pack(basic(2)[0]))
    dataset = load(tmp_path / "big.tar", columns=["cls"])
    assert [row["cls"] for row in dataset] == [0, 1]
    assert len(dataset) == 2


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(2**63 - 2, 2**65) | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@pytest.mark.slow
@given(json_values.map(json.dumps).map(str.encode) | st.text('[]{}",:.0123456789eE+-\\u tfn').map(str.encode))
@example(b"1e999")
@example(b"-0")
@example(b"-9223372036854775809")
@example(b'"\\ud800"')
@example(b'{"a": 1, "a": 2}')
@example('{"é": 1}'.encode("utf-16"))
@example(b"0.1000000000000000055511151231257827")
def test_json_is_parsed_exactly_as_the_standard_library_does(text):
    try:
        expected = json.loads(text)
    except ValueError:
        with pytest.raises(ValueError):
            load_json(text)
    else:
        assert repr(load_json(text)) == repr(expected)


ODD_NAMES = ["{}", "a.{}", "a.b/{}.5", ".{}", "d/.{}", "{}.json", "./{}", "Thumbs{}"]


@pytest.mark.slow
@given(
    st.lists(st.sampled_from(["cls", "gz", "json.gz", "x.png"]), min_size=1, max_size=2, unique=True),
    st.sampled_from(ODD_NAMES),
    st.dictionaries(st.integers(0, 39), st.sampled_from(ODD_NAMES), max_size=2),
    st.sampled_from(["first", "last"]),
    st.booleans(),
)
@settings(max_examples=60)
def test_both_readers_follow_the_key_rule(fields, usual, odd, key_split, keep_hidden):
    names = [f"{odd.get(number, usual).format(number)}.{field}" for number in range(40) for field in fields]
    split = filter(None, (split_name(name, key_split, keep_hidden) for name in names))
    expected = [(key, tuple(part.field for part in parts)) for key, parts in groupby(split, lambda part: part.key)]
    assume(expected and all(len(set(found)) == len(found) for _, found in expected))
    blob = pack([(name, b"x") for name in names])
    rule = {"key_split": key_split, "keep_hidden": keep_hidden, "unsorted": True}
    for chunk in (1, 1 << 15):
        assert [(record.key, record.fields) for record in parse(blob, chunk=chunk, **rule)] == expected


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("a.b/cat.0.jpg", ("a.b/cat", "0.jpg"), ("a.b/cat.0", "jpg")),
        ("cat.0.json.gz", ("cat", "0.json.gz"), ("cat.0", "json.gz")),
        ("cat.0.gz", ("cat", "0.gz"), ("cat.0", "gz")),
        ("a.b/.cat.jpg", None, None),
        ("a.b/LICENSE", None, None),
    ],
)
def test_where_a_key_ends(name, first, last):
    assert (split_name(name, "first"), split_name(name, "last")) == (first, last)


def test_no_cut_by_bytes_falls_inside_a_record_that_holds_a_link():
    members = [entry("v1.0", type=tarfile.DIRTYPE)]
    for number in range(12):
        between = [
            entry(f"to{number}.x", type=tarfile.SYMTYPE, linkname="v1.0"),
            entry("0.cls", type=tarfile.LNKTYPE, linkname="0.cls"),
            entry(f"{number}.same", type=tarfile.SYMTYPE, linkname="0.cls"),
            entry(f".{number}.txt.swp"),
        ][number % 4]
        record = [entry(f"{number}.cls", b"1"), entry(f"{number}.txt", b"x")]
        record.insert(number % 3, between)
        members += record
    blob = pack(members)
    whole = contents(parse(blob))
    assert [key for key, _ in whole] == [str(number) for number in range(12)]
    cuts = [TAR.boundary(Memory(blob), offset, ParseOptions()) or len(blob) for offset in range(1, len(blob), 512)]
    assert cuts == sorted(cuts)
    assert len(set(cuts)) > 8
    for cut in set(cuts) - {len(blob)}:
        assert contents(parse(blob, 0, cut) + parse(blob, cut)) == whole


@pytest.mark.parametrize("chunk", [1, 1 << 15])
def test_sizes_stand_in_for_unwanted_members(chunk):
    members = [*basic(40)[0], entry("0040.txt", type=tarfile.SYMTYPE, linkname="0039.txt")]
    records = parse(pack(members), chunk=chunk, wanted="cls".__eq__, sizes=True)
    assert [tuple(record.payloads) for record in records[::13]] == [(b"0", 9), (b"13", 10), (b"26", 10), (b"39", 10)]
    assert list(records[-1].payloads) == [10]
