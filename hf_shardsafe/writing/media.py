"""Pictures, sound and video in a row, as the bytes of a file and the extension of their format.

A stored file is kept wherever reading it again gives the same value, since encoding costs time and quality.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import filetype
import fsspec
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature, Features
from hf_shardsafe.decode.images import stored_bytes
from hf_shardsafe.decode.lazy import LazyRow, Pending, SkippableError, stored_values
from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION, StoredMedia, is_stored_media
from hf_shardsafe.hf.transforms.late_decoding import Needs, TakesLazyRows
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.streaming import Element, Row
from hf_shardsafe.reader.context import Context

#: The well-known extensions. Those that are joined by "|" name one format, or one container.
_FORMATS = "jpg|jpeg|jpe|jfif png|apng tiff|tif webp gif bmp avif heic wav flac mp3 ogg|opus aac aiff avi mkv|webm"
_FORMATS += " mp4|m4a|m4v|mov"
FORMAT_OF = {extension: names.split("|")[0] for names in _FORMATS.split() for extension in names.split("|")}
_MORE_KINDS = {"m4a": datasets.Audio, "aac": datasets.Audio, "m4v": datasets.Video, "webm": datasets.Video}
#: The modes that each format of pictures holds. TIFF holds the rest.
_MODES = {
    "jpg": ("L", "RGB", "CMYK"),
    "webp": ("RGB", "RGBA"),
    "png": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"jpg": {"quality": 95}, "webp": {"lossless": True, "exact": True}}
_COMPRESSED_SOUND = ("flac", "mp3", "ogg", "opus")


class MediaFile(NamedTuple):
    data: bytes
    extension: str
    #: The class of feature that decodes it, if one does.
    kind: type | None


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def kind_of(extension: str) -> type | None:
    """`datasets.Image`, `Audio`, `Video` or the like, if the extension is one of theirs."""
    kind: type | None = MEDIA_BY_EXTENSION.get(extension) or _MORE_KINDS.get(extension)
    return kind


def usual_spelling(extension: str) -> str:
    """`jpg` for `jpeg`, and `tiff` for `tif`."""
    return FORMAT_OF[extension] if FORMAT_OF.get(extension) in ("jpg", "tiff") else extension


def same_format(one: str, other: str) -> bool:
    return FORMAT_OF.get(one, one) == FORMAT_OF.get(other, other)


def is_media(value: object) -> bool:
    return hasattr(value, "getexif") or is_stored_media(value) or type(value).__name__.endswith("Decoder")


def media_file(value: Any, feature: Feature, wanted: str) -> MediaFile | None:
    """The value as a file, or None if it is no media.

    `feature` is what the output will be read with, if that is known. `wanted` is the extension that its column has so
    far. A value that must be encoded gets that format, if the format can hold it.
    """
    is_declared = isinstance(feature, compat.MEDIA)
    feature = feature if is_declared else None
    if hasattr(value, "getexif"):
        return _picture(value, feature or datasets.Image(), wanted)
    if type(value).__name__ == "AudioDecoder":
        return _decoded_sound(value, feature or datasets.Audio(), wanted)
    if type(value).__name__ in ("VideoDecoder", "VideoReader"):
        return _stored_file(datasets.Video().encode_example(value), datasets.Video, wanted)
    if isinstance(value, dict) and value.keys() >= {"array", "sampling_rate"}:
        return _encoded_sound(value["array"], value["sampling_rate"], wanted)
    if isinstance(value, bytes) and (is_declared or wanted in FORMAT_OF):
        value = {"bytes": value, "path": None}
    elif isinstance(value, str | Path) and is_declared:
        value = {"bytes": None, "path": value}
    return _stored_file(value, feature and type(feature), wanted) if is_stored_media(value) else None


def _stored_file(stored: StoredMedia, kind: type | None, wanted: str) -> MediaFile | None:
    data, path = stored["bytes"], str(stored["path"] or "")
    named = os.path.splitext(path.partition("::")[0])[1][1:].lower()
    if not kind_of(named) and named not in FORMAT_OF:
        named = ""
    if data is None and (named or kind):
        with fsspec.open(path, "rb", expand=False) if "://" in path else open(path, "rb") as file:
            data = file.read()
    if not isinstance(data, bytes):
        return None
    stated = named or (wanted if wanted in FORMAT_OF else "")
    found = filetype.guess_extension(data)
    # Every reader decodes a picture by its content, so one that has a name keeps it. ID3 may precede any sound.
    keeps_name = kind_of(named) is datasets.Image or (named and data.startswith(b"ID3"))
    if found and not keeps_name and not same_format(stated, found):
        stated = found
    return MediaFile(data, stated or "bin", kind or kind_of(stated))


def _picture(image: Any, feature: Feature, wanted: str) -> MediaFile | None:
    from PIL import Image

    data = stored_bytes(image) or _opened_file(image)
    if not data or image.mode not in (feature.mode, Image.open(io.BytesIO(data)).mode):
        choices = (FORMAT_OF.get(wanted, ""), "png", "tiff")
        extension = next(one for one in choices if one == "tiff" or image.mode in _MODES.get(one, ()))
        buffer = io.BytesIO()
        image.save(buffer, extension.replace("jpg", "jpeg"), **_SAVE_OPTIONS.get(extension, {}))
        data = buffer.getvalue()
    return _stored_file({"bytes": data, "path": None}, datasets.Image, "")


def _opened_file(image: Any) -> bytes | None:
    """The file or buffer that `Image.open` was given, if the picture still has its pixels."""
    from PIL import Image

    buffer, path = getattr(image, "fp", None), getattr(image, "filename", "")
    if isinstance(buffer, io.BytesIO):
        data = buffer.getvalue()
    elif path and os.path.isfile(path):
        data = Path(path).read_bytes()
    else:
        return None
    with Image.open(io.BytesIO(data)) as stored:
        same_shape = (stored.mode, stored.size, stored.getpalette()) == (image.mode, image.size, image.getpalette())
        return data if same_shape and stored.tobytes() == image.tobytes() else None


def _decoded_sound(decoder: Any, feature: Feature, wanted: str) -> MediaFile | None:
    """The decoder's file, unless the decoder resamples or mixes it in a way that `feature` will not."""
    source = decoder.metadata
    read_back = feature.sampling_rate or source.sample_rate, getattr(feature, "num_channels", 0) or source.num_channels
    start = decoder.get_samples_played_in_range(0, 1)  # only samples show what the decoder was asked for
    if (start.sample_rate, len(start.data)) == read_back:
        return _stored_file(datasets.Audio().encode_example(decoder), datasets.Audio, wanted)
    return _encoded_sound(decoder.get_all_samples().data, start.sample_rate, wanted)


