"""Images, audio and video: which members are media, and how stored media becomes objects."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode import images
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.containers import stated_size
from hf_shardsafe.errors import Once

#: Pillow recognises these, so stock calls them images, but it has no decoder for them.
_NO_IMAGES = frozenset({"h5", "hdf", "grib", "bufr", "mpg", "mpeg", "wmf", "emf"})

MEDIA_BY_EXTENSION = {
    extension: kind
    for extension, kind in compat.MEDIA_BY_EXTENSION.items()
    if not (kind is datasets.Image and extension in _NO_IMAGES)
}

#: The first frame of an MP3 may count the others. It has zeros, and then one of these tags.
_MP3_WITH_LENGTH = re.compile(rb"\0{9}(Xing|Info)\0")
#: The stated length of an MP3 includes the encoder's padding, up to three frames of 72 ms.
_MOST_PADDING_SECONDS = 0.25

#: Media as a table stores it: `{"bytes": ..., "path": ...}`.
StoredMedia = dict[str, Any]


def is_stored_media(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


@dataclass(frozen=True)
class MediaCodec:
    """A dataset's settings for decoding media."""

    decode_size: int | None = None
    token_per_repo_id: Any = field(default=None, repr=False)

    def decode(self, feature: Feature, stored: StoredMedia) -> Any:
        """One image, sound or video."""
        if type(feature) is datasets.Image and stored["bytes"] is not None:
            return images.decode_image(stored["bytes"], feature.mode, self.decode_size)
        value = feature.decode_example(stored, token_per_repo_id=self.token_per_repo_id)
        if type(value).__name__.endswith("Decoder") and stored["bytes"] is not None:
            pickle_as_stored(value, feature, stored.copy)
        return value

    def decode_within(self, feature: Feature, value: Any) -> Any:
        """The value with all stored media in it decoded, at any depth of lists and dicts."""
        if isinstance(feature, compat.MEDIA):
            return self.decode(feature, value) if feature.decode and is_stored_media(value) else value
        if isinstance(feature, dict) and isinstance(value, dict):
            return {key: self.decode_within(feature.get(key), item) for key, item in value.items()}
        element = compat.element_of(feature)
        if isinstance(value, list) and element is not None and compat.require_decoding(element):
            return [self.decode_within(element, item) for item in value]
        return value


def pickle_as_stored(decoder: Any, feature: Feature, stored: Callable[[], StoredMedia]) -> None:
    """Have a copy of torchcodec's decoder made from its file. Its own holds pointers, and crashes the process."""
    decoder.__reduce_ex__ = lambda _: (MediaCodec().decode, (feature, stored()))


def _check_size(data: bytes) -> None:
    if len(data) < (size := stated_size(data)):
        raise ValueError(f"it ends after {len(data):,} of {size:,} bytes")


def play_to_the_end(value: Any) -> None:
    """Raise if the value is a sound or a video that is damaged or cut. Making its decoder has only read the header."""
    if isinstance(value, bytes):  # formats that `datasets` does not decode, such as m4a and webm
        _check_size(value)
    elif hasattr(value, "get_frame_at"):
        _check_size(datasets.Video().encode_example(value)["bytes"] or b"")
        for number in range(len(value)):
            value.get_frame_at(number)
    elif hasattr(value, "get_all_samples"):
        _check_size(data := datasets.Audio().encode_example(value)["bytes"] or b"")
        played = value.get_all_samples().duration_seconds
        stated = value.metadata.duration_seconds_from_header or 0
        # For other files, FFmpeg only estimates the length.
        states_its_length = data.startswith(b"fLaC") or _MP3_WITH_LENGTH.search(data, 0, 1024)
        if states_its_length and played < stated - _MOST_PADDING_SECONDS:
            raise ValueError(f"it ends after {played:.2f} of {stated:.2f} seconds")


def checked_for_table(stored: StoredMedia, *, thorough: bool, once: Once) -> StoredMedia:
    """An image in a table is decoded much later, when its shard cannot be named, nor its record skipped."""
    data = stored["bytes"]
    if thorough:
        images.check_pixels(data)
    else:
        images.check_header(data)
    mended = images.with_sound_exif(data)
    if mended is data:
        return stored
    name = repr(stored["path"]) if stored["path"] else "an image"
    once.warn(
        "exif",
        f"The EXIF data of {name} is malformed, and datasets could not open that image. In tables, such "
        "images keep their pixels and orientation, and lose their other EXIF tags. Image(decode=False) keeps all.",
    )
    return {**stored, "bytes": mended}
