"""Long video and sound, made by ffmpeg, is fetched by the clip, and decodes as in stock."""

import pickle
import random
import shutil
import subprocess

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shard_cases import pack
from support.shards import load
from support.written import members

from hf_shardsafe import ShardSafeError, browse, write
from hf_shardsafe.cli.main import main
from hf_shardsafe.decode.clips import MemberFile, clip_decoder
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.reader.deferring import already_fetched
from hf_shardsafe.storage.shard import traffic

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")]

NEVER_SCAN = {"local_scan_bytes": 0, "remote_scan_bytes": 0}
RECORDS = 3
UNEVEN = "-vf select=gt(random(0)\\,0.3) -vsync vfr"
#: Each file's options for ffmpeg, and whether its header tells what a scan would find.
ENCODED = {
    "with_sound.mp4": ("-g 15 -movflags faststart", True),
    "open_groups.mp4": ("-an -x264-params open-gop=1:keyint=15", True),
    "ntsc.mov": ("-an -r 30000/1001 -c:v mpeg4 -bf 2", True),
    "no_edits.mp4": ("-an -use_editlist 0", True),
    "negative_delays.mp4": ("-an -movflags negative_cts_offsets", True),
    "only_key_frames.mov": ("-an -c:v mjpeg", True),
    "uneven.mp4": (f"-an {UNEVEN} -bf 0 -g 15", True),
    "uneven_and_reordered.mp4": (f"-an {UNEVEN}", False),
    "fragments.mp4": ("-an -g 15 -movflags frag_keyframe", False),
    "two_tracks.mp4": ("-map 0 -map 0", False),
}
COPIED = {"trimmed.mp4": "-ss 0.77", "delayed.mp4": "-itsoffset 0.5"}


def ffmpeg(folder, line):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *line.split()], cwd=folder, check=True, timeout=120)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    outputs = " ".join(f"{options} {name}" for name, (options, _) in ENCODED.items())
    ffmpeg(folder, f"-f lavfi -i testsrc2=64x48:30:2 -f lavfi -i sine=d=2.2 {outputs}")
    for name, options in COPIED.items():
        ffmpeg(folder, f"{options} -i with_sound.mp4 -c copy {name}")
    ffmpeg(folder, "-f lavfi -i testsrc2=96x64:10:120,noise=alls=60:allf=t -c:v mpeg4 -q:v 2 -g 10 long.mp4")
    ffmpeg(folder, "-i long.mp4 -c copy long.mkv")
    ffmpeg(folder, "-f lavfi -i anoisesrc=d=60:seed=1 -ac 2 long.wav -ac 2 long.flac")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def videos(files, tmp_path_factory):
    """A folder with an indexed shard of long videos."""
    folder = tmp_path_factory.mktemp("videos")
    fields = {"cls": b"1", "mp4": files["long.mp4"]}
    (folder / "a.tar").write_bytes(
        pack([(f"{n}.{name}", data) for n in range(RECORDS) for name, data in fields.items()])
    )
    assert main(["index", str(folder)]) == 0
    return folder


@pytest.fixture
def url(hub, videos):
    hub.root = videos
    return f"{hub.files_url}/a.tar"


@pytest.fixture
def alone(hub, files):
    """Serves a shard with one of the files, and loads it."""

    def serve(name, **options):
        (hub.root / "a.tar").write_bytes(pack([(name, files[name])]))
        dataset = load(f"{hub.files_url}/a.tar", **options)
        hub.reset()
        return dataset

    return serve


def fetched(hub):
    return hub.stats().get("body_bytes", 0)


def stock(feature, data, path="long.mp4"):
    return feature.decode_example({"bytes": data, "path": path})


def content(played):
    return played.data.numpy().tobytes(), str(played.pts_seconds), str(played.duration_seconds)


def clip(video):
    return content(video.get_frames_played_in_range(60, 62))


@pytest.mark.parametrize("name", [*ENCODED, *COPIED])
def test_frames_and_metadata_equal_stocks(files, name):
    expected = stock(datasets.Video(), files[name], name)
    ours = clip_decoder(datasets.Video(), MemberFile(already_fetched(0, files[name])), name)
    assert (ours is not None) == (name in COPIED or ENCODED[name][1])
    if ours is None:
        return
    assert (len(ours), vars(ours.metadata)) == (len(expected), vars(expected.metadata))
    for number in random.Random(0).sample(range(len(expected)), len(expected)):
        assert content(ours.get_frame_at(number)) == content(expected.get_frame_at(number))
    assert content(ours.get_frames_played_in_range(0.7, 1.1)) == content(expected.get_frames_played_in_range(0.7, 1.1))
    assert content(ours.get_all_frames(fps=7)) == content(expected.get_all_frames(fps=7))


def test_a_cut_video_is_left_to_the_scan(files):
    cut = files["with_sound.mp4"][:-3000]
    assert clip_decoder(datasets.Video(), MemberFile(already_fetched(0, cut)), "a.mp4") is None


