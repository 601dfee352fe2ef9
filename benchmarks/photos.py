"""The job that users feel: JPEG photos into batches of 224 x 224 pixels, on two workers.

Each reader takes the central square of each photo, scales it, and hands uint8 batches to the main process.
"""

import json
import multiprocessing
import os
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import data
import datago
import numpy as np
import peers
import torch
from measure import report, require_same
from PIL import Image

import hf_shardsafe

SIDE, BATCH, WORKERS, ROUNDS = 224, 32, 2, 2
#: Records for each photo size.
WORK = {(1024, 768): 768, (500, 375): 1536}
#: The mean difference between two readers' pixels, out of 255, up to which they show the same picture.
TOLERANCE = 6


def central_square(image):
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return left, top, left + side, top + side


def by_pillow(row):
    image = row["jpg"].resize((SIDE, SIDE), Image.Resampling.BILINEAR, central_square(row["jpg"]))
    return {"pixels": np.array(image), "label": row["cls"]}


def by_torch(row):
    """The same filter, in the vectorised form that torchvision's `v2.Resize` uses for uint8 tensors."""
    square = torch.from_numpy(np.array(row["jpg"].crop(central_square(row["jpg"]))))
    channels_last = square[None].permute(0, 3, 1, 2)  # with the batch axis added afterwards, torch would copy twice
    scaled = torch.nn.functional.interpolate(channels_last, SIDE, mode="bilinear", antialias=True)
    return {"pixels": scaled[0].permute(1, 2, 0), "label": row["cls"]}


def ours(files, resize, **options):
    dataset = peers.ours(files, True, **options).map(resize, remove_columns=["jpg", "cls", "__key__", "__url__"])
    return hf_shardsafe.DataLoader(dataset, batch_size=BATCH, num_workers=WORKERS)


def stock(files, resize):
    dataset = peers.stock(files, True).map(resize, remove_columns=["jpg", "cls", "__key__", "__url__"])
    return torch.utils.data.DataLoader(dataset, batch_size=BATCH, num_workers=WORKERS)


def rust(url, records):
    """datago decodes and scales in threads of its own. It reads tar files over HTTP only."""
    config = {
        "source_type": "webdataset",
        "source_config": {"url": url, "random_sampling": False, "concurrent_downloads": WORKERS},
        "image_config": {
            "crop_and_resize": True,
            "default_image_size": SIDE,
            "downsampling_ratio": 16,
            "min_aspect_ratio": 1.0,
            "max_aspect_ratio": 1.0,
            "pre_encode_images": False,
        },
        "samples_buffer_size": 2 * BATCH,
        "limit": records,
    }
    client = datago.DatagoClient(json.dumps(config))
    try:
        samples = iter(client.get_sample, None)
        while batch := list(islice(samples, BATCH)):
            pixels = np.stack([sample.image.to_numpy_array() for sample in batch])
            labels = [int(json.loads(sample.attributes)["cls"]) for sample in batch]
            yield {"pixels": torch.from_numpy(pixels), "label": torch.tensor(labels)}
    finally:
        client.stop()


class _Files(SimpleHTTPRequestHandler):
    def copyfile(self, source, outputfile):
        self.connection.sendfile(source)  # so that serving costs datago next to nothing

    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cpu_seconds():
    """Of this process, and of the workers that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(batches):
    """Wall and CPU seconds, and a sample of each label's pixels, which touches every page as a copy to a GPU would."""
    seen = {}
    wall, cpu = time.perf_counter(), cpu_seconds()
    for batch in batches():
        seen.update(zip(batch["label"].tolist(), batch["pixels"].numpy()[:, ::4, ::32].copy(), strict=True))
    return time.perf_counter() - wall, cpu_seconds() - cpu, seen


def timed_apart(batches):
    """In a process of its own. Workers forked after datago has run take three times the page faults."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(timed, batches).result()


def require_alike(results):
    require_same({name: sorted(seen) for name, seen in results.items()})
    pictures = {name: np.array([seen[label] for label in sorted(seen)], np.int16) for name, seen in results.items()}
    for name, pixels in pictures.items():
        if (difference := np.abs(pixels - pictures["stock datasets"]).mean()) > TOLERANCE:
            raise SystemExit(f"The pixels of {name} differ from stock's by {difference:.1f} on average.")


def compare(title, readers, records):
    wall, cpu, results = {}, {}, {}
    for _ in range(ROUNDS):
        for name, batches in readers.items():
            wall_taken, cpu_taken, results[name] = timed_apart(batches)
            wall[name] = min(wall_taken, wall.get(name, wall_taken))
            cpu[name] = min(cpu_taken, cpu.get(name, cpu_taken))
    require_alike(results)
    report(f"{title}, wall time", wall, records)
    report(f"{title}, CPU time of all processes", cpu, records)


def run(root):
    os.environ.update(DATAGO_MAX_TASKS=str(WORKERS), RUST_LOG="error", no_proxy="127.0.0.1")
    for (width, height), records in WORK.items():
        files = data.photo_shards(root, width, height, records)
        for reader in (ours, stock):  # imports and caches, which the timed processes inherit
            next(iter(reader(files, by_pillow).dataset))
        with served(Path(files[0]).parent) as address:
            readers = {
                "hf_shardsafe, decode_size": partial(ours, files, by_pillow, decode_size=SIDE),
                "the same, scaled by torch": partial(ours, files, by_torch, decode_size=SIDE),
                "hf_shardsafe, full decoding": partial(ours, files, by_pillow),
                "stock datasets": partial(stock, files, by_pillow),
                "stock, scaled by torch": partial(stock, files, by_torch),
                "datago": partial(rust, f"{address}/{{00000..{len(files) - 1:05d}}}.tar", records),
            }
            compare(f"{records:,} photos of {width} x {height} into {SIDE} x {SIDE} batches", readers, records)
