"""A fault of the machine is never taken for a fault of a record."""

import errno
import io
import sys

import datasets
import pytest
from PIL import Image, features
from support.shard_cases import pack, picture
from support.shards import load
from support.written import members

import hf_shardsafe
from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.cli.main import main


@pytest.fixture
def shard(tmp_path):
    """Sound, and a broken picture in the last record."""
    files = [("a.wav", b"RIFF"), ("a.png", picture(0)), ("b.wav", b"RIFF"), ("b.png", picture(1)[:40])]
    (tmp_path / "a.tar").write_bytes(pack(files))
    return tmp_path / "a.tar"


@pytest.fixture(params=["RuntimeError", "OSError"])
def broken_codec(request, tmp_path, monkeypatch):
    """A torchcodec that fails as a build for another torch does."""
    (tmp_path / "torchcodec").mkdir()
    (tmp_path / "torchcodec" / "__init__.py").write_text(f"raise {request.param}('Could not load libtorchcodec.')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(datasets.config, "TORCHCODEC_AVAILABLE", True)
    for name in [name for name in sys.modules if "torchcodec" in name]:
        monkeypatch.delitem(sys.modules, name)


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds,
        lambda ds: ds.map(lambda row: {"rate": row["wav"]["sampling_rate"]}, on_error="skip"),
        lambda ds: ds.decode(False).map(lambda row: None).cast_column("wav", datasets.Audio()),
        lambda ds: ds.select_columns("__key__").map(lambda row: __import__("torchcodec"), on_error="skip"),
    ],
    ids=["decoder", "read by a function", "cast", "imported by a function"],
)
def test_a_library_that_cannot_be_loaded_is_not_skipped(shard, broken_codec, steps):
    with pytest.raises(Exception, match="libtorchcodec") as raised:
        next(iter(steps(load(shard, on_error="skip"))))
    assert not isinstance(raised.value, hf_shardsafe.ShardSafeError)


def test_the_commands_keep_sound_that_they_cannot_decode(shard, broken_codec, tmp_path, capsys):
    assert main(["verify", str(shard)]) == 1
    out, err = capsys.readouterr()
    assert "libtorchcodec" in err
    assert "b.png" in out
    assert "1 problem" in out
    assert main(["repack", str(shard), str(tmp_path / "out"), "--on-error", "skip"]) == 0
    assert members(tmp_path / "out").keys() == {"a.wav", "a.png"}


def test_a_decoder_that_runs_out_of_file_handles_is_not_skipped(shard):
    def exhausted(data):
        raise OSError(errno.EMFILE, "Too many open files")

    class Custom(hf_shardsafe.WebDataset):
        DECODERS = {"wav": exhausted}  # noqa: RUF012

    with pytest.raises(OSError, match="Too many open files"):
        list(Custom(data_files=str(shard), on_error="skip").as_streaming_dataset("train"))


def test_a_format_that_this_pillow_lacks_is_not_skipped(tmp_path, monkeypatch):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4)).save(buffer, "webp")
    (tmp_path / "a.tar").write_bytes(pack([("a.webp", buffer.getvalue()[:20]), ("b.webp", buffer.getvalue())]))
    with pytest.warns(ShardSafeWarning, match="[Ss]kipp"):
        assert [row["__key__"] for row in load(tmp_path / "a.tar", on_error="skip")] == ["b"]
    monkeypatch.delitem(Image.OPEN, "WEBP")
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "WEBP"])
    monkeypatch.setattr(features, "get_supported", list)
    with pytest.raises(ImportError, match="webp"):
        list(load(tmp_path / "a.tar", on_error="skip"))