WAYS = {
    "in order": lambda url: (clip(row["mp4"]) for row in load(url)),
    "no index": lambda url: (clip(row["mp4"]) for row in load(url, index="off", limits=NEVER_SCAN)),
    "shuffled": lambda url: (clip(row["mp4"]) for row in load(url).shuffle(seed=0)),
    "map": lambda url: (row["clip"] for row in load(url).map(lambda row: {"clip": clip(row["mp4"])})),
    "filter": lambda url: (clip(row["mp4"]) for row in load(url).filter(lambda row: len(row["mp4"]))),
    "after the pass": lambda url: (clip(row["mp4"]) for row in list(load(url))),
    "browse": lambda url: (clip(row["mp4"]) for row in browse(load(url)).__getitems__([2, 0, 1])),
    "browse by key": lambda url: (clip(browse(load(url))[key]["mp4"]) for key in "012"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_clip_costs_a_small_part_of_its_video(hub, url, files, way):
    assert list(WAYS[way](url)) == [clip(stock(datasets.Video(), files["long.mp4"]))] * RECORDS
    assert fetched(hub) < RECORDS * len(files["long.mp4"]) / 5


def test_a_local_clip_reads_a_small_part_too(videos, files):
    before = traffic.total
    assert len(set(WAYS["in order"](videos / "a.tar"))) == 1
    assert traffic.total - before < RECORDS * len(files["long.mp4"]) / 5


@pytest.mark.parametrize(("name", "seconds"), [("long.mp4", 120), ("long.wav", 60), ("long.flac", 60)])
def test_a_duration_costs_a_header(hub, alone, name, seconds):
    assert browse(alone(name))[0][name[5:]].metadata.duration_seconds == seconds
    assert fetched(hub) < 1 << 20


@pytest.mark.parametrize("rate", [None, 16_000])
@pytest.mark.parametrize("extension", ["wav", "flac"])
def test_clips_of_sound_equal_stocks(hub, alone, files, extension, rate):
    name, feature = f"long.{extension}", datasets.Audio(sampling_rate=rate)
    (row,) = alone(name).cast_column(extension, feature)
    ours, expected = row[extension], stock(feature, files[name], name)
    for start in (50.3, 3, 55) if extension == "wav" else (1, 0):
        played = [content(one.get_samples_played_in_range(start, start + 1)) for one in (ours, expected)]
        assert played[0] == played[1]
        assert fetched(hub) < len(files[name]) / 5
        hub.reset()
    assert (ours["array"] == expected["array"]).all()


def test_matroska_is_fetched_whole_unless_seeks_may_be_approximate(hub, alone, files):
    data = files["long.mkv"]
    for feature, most in [(datasets.Video(), 1.05), (datasets.Video(seek_mode="approximate"), 0.2)]:
        (row,) = alone("long.mkv").cast_column("mkv", feature)
        assert clip(row["mkv"]) == clip(stock(feature, data))
        assert fetched(hub) < most * len(data)


@pytest.mark.parametrize("index", ["auto", "off"])
def test_reading_everything_fetches_it_once_and_comes_to_fetch_ahead(hub, url, files, monkeypatch, index):
    monkeypatch.setattr("hf_shardsafe.reader.deferring._BYTES_TO_JUDGE", 1)
    dataset = load(url, index=index, limits=NEVER_SCAN | {"buffer_bytes": 32 << 20}).repeat(3)
    hub.reset()
    were_at_hand = []
    for row in dataset:
        assert datasets.Video().encode_example(row["mp4"])["bytes"] == files["long.mp4"]
        were_at_hand.append(row["mp4"]._file._payload.held > 0)
    assert fetched(hub) < 1.02 * 3 * RECORDS * len(files["long.mp4"])
    assert (were_at_hand[0], were_at_hand[-1]) == (False, True)


def test_a_copy_or_a_new_shard_has_the_whole_video(url, files, tmp_path):
    dataset = load(url).take(1)
    (row,) = dataset
    assert clip(pickle.loads(pickle.dumps(row["mp4"]))) == clip(row["mp4"])
    write(dataset.filter(lambda row: clip(row["mp4"])), tmp_path / "out")
    assert members(tmp_path / "out")["0.mp4"] == files["long.mp4"]


def test_a_server_that_fails_in_a_clip_is_no_fault_of_the_record(hub, url):
    def play(row):
        video = row["mp4"]
        hub.options.error_every, hub.options.error_status = 1, 403
        return {"clip": clip(video)}

    with pytest.raises(ShardSafeError, match="403"):
        list(load(url, on_error="skip").take(1).map(play, on_error="skip"))


def test_a_damaged_video_names_its_record(hub, files):
    (hub.root / "a.tar").write_bytes(pack([("cut.mp4", files["long.mp4"][:-5000]), ("whole.mp4", files["long.mp4"])]))
    with pytest.raises(ShardSafeError, match=r"cannot decode the member 'cut\.mp4'"):
        list(load(f"{hub.files_url}/a.tar"))


CONTENT = random.Random(0).randbytes(1_000_003)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1_100_000), st.integers(0, 300_000)), max_size=12))
def test_a_view_gives_the_members_bytes_and_fetches_none_twice(reads):
    lengths = []

    def fetch(start, stop):
        lengths.append(stop - start)
        return CONTENT[start - 512 : stop - 512]

    file = MemberFile(Deferred(512, len(CONTENT), fetch))
    for offset, size in reads:
        file.seek(offset)
        assert file.read(size) == CONTENT[offset : offset + size]
    assert file[:] == CONTENT
    assert sum(lengths) == len(CONTENT)
