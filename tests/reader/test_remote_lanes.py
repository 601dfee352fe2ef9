"""The lanes of a shuffle of indexed remote shards fetch whole records, in ranges that are parsed as they come."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shards import load, members_of, write_shards

from hf_shardsafe.cli.main import main
from hf_shardsafe.reader import context
from hf_shardsafe.storage import retry
from hf_shardsafe.storage.prefetch import ReadAhead

BLOCKS = 128


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40))
def test_ranges_end_at_records_and_are_never_much_longer_than_asked(sizes):
    *offsets, stop = [7 + sum(sizes[:count]) for count in range(len(sizes) + 1)]
    cuts = ReadAhead(20, 50, 1).cut_at(offsets, stop).cuts
    assert cuts or max(sizes) > 20
    if cuts:
        assert cuts[-1] == stop
        assert set(cuts[:-1]) <= set(offsets)
        assert cuts[0] - offsets[0] <= 30
        assert all(0 < end - start <= 60 for start, end in itertools.pairwise(cuts))


@pytest.mark.slow
def test_a_block_takes_one_request_and_its_rows_are_right_through_dropped_connections(hub, monkeypatch):
    monkeypatch.setattr(context, "_LANE_CHUNK_BYTES", 1 << 15)  # so that a block of ten records comes in two ranges
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.005)

    def members(number):  # some runs cannot be parsed in bulk
        return members_of(number, 6000) + [(f"{number:06d}.txt", b"rare")] * (number % 97 == 0)

    def rows(dataset):
        return [(row["cls"], row["bin"], row["txt"]) for row in dataset.shuffle(seed=0, buffer_size=128)]

    local = write_shards(hub.root, [BLOCKS * 5] * 2, members=members)
    main(["index", str(hub.root)])
    expected, remote = rows(load(local)), load(f"{hub.files_url}/shard-{{000..001}}.tar")
    assert rows(remote) == expected
    hub.reset()
    assert rows(remote) == expected
    assert hub.stats()["files"] == BLOCKS
    hub.options.drop_every = 5
    assert rows(remote) == expected
    assert hub.stats()["drops"]
