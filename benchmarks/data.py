"""Seeded shards, made once for a run."""

import io
import json
import tarfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

WORDS = ["a", "photo", "of", "small", "red", "bird", "sitting", "on", "the", "old", "wooden", "fence", "near", "water"]


@cache
def _nameless_headers(size: int, pax: bool) -> tuple[bytes, int]:
    """A fractional mtime gives a member a pax header, as Python's tarfile does by default."""
    info = tarfile.TarInfo("")
    info.size, info.mtime = size, 1_700_000_000.25 if pax else 1_700_000_000
    headers = info.tobuf(tarfile.PAX_FORMAT if pax else tarfile.USTAR_FORMAT)
    return headers, int(headers[-512:][148:154], 8)


def write_tar(path: Path, members: Iterable[tuple[str, bytes]], pax: bool = False) -> None:
    """The bytes that tarfile would write, without waiting for it to make each header anew."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for name, content in members:
            headers, checksum = _nameless_headers(len(content), pax)
            header, encoded = bytearray(headers[-512:]), name.encode()
            header[: len(encoded)], header[148:154] = encoded, b"%06o" % (checksum + sum(encoded))
            file.writelines([headers[:-512], header, content, bytes(-len(content) % 512)])
        file.write(bytes(1024))


def small_record(number: int) -> dict[str, bytes]:
    caption = " ".join(WORDS[(number * step) % len(WORDS)] for step in range(1, 13))
    meta = {"id": number, "width": 256 + number % 99, "height": 256, "score": number / 977, "source": "web"}
    return {"cls": b"%d" % (number % 1000), "json": json.dumps(meta).encode(), "txt": caption.encode()}


@cache
def jpeg(number: int) -> bytes:
    """256 x 256 pixels of smooth colour and grain, about 35 KB."""
    random, out = np.random.default_rng(number), io.BytesIO()
    base = Image.fromarray(random.integers(0, 256, (8, 8, 3), dtype=np.uint8)).resize(
        (256, 256), Image.Resampling.BICUBIC
    )
    pixels = np.asarray(base) + random.normal(0, 19, (256, 256, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out, "JPEG", quality=90)
    return out.getvalue()


def jpeg_record(number: int) -> dict[str, bytes]:
    record = small_record(number)
    return {"cls": record["cls"], "jpg": jpeg(number % 200), "json": record["json"]}


@cache
def shards(root: Path, kind: str, records: int, count: int = 4) -> list[str]:
    """`kind` is "ustar", "pax" or "jpeg"."""
    make, each = jpeg_record if kind == "jpeg" else small_record, records // count
    paths = [root / f"{kind}-{records}-{count}" / f"{shard:05d}.tar" for shard in range(count)]
    for shard, path in enumerate(paths):
        numbers = range(shard * each, (shard + 1) * each)
        write_tar(path, ((f"{n:08d}.{field}", data) for n in numbers for field, data in make(n).items()), kind == "pax")
    return list(map(str, paths))


@cache
def photo(number: int, width: int, height: int) -> bytes:
    """A JPEG cut from a mosaic of scikit-learn's two photos, since decoding time depends on real detail."""
    temple, flower = load_sample_images().images
    mosaic = np.tile(np.vstack([np.hstack([temple, flower]), np.hstack([flower, temple])]), (2, 2, 1))
    top, left = np.random.default_rng(number).integers(0, 800, 2)
    out = io.BytesIO()
    Image.fromarray(mosaic[top : top + height, left : left + width]).save(out, "JPEG", quality=85)
    return out.getvalue()


def photo_shards(root: Path, width: int, height: int, records: int, count: int = 4) -> list[str]:
    """Each record is a photo and a label."""
    paths = [root / f"photos-{width}-{records}" / f"{shard:05d}.tar" for shard in range(count)]
    for shard, path in enumerate(paths):
        members = []
        for number in range(shard * records // count, (shard + 1) * records // count):
            members.append((f"{number:08d}.cls", b"%d" % number))
            members.append((f"{number:08d}.jpg", photo(number % 32, width, height)))
        write_tar(path, members)
    return list(map(str, paths))