def _encoded_sound(samples: Any, rate: int, wanted: str) -> MediaFile:
    array = np.asarray(samples)
    if array.dtype in (np.int16, np.int32):  # PCM, which fills its type's range
        array = array / -float(np.iinfo(array.dtype).min)
    array = array.astype(np.float32)
    if wanted not in _COMPRESSED_SOUND:
        stored = datasets.Audio().encode_example({"array": array, "sampling_rate": rate})
        return MediaFile(stored["bytes"], "wav", datasets.Audio)
    import torch
    from torchcodec.encoders import AudioEncoder

    encoded = AudioEncoder(torch.from_numpy(array), sample_rate=rate).to_tensor(wanted)
    return MediaFile(encoded.numpy().tobytes(), wanted, datasets.Audio)


@dataclass(frozen=True)
class KeepStoredMedia(RowOp, TakesLazyRows):
    """The last step of a stream that is written. It gives media that no step has read without decoding it.

    A cast, such as to 16 kHz, is only left undone if `features` states it, so that the output's card will too.
    With `skips`, media is decoded all the same, since only that shows which records the stream leaves out.
    """

    features: Features
    skips: bool

    def needs(self, above: Needs) -> Needs:
        return replace(above, lazy=True)

    def _keep(self, row: Row) -> None:
        for column, value in stored_values(row):
            if type(value) is not Pending or not value.stored or value.is_done:
                continue
            if value.feature in (self.features.get(column), type(value.feature)()):
                if self.skips:
                    value.get()
                row[column] = value.stored()

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        for row in rows:
            try:
                if type(row) is LazyRow:
                    self._keep(row)
            except SkippableError as damage:
                context.error_budget.skip_late(damage, damage.max_error_rate)
                row = None
            yield row
