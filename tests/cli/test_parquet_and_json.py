"""The commands on Parquet and JSON Lines files."""

import pytest
from support.data_files import rows_of, spoil_group, write_files, write_rows
from support.shards import load, numbers

import hf_shardsafe
from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.errors import StaleIndexError
from hf_shardsafe.index import row_groups
from hf_shardsafe.sources.parquet import footers


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_folder_is_indexed_and_described(command, tmp_path, kind, monkeypatch, scans):
    files = write_files(tmp_path, kind, [30, 12])
    assert command("index", tmp_path, "--card", "--json")["records"] == 42
    assert command("index", files, "--json")["scanned"] == 0
    assert "num_examples: 42" in (tmp_path / "README.md").read_text()
    described = command("inspect", tmp_path, "--json")["splits"]["train"]
    assert (described["records"], described["index"]) == (42, "published")
    assert [rank["records"] for rank in command("explain", files, "--world-size", 2, "--json")["ranks"]] == [21, 21]
    assert "42 records in 2 shards: 0 problems" in command("verify", tmp_path)
    assert "repack is for tar" in command("repack", tmp_path, tmp_path.with_name("unwritten"), status=2)

    dataset = hf_shardsafe.load_dataset(tmp_path, split="train", streaming=True)
    scans.clear()
    monkeypatch.setattr(footers, "_fetch_footer", None)
    assert (len(dataset), scans) == (42, [])


def test_verify_lists_damage(command, tmp_path):
    write_files(tmp_path / "parquet", "parquet", [30, 12, 5])
    spoil_group(tmp_path / "parquet" / "train-0.parquet", 1)
    (tmp_path / "parquet" / "train-2.parquet").write_bytes(b"PAR1 and no more")
    report = command("verify", tmp_path / "parquet", "--json", status=1)
    assert [problem["problem"][:20] for problem in report["problems"]] == [
        "rows 10 to 19 (of ro",
        "the file is truncate",
    ]
    assert report["records"] == 32
    (path := tmp_path / "rows.jsonl").write_text('{"a": 1}\n{"a"\n{"a": 2}\n3\n')
    report = command("verify", path, "--json", status=1)
    assert [problem["problem"][:6] for problem in report["problems"]] == ["line 2", "line 4"]


def test_a_stale_index_of_parquet_files_is_never_believed(command, tmp_path, monkeypatch):
    files = write_files(tmp_path / "data", "parquet", [30, 12])
    command("index", files, "--output", tmp_path / "index")
    command("index", files)
    write_rows(tmp_path / "data" / "train-1.parquet", rows_of(30, 20))
    for index in ("auto", tmp_path / "index"):
        with pytest.warns(ShardSafeWarning, match="stale for '.*train-1.parquet'"):
            assert numbers(load(files, "parquet", index=index)) == list(range(50))
    assert "its index is stale" in command("verify", files, status=1)
    monkeypatch.setattr(row_groups.IndexedFile, "fits", lambda *_: True)  # as for a file of the same size
    with pytest.raises(StaleIndexError, match="has 20 rows, not 12"):
        list(load(files, "parquet"))
    (tmp_path / "data" / ".shardsafe" / "row-groups.parquet").write_bytes(b"cut")
    with pytest.warns(ShardSafeWarning, match="cut or corrupt"):
        assert len(load(files, "parquet")) == 50
