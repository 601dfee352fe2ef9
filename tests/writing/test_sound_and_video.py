"""Real sound and video, made by ffmpeg and decoded by torchcodec, through reading, `write`, `pack` and `verify`."""

import json
import shutil
import subprocess
from functools import partial

import datasets
import numpy as np
import pytest
from support.shard_cases import pack
from support.shards import load, unregistered
from support.written import loaded, members

from hf_shardsafe import ShardSafeWarning, write
from hf_shardsafe.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")]

SOUNDS, VIDEOS = ["wav", "flac", "mp3", "ogg", "opus", "m4a"], ["mp4", "mkv"]
CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "mp3", "ogg": "vorbis", "opus": "opus"}
INTERLEAVE_ALL = partial(datasets.interleave_datasets, stopping_strategy="all_exhausted")
TONE = (np.sin(np.arange(16_000) / 17) / 2).astype(np.float32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The path of a file of each format: two seconds of stereo at 48 kHz, or 20 frames."""
    folder = tmp_path_factory.mktemp("media")
    line = ["ffmpeg", "-nostdin", "-v", "error", "-f", "lavfi", "-i", "anoisesrc=duration=2:seed=1"]
    line += ["-f", "lavfi", "-i", "testsrc2=size=64x48:rate=10:duration=2"]
    for extension in SOUNDS:
        line += ["-map", "0", "-ac", "2", "-movflags", "faststart", f"a.{extension}"]
    line += ["-map", "1", "-movflags", "faststart", "a.mp4", "-map", "1", "a.mkv"]
    subprocess.run(line, cwd=folder, check=True, timeout=60)
    return {extension: folder / f"a.{extension}" for extension in SOUNDS + VIDEOS}


@pytest.fixture
def shard(files, tmp_path):
    def make(*extensions):
        (tmp_path / "a.tar").write_bytes(pack([(f"a.{one}", files[one].read_bytes()) for one in extensions]))
        return tmp_path / "a.tar"

    return make


def first(dataset):
    return next(iter(dataset))


def content(value):
    return (value[:] if hasattr(value, "get_frame_at") else value.get_all_samples().data).tolist()


def test_reading_gives_what_stock_gives(shard):
    extensions = [*CODECS, *VIDEOS]
    path = shard(*extensions)
    with unregistered():
        stock = first(datasets.load_dataset("webdataset", data_files=str(path), split="train", streaming=True))
    for ours in (first(load(path)), load(path, streaming=False)[0]):
        assert [one for one in extensions if content(ours[one]) != content(stock[one])] == []


@pytest.mark.parametrize(
    "steps",
    [lambda ds: ds, lambda ds: ds.filter(lambda row: row["mp3"]["sampling_rate"] and len(row["mp4"])), iter],
    ids=["unread", "read", "rows"],
)
def test_unchanged_files_keep_their_bytes(shard, tmp_path, steps):
    write(steps(load(shard(*CODECS, *VIDEOS))), tmp_path / "out")
    assert members(tmp_path / "out") == members(tmp_path)


@pytest.mark.parametrize("named", [True, False], ids=["paths", "bytes"])
def test_a_column_of_several_formats_names_each_file_for_its_own(files, tmp_path, named):
    extensions = ["wav", "flac", "mp3", "m4a"]
    values = [str(files[one]) if named else files[one].read_bytes() for one in extensions]
    features = datasets.Features({"audio": datasets.Audio()})
    with pytest.warns(ShardSafeWarning, match="'audio' is read back as"):
        write(datasets.Dataset.from_dict({"audio": values}, features=features), tmp_path / "out")
    found = {name.partition(".")[2]: data for name, data in members(tmp_path / "out").items()}
    assert found == {f"audio.{one}": files[one].read_bytes() for one in extensions}
    rows = zip(loaded(tmp_path / "out"), extensions, strict=True)
    assert [row[f"audio.{one}"]["sampling_rate"] for row, one in rows] == [48_000] * 4


def test_samples_get_the_format_of_their_column(tmp_path):
    row = {one: {"array": TONE, "sampling_rate": 16_000} for one in CODECS}
    write([{**row, "pcm": {"array": (TONE * 2**15).astype(np.int16), "sampling_rate": 16_000}}], tmp_path / "out")
    read = first(loaded(tmp_path / "out"))
    assert {one: read[one].metadata.codec.removesuffix("float") for one in CODECS} == CODECS
    for lossless in ("wav", "flac", "pcm.wav"):
        assert read[lossless]["array"] == pytest.approx(TONE, abs=1e-4)


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds,
        lambda ds: ds.map(lambda row: {"n": 1}),
        lambda ds: ds.map(lambda row: {"n": len(row["flac"]["array"])}),
    ],
    ids=["declared", "unread", "read"],
)
@pytest.mark.parametrize(
    ("cast", "shape"), [({"sampling_rate": 16_000}, (2, 32_000)), ({"num_channels": 1}, (1, 96_000))]
)
def test_a_cast_of_sound_is_kept(shard, tmp_path, steps, cast, shape):
    write(steps(load(shard("flac")).cast_column("flac", datasets.Audio(**cast))), tmp_path / "out")
    assert first(loaded(tmp_path / "out"))["flac"].get_all_samples().data.shape == shape


@pytest.mark.parametrize("combine", [datasets.concatenate_datasets, INTERLEAVE_ALL], ids=["concatenate", "interleave"])
def test_a_mapped_copy_gives_values_of_the_same_type(shard, combine):
    dataset = load(shard("wav"))
    mapped = dataset.map(lambda row: {"wav": {"array": TONE, "sampling_rate": 16_000}}, features=dataset.features)
    stored, made = (row["wav"] for row in combine([dataset, mapped]))
    assert type(made) is type(stored)
    assert made["array"] == pytest.approx(TONE, abs=1e-4)


@pytest.mark.parametrize(("extensions", "kind"), [(SOUNDS, "AudioDecoder"), (VIDEOS, "VideoDecoder")])
def test_pack_keeps_each_format_and_verify_passes_it(files, tmp_path, extensions, kind):
    (tmp_path / "in").mkdir()
    for one in extensions:
        shutil.copy(files[one], tmp_path / "in" / f"{one}.{one}")
    assert main(["pack", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert members(tmp_path / "out") == {f"{one}.{one}": files[one].read_bytes() for one in extensions}
    assert [type(row[row["__key__"]]).__name__ for row in loaded(tmp_path / "out")] == [kind] * len(extensions)
    assert main(["verify", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize("extension", SOUNDS + VIDEOS)
def test_verify_lists_a_file_that_is_cut(files, tmp_path, capsys, extension):
    whole = files[extension].read_bytes()
    records = [(f"whole.{extension}", whole), (f"cut.{extension}", whole[: len(whole) * 3 // 4])]
    (tmp_path / "a.tar").write_bytes(pack(records))
    assert main(["verify", str(tmp_path / "a.tar"), "--json"]) == 1
    assert [problem["key"] for problem in json.loads(capsys.readouterr().out)["problems"]] == ["cut"]


@pytest.mark.parametrize("is_ours", [True, False])
def test_decoders_survive_a_shuffle_that_has_no_room_for_them(files, tmp_path, is_ours):
    def decoded(batch):
        stored = {"bytes": files["flac"].read_bytes(), "path": None}
        return {"flac": batch["flac"] if is_ours else [datasets.Audio(sampling_rate=8000).decode_example(stored)] * 2}

    (tmp_path / "a.tar").write_bytes(pack([(f"{n}.flac", files["flac"].read_bytes()) for n in range(6)]))
    dataset = load(tmp_path / "a.tar", limits={"buffer_bytes": 1 << 19})
    dataset = dataset.cast_column("flac", datasets.Audio(sampling_rate=8000)).map(decoded, batched=True, batch_size=2)
    with pytest.warns(ShardSafeWarning, match="temporary file|held past") as caught:
        assert [len(row["flac"]["array"]) for row in dataset.shuffle(seed=0)] == [16_000] * 6
    assert any("held past" in str(one.message) for one in caught) != is_ours
