"""Random clips of long videos from a loopback Hub, beside stock, and what it costs to play them whole."""

import subprocess

import data
import loopback
from support.hub_mock import HubMock

VIDEOS, SHARDS, LATENCY = 24, 2, 0.05
PROGRAM = """
import datasets, random, zlib, torchcodec
loader = datasets if arguments["stock"] else hf_shardsafe
dataset = loader.load_dataset("webdataset", data_files=arguments["files"], split="train", streaming=True)
chance, checksum, start, cpu = random.Random(0), 0, time.perf_counter(), time.process_time()
for row in dataset:
    video = row["mp4"]
    first = chance.uniform(0, video.metadata.duration_seconds - 2)
    if arguments["whole"]:  # a frame of each second, which lies in a group of its own
        frames = video[9::10]
    else:
        frames = video.get_frames_played_in_range(first, first + 2).data
    checksum = zlib.crc32(frames.numpy().tobytes(), checksum)
print([checksum, time.perf_counter() - start, time.process_time() - cpu])
"""


def write_shards(folder):
    source = "testsrc2=size=160x120:rate=10:duration=120,noise=alls=60:allf=t"
    folder.mkdir()
    encoding = ["-c:v", "mpeg4", "-q:v", "2", "-g", "10", folder / "video.mp4"]
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-f", "lavfi", "-i", source, *encoding], check=True)
    video = (folder / "video.mp4").read_bytes()
    (folder / "video.mp4").unlink()
    for shard in range(SHARDS):
        data.write_tar(folder / f"{shard}.tar", ((f"{n}.mp4", video) for n in range(shard, VIDEOS, SHARDS)))
    return len(video)


def measure(hub, name, *, whole):
    hub.reset()
    checksum, wall, cpu = loopback.run_program(PROGRAM, hub, files=loopback.FILES, stock=name == "stock", whole=whole)
    megabytes, requests = hub.stats()["body_bytes"] / 1e6 / VIDEOS, hub.stats()["cdn"] / VIDEOS
    costs = f"{megabytes:5.1f} MB, {requests:4.1f} requests, {wall / VIDEOS:.3f} s, {cpu / VIDEOS:.3f} s of CPU"
    print(f"  {'whole' if whole else 'clip':6}{name:9} {costs}", flush=True)
    return whole, checksum


def run(root):
    size = write_shards(root / "clips")
    print(f"\nFor each of {VIDEOS} videos of {size / 1e6:.0f} MB, with {LATENCY * 1000:.0f} ms a request")
    results = set()
    with HubMock(root / "clips") as hub:
        hub.options.latency = LATENCY
        for name in ("stock", "no index", "index"):
            if name == "index":
                loopback.index(root / "clips")
            results |= {measure(hub, name, whole=whole) for whole in (False, True)}
    if len(results) > 2:
        raise SystemExit("The frames differ from stock's.")
