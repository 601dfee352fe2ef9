"""A local shuffle parses its slices together. That must never change a row, or hide an error."""

import os
import resource
import tarfile

import pytest
from datasets import interleave_datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shard_cases import entry, pack
from support.shards import change_unnoticed, load, members_of, numbers, write_shards

from hf_shardsafe import ShardSafeError
from hf_shardsafe.cli.main import main
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.index import offsets, scan
from hf_shardsafe.reader import gather
from hf_shardsafe.sources import shard_windows

ODDITIES = {
    "none": members_of,
    "pax": lambda n: [entry(name, data, mtime=1.5) for name, data in members_of(n)],
    "the same keys in each shard": lambda n: [(f"{n % 2}.cls", b"%d" % n)],
    "folders": lambda n: [entry(f"d{n}", type=tarfile.DIRTYPE)] * (n % 40 == 0) + members_of(n),
    "optional field": lambda n: members_of(n, payload=n % 3),
    "fields in another order": lambda n: members_of(n)[:: -1 if n % 50 == 7 else 1],
    "names of every length": lambda n: [(f"{'k' * (n % 110)}{n}.cls", b"%d" % n)],
    "nested headers": lambda n: [*members_of(n), (f"{n:06d}.bin", pack(members_of(0)) * (n % 30 == 0))],
}


def write(folder, counts, members):
    return write_shards(folder, counts, fmt=tarfile.PAX_FORMAT, members=members)


@pytest.mark.slow
@pytest.mark.parametrize("oddity", ODDITIES)
@settings(max_examples=12)
@given(
    counts=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    buffer_size=st.integers(1, 300),
    skipped=st.integers(0, 50),
    bunch=st.sampled_from([1 << 13, 1 << 16, 1 << 22]),
    on_error=st.sampled_from(["raise", "skip"]),
)
def test_rows_are_those_of_the_general_reader(tmp_path_factory, oddity, counts, buffer_size, skipped, bunch, on_error):
    files = write(tmp_path_factory.mktemp("shards"), counts, ODDITIES[oddity])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "_BUNCH_BYTES", bunch)
        patch.setattr(shard_windows, "_WINDOWS_LOCATED", 3)
        for module in (offsets, scan):
            patch.setattr(module, "PAGE_RECORDS", 16)
        dataset = load(files, on_error=on_error).shuffle(seed=1, buffer_size=buffer_size).skip(skipped)
        rows = list(iter(dataset))
        patch.setattr(Tar, "parses_joined", False)
        assert rows == list(iter(dataset))
    assert len(set(numbers(rows))) == len(rows) == max(sum(counts) - skipped, 0)


@pytest.mark.slow
@pytest.mark.parametrize("oddity", ["none", "pax", "the same keys in each shard"])
def test_only_the_last_record_of_a_plain_shard_is_read_apart(tmp_path, monkeypatch, oddity):
    apart = []
    monkeypatch.setattr(gather, "read_span", lambda *a, real=gather.read_span: apart.append(a[2:5]) or real(*a))
    dataset = load(write(tmp_path, [700, 500], ODDITIES[oddity])).shuffle(seed=0, buffer_size=500)
    assert sorted(numbers(dataset)) == list(range(1200))
    assert sorted(apart) == [(0, 699, 700), (1, 499, 500)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda blob: blob[: 2048 * 300] + b"X" + blob[2048 * 300 + 1 :], "corrupt"),
        (lambda blob: blob[: 2048 * 300] + blob[:2048] + blob[2048 * 301 :], "stale"),
        (lambda blob: blob[: 2048 * 600] + b"X" + blob[2048 * 600 + 1 :], "corrupt"),
    ],
    ids=["a header", "another record", "the end blocks"],
)
def test_a_change_that_keeps_the_size_and_the_time_is_an_error(tmp_path, change, message):
    pattern, shard = write_shards(tmp_path, [600]), tmp_path / "shard-000.tar"
    assert main(["index", str(tmp_path)]) == 0
    dataset = load(pattern).shuffle(seed=0)
    assert len(numbers(dataset)) == 600
    change_unnoticed(shard, change)
    with pytest.raises(ShardSafeError, match=rf"shard-000\.tar.*{message}"):
        numbers(dataset)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"index": "off"}])
@pytest.mark.parametrize("compress", [False, True])
def test_many_shuffled_sources_fit_the_limit_on_open_files(tmp_path, few_descriptors, options, compress):
    dataset = load(write_shards(tmp_path, [20] * 16, compress=compress), **options)
    sources = [dataset.shuffle(seed=seed, buffer_size=128) for seed in range(24)]
    mixed = interleave_datasets(sources, stopping_strategy="all_exhausted")
    assert set(numbers(iter(mixed))) == set(range(320))


@pytest.mark.slow
@pytest.mark.parametrize("held", [True, False])
def test_a_shard_that_changes_during_a_shuffle_is_an_error(tmp_path, monkeypatch, held):
    rows = iter(load(write_shards(tmp_path, [2000])).shuffle(seed=0, buffer_size=200))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20 if held else 0)
    next(rows)
    write_shards(tmp_path, [2000])
    with pytest.raises(ShardSafeError, match="changed while in use"):
        list(rows)
