"""Pictures, sound and video in a row, as the bytes of a file."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import fsspec

from hf_shardsafe import compat
from hf_shardsafe.decode.images import stored_bytes
from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION, is_stored_media

_JPEG_QUALITY = 95
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class MediaFile(NamedTuple):
    data: bytes
    extension: str


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_media(value: object) -> bool:
    return hasattr(value, "getexif") or is_stored_media(value) or type(value).__name__.endswith("Decoder")


def media_file(value: Any, feature: Any, asked_extension: str) -> MediaFile | None:
    """The value as a file, or None if it is no media. `asked_extension` only counts where it must be encoded."""
    if hasattr(value, "getexif"):
        return _picture(value, asked_extension)
    if is_stored_media(value):
        return _undecoded(value, feature)
    kind = type(value).__name__
    if kind == "AudioDecoder" or (isinstance(value, dict) and value.keys() >= {"array", "sampling_rate"}):
        return _undecoded(datasets.Audio().encode_example(value), datasets.Audio())
    if kind in ("VideoDecoder", "VideoReader"):
        return _undecoded(datasets.Video().encode_example(value), datasets.Video())
    return None


def _undecoded(value: dict[str, Any], feature: Any) -> MediaFile | None:
    data, path = value["bytes"], str(value["path"] or "")
    extension = extension_of(path.partition("::")[0])
    named_as_media = extension in MEDIA_BY_EXTENSION
    if data is None and (named_as_media or isinstance(feature, compat.MEDIA)):
        with fsspec.open(path, "rb", expand=False) if "://" in path else open(path, "rb") as file:
            data = file.read()
    if not isinstance(data, bytes):
        return None
    return MediaFile(data, extension if named_as_media else _extension_by_content(data, feature))


def _extension_by_content(data: bytes, feature: Any) -> str:
    if isinstance(feature, datasets.Audio):
        return {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg"}.get(data[:4], "mp3")
    if isinstance(feature, datasets.Video):
        return "mp4"
    if data.startswith(b"\xff\xd8\xff"):
        return "jpg"
    if data[8:12] == b"WEBP":
        return "webp"
    # Pictures are decoded by their content, so a rare format can go under the name of a common one.
    return "png" if data.startswith(b"\x89PNG") or isinstance(feature, datasets.Image) else "bin"


def _picture(image: Any, asked_extension: str) -> MediaFile:
    if data := stored_bytes(image) or _opened_file(image):
        return MediaFile(data, _extension_by_content(data, datasets.Image()))
    buffer = io.BytesIO()
    if asked_extension in ("jpg", "jpeg") and image.mode in ("L", "RGB", "CMYK"):
        image.save(buffer, "jpeg", quality=_JPEG_QUALITY)
        return MediaFile(buffer.getvalue(), asked_extension)
    extension = "png" if image.mode in _PNG_MODES else "tiff"
    image.save(buffer, extension)
    return MediaFile(buffer.getvalue(), extension)


def _opened_file(image: Any) -> bytes | None:
    """The file that the picture was opened from, if it still has the same pixels."""
    from PIL import Image

    path = getattr(image, "filename", "")
    if not path or not os.path.isfile(path):
        return None
    data = Path(path).read_bytes()
    with Image.open(io.BytesIO(data)) as stored:
        same_shape = (stored.mode, stored.size, stored.getpalette()) == (image.mode, image.size, image.getpalette())
        return data if same_shape and stored.tobytes() == image.tobytes() else None
