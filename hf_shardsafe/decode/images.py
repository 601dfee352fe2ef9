"""Encoded images as Pillow images. Pillow is imported on first use, since it is optional."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_JPEG_START = b"\xff\xd8\xff"
_PNG_START = b"\x89PNG"
_EXIF_START = b"Exif\0\0"
_APP1_MARKER = b"\xff\xe1"
_ORIENTATION_TAG = 0x0112
#: For each EXIF orientation, the member of `PIL.Image.Transpose` that makes the picture upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
#: The keys of `Image.info` in which Pillow looks for an orientation.
_METADATA_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
#: Pillow may be built without these. The first, by bytes 8 to 12 of a file, fail to open, and the others to load.
_OPTIONAL_FORMATS = {b"WEBP": "webp", b"avif": "avif"}
_OPTIONAL_CODECS: dict[str | None, str] = {"JPEG": "jpg", "JPEG2000": "jpg_2000", "TIFF": "libtiff"}
#: Pillow neither copies nor pickles an attribute that it does not know.
_SOURCE_ATTRIBUTE = "_hf_shardsafe_source"


def _open(data: bytes) -> Image:
    try:
        import PIL.Image
    except ImportError as error:
        raise ImportError("To support decoding images, please install 'Pillow'.") from error
    try:
        return PIL.Image.open(io.BytesIO(data))
    except PIL.UnidentifiedImageError:
        if name := _OPTIONAL_FORMATS.get(data[8:12]):
            _require_codec(name)
        raise


def _require_codec(name: str) -> None:
    from PIL import features

    if name not in features.get_supported():
        raise ImportError(f"This build of Pillow cannot decode {name} images. Run `pip install --upgrade pillow`.")


def decode_image(data: bytes, mode: str | None = None, decode_size: int | None = None) -> Image:
    """The upright picture, as `datasets.Image` gives it.

    With `decode_size`, a JPEG is decoded at 1/2, 1/4 or 1/8 scale if that leaves both sides at least so long:
    1024 x 768 with a `decode_size` of 224 gives 512 x 384.
    """
    image = _open(data)
    if decode_size and data.startswith(_JPEG_START):
        image.draft(None, (decode_size, decode_size))
    image.decodermaxblock = len(data)  # type: ignore[attr-defined]  # the bytes are in memory: one call decodes all
    try:
        image.load()
    except OSError:
        if name := _OPTIONAL_CODECS.get(image.format):
            _require_codec(name)
        raise
    if _orientation(image) is not None:
        image = _upright(image)
    if mode and mode != image.mode:
        image = image.convert(mode)
    setattr(image, _SOURCE_ATTRIBUTE, (data, mode, decode_size))
    return image


def stored_bytes(image: Image) -> bytes | None:
    """The file that `decode_image` made this image from, unless its pixels have been changed since."""
    source = getattr(image, _SOURCE_ATTRIBUTE, None)
    if source is None:
        return None
    data, mode, decode_size = source
    fresh = decode_image(data, mode, decode_size)
    return data if _pixels(fresh) == _pixels(image) else None


def _pixels(image: Image) -> tuple[object, ...]:
    return image.mode, image.size, image.getpalette(), image.tobytes()


def _orientation(image: Image) -> object:
    if image.format == "JPEG" and image.info.keys().isdisjoint(_METADATA_KEYS):
        return None
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # Pillow raises many kinds of error for unreadable EXIF data
        return None


def _upright(image: Image) -> Image:
    from PIL import Image, ImageOps

    turn = _TURNS.get(_orientation(image))  # type: ignore[call-overload]
    # Pillow writes all other tags anew, and fails if one of them has the wrong type.
    with suppress(Exception):
        return ImageOps.exif_transpose(image)
    turned = image.transpose(Image.Transpose[turn]) if turn else image.copy()
    # Without the old orientation, nobody turns the picture a second time.
    turned.info = {key: value for key, value in image.info.items() if key not in _METADATA_KEYS}
    return turned


def check_header(data: bytes) -> None:
    """Raise if the bytes are no image at all. It costs next to nothing for JPEG and PNG."""
    if not data.startswith((_JPEG_START, _PNG_START)):
        _open(data)


def check_pixels(data: bytes) -> None:
    """Raise if the image cannot be decoded. At its smallest scale, a JPEG is still read to its end."""
    decode_image(data, decode_size=1)


def with_sound_exif(data: bytes) -> bytes:
    """The same JPEG, but if `datasets.Image` would fail on its EXIF data, with only the orientation left of that."""
    if not data.startswith(_JPEG_START) or data.find(_EXIF_START, 0, 1 << 17) < 0:
        return data
    image = _open(data)
    if "exif" not in image.info or _exif_is_usable(image):
        return data
    import PIL.Image

    stored = image.info["exif"]
    start = data.find(_app1_segment(stored)) if len(stored) < 0xFFFE else -1
    if start < 0:  # spread over several segments
        return data
    kept = PIL.Image.Exif()
    orientation = _orientation(_open(data))
    if orientation in _TURNS:
        kept[_ORIENTATION_TAG] = orientation
    return data[:start] + _app1_segment(kept.tobytes()) + data[start + len(_app1_segment(stored)) :]


def _exif_is_usable(image: Image) -> bool:
    try:
        exif = image.getexif()
        if exif.get(_ORIENTATION_TAG) in _TURNS:
            exif.tobytes()
    except Exception:
        return False
    return True


def _app1_segment(content: bytes) -> bytes:
    return _APP1_MARKER + struct.pack(">H", len(content) + 2) + content
