"""How one value of a row is shown: as thumbnails, as an audio player, or as text."""

from __future__ import annotations

import base64
import io
import json
import reprlib
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hf_shardsafe.views import markup

if TYPE_CHECKING:
    from PIL.Image import Image

TILE_PIXELS = 160
_MOST_IMAGES_OF_A_LIST = 8
_MOST_DECODED_PIXELS = 50_000_000
_AUDIO_BYTES = 400_000
_AUDIO_TYPES = {"wav": "wav", "mp3": "mpeg", "flac": "flac", "ogg": "ogg", "opus": "ogg"}
#: Pillow reads many more, some of them through other programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_IMAGE_EXTENSIONS = frozenset({"png", "jpg", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm"})


class Rendered(NamedTuple):
    """A value for display. `content` is HTML, except for text, which is yet to be escaped and cut."""

    kind: Literal["images", "audio", "text"]
    content: str


def render(value: Any, pixels: int = TILE_PIXELS) -> Rendered:
    """A value as it is displayed. `pixels` is the longest side of a thumbnail."""
    if value is None:
        return Rendered("text", "")
    if _is_encoded_media(value):
        return _from_file(value["bytes"], str(value["path"] or "").rpartition(".")[2].lower(), pixels)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes):  # as a TFRecord holds it
        value = value[0]
    if isinstance(value, bytes):
        words = value[: markup.TEXT_LENGTH + 1].decode(errors="replace")
        is_text = words.isprintable() and "\ufffd" not in words
        return Rendered("text", words) if is_text else _from_file(value, "", pixels)
    if _is_decoded_image(value):
        return _from_image(value, pixels)
    if isinstance(value, list) and any(map(is_media, value[:_MOST_IMAGES_OF_A_LIST])):
        return _from_list(value, pixels)
    return Rendered("text", _as_text(value))


def is_media(value: Any) -> bool:
    return _is_encoded_media(value) or _is_decoded_image(value)


def _is_encoded_media(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes)


def _is_decoded_image(value: Any) -> bool:
    return hasattr(value, "getexif")


def _as_text(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "tolist") and len(value.shape):
        return f"{value.dtype} {list(value.shape)}\n{reprlib.repr(value.reshape(-1)[:7].tolist())}"
    if isinstance(value, dict | list):
        pieces = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str).iterencode(value)
        return "".join(islice(pieces, markup.TEXT_LENGTH + 1))
    return str(value)


def _from_list(values: list[Any], pixels: int) -> Rendered:
    """Frames of a clip, say. Two go side by side in the room of one."""
    first = render(next(filter(is_media, values)), pixels // 2)
    if first.kind != "images":
        more = f"and {len(values) - 1} more"
        content = f"{first.content} {more}" if first.kind == "text" else first.content + markup.note(more)
        return Rendered(first.kind, content) if len(values) > 1 else first
    items = [render(value, pixels // 2 - 1) for value in values[:_MOST_IMAGES_OF_A_LIST]]
    parts = [markup.escaped(item.content, 40) if item.kind == "text" else item.content for item in items]
    if len(values) > len(items):
        parts.append(markup.note(f"and {len(values) - len(items)} more"))
    return Rendered("images", markup.side_by_side(parts, gap=2))


def _from_file(data: bytes, extension: str, pixels: int) -> Rendered:
    if (audio_type := _AUDIO_TYPES.get(extension)) is not None:
        source = _data_url(f"audio/{audio_type}", data[:_AUDIO_BYTES])
        player = f'<audio controls src="{source}" style="width:240px;height:32px"></audio>'
        return Rendered("audio", player + markup.note("the beginning only") if len(data) > _AUDIO_BYTES else player)
    described = f"{extension[:10]} {markup.size_text(len(data))}".strip()
    try:
        import PIL.Image
    except ImportError:
        return Rendered("text", described)
    PIL.Image.init()
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=[name for name in _IMAGE_FORMATS if name in PIL.Image.OPEN])
    except Exception:  # Pillow raises many kinds
        if extension in _IMAGE_EXTENSIONS:
            return Rendered("images", markup.broken(f"{described}: not an image. It begins with {data[:16]!r}."))
        return Rendered("text", described)
    width, height = image.size
    image.draft(None, (2 * pixels, 2 * pixels))
    return _from_image(image, pixels, f"image of {width} x {height}")


def _from_image(image: Image, pixels: int, description: str = "") -> Rendered:
    description = description or f"image of {image.width} x {image.height}"
    if image.width * image.height > _MOST_DECODED_PIXELS:
        return Rendered("text", description)
    try:
        return Rendered("images", _thumbnail(image, pixels, description))
    except Exception as error:  # the pixels are only decoded here
        return Rendered("images", markup.broken(f"{description}: {error}"))


def _thumbnail(image: Image, pixels: int, description: str) -> str:
    """A thumbnail that is drawn again from the pixels, so that nothing else in the file reaches the page."""
    small = _upright(image.convert("RGB"))
    small.thumbnail((pixels, pixels))
    small.info.clear()
    zoom = pixels // max(small.size)
    kind, encoded = "PNG" if max(small.size) < pixels else "JPEG", io.BytesIO()
    small.save(encoded, kind)
    source = _data_url(f"image/{kind.lower()}", encoded.getvalue())
    described = f'alt="{description}" title="{description}"'
    style = "max-width:none;image-rendering:pixelated" if zoom > 1 else "max-width:none"
    return f'<img src="{source}" {described} width="{small.width * zoom}" style="{style}">'


def _upright(image: Image) -> Image:
    from PIL import ImageOps

    try:
        return ImageOps.exif_transpose(image) or image
    except Exception:  # a bad tag must not cost a sound picture
        return image


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
