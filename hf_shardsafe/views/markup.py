"""HTML for notebooks. All text is escaped, all sizes are bounded, and colours follow the page's theme."""

from __future__ import annotations

import base64
import html
import io
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from hf_shardsafe.errors import printable, redact

_TEXT_LENGTH = 300
_COLUMNS = 16
_FACTS = 40
_THUMBNAIL = 96
_SMALLEST_THUMBNAIL = 48
_UNWRAPPED_LENGTH = 24
_THUMBNAIL_PIXELS = 50_000_000
_AUDIO_BYTES = 400_000
_AUDIO_TYPES = {"wav": "wav", "mp3": "mpeg", "flac": "flac", "ogg": "ogg", "opus": "ogg"}
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-bottom:1px solid #8884;background:none"
_TABLE = "border-collapse:collapse;margin:6px 0;color:inherit;font-size:13px;table-layout:auto"


def escaped(value: object, length: int = _TEXT_LENGTH) -> str:
    text = str(value)
    lines = redact(text[: 4 * length])[:length].split("\n")
    return html.escape("\n".join(map(printable, lines))) + "…" * (len(text) > length)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def panel(title: str, *parts: str) -> str:
    """Its classes ask MathJax not to take text between dollar signs for a formula."""
    look = 'class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;font-family:sans-serif"'
    return f"<div {look}><b>{escaped(title)}</b>{''.join(parts)}</div>"


def note(text: str) -> str:
    return f'<div style="opacity:.75;font-size:12px;margin:4px 0">{escaped(text, 1000)}</div>'


def columns(*parts: str) -> str:
    return f'<div style="display:flex;flex-wrap:wrap;gap:0 24px;align-items:flex-start">{"".join(parts)}</div>'


def table(heads: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    """`rows` holds HTML, and `heads` text."""
    head = "".join(f'<th style="{_CELL}">{escaped(name, 60)}</th>' for name in heads)
    lines = ("".join(f'<td style="{_CELL}">{cell}</td>' for cell in row) for row in rows)
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in (head, *lines) if line)
    return f'<table style="{_TABLE}">{body}</table>'


def facts(values: Mapping[str, object]) -> str:
    rows = [[f"<b>{escaped(name, 60)}</b>", _text(value)] for name, value in islice(values.items(), _FACTS)]
    return table([], rows + [[f"and {len(values) - _FACTS} more", ""]] * (len(values) > _FACTS))


def _text(value: object) -> str:
    """Short text stays on its line. Long text wraps, and gives way so that the other columns stay in sight."""
    text = str(value)
    wrapped = f"white-space:pre-wrap;overflow-wrap:anywhere;min-width:{_UNWRAPPED_LENGTH}ch;max-width:48ch"
    style = wrapped if len(text) > _UNWRAPPED_LENGTH else "white-space:pre"
    return f'<div style="{style};line-height:1.25;max-height:15em;overflow-y:auto">{escaped(text)}</div>'


def _thumbnail(image: Any) -> str:
    """Drawn again from its pixels, so that nothing else in the file reaches the page."""
    width, height = image.size
    if width * height > _THUMBNAIL_PIXELS:
        return escaped(f"image of {width} x {height}")
    small, out = image.convert("RGB"), io.BytesIO()
    small.thumbnail((_THUMBNAIL, _THUMBNAIL))
    small.save(out, "PNG")
    zoom = -(-_SMALLEST_THUMBNAIL // max(small.size))
    style = f"width:{small.width * zoom}px;max-width:none" + ";image-rendering:pixelated" * (zoom > 1)
    source = f"data:image/png;base64,{base64.b64encode(out.getvalue()).decode()}"
    return f'<img src="{source}" alt="image of {width} x {height}" style="{style}">'


def _media(path: str, data: bytes) -> str:
    extension = path.rpartition(".")[2].lower()
    if (kind := _AUDIO_TYPES.get(extension)) is not None:
        source = f"data:audio/{kind};base64,{base64.b64encode(data[:_AUDIO_BYTES]).decode()}"
        player = f'<audio controls src="{source}" style="width:240px;height:32px"></audio>'
        return player + note("the beginning only") * (len(data) > _AUDIO_BYTES)
    try:
        from PIL import Image

        return _thumbnail(Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]))
    except Exception:  # not a picture, or no Pillow
        return escaped(f"{extension[:10]} {size_text(len(data))}".strip())


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes):
        return _media(str(value["path"] or ""), value["bytes"])
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes):
        value = value[0]
    if isinstance(value, bytes):
        text = value[: _TEXT_LENGTH + 1].decode(errors="replace")
        return _text(text) if text.isprintable() and "\ufffd" not in text else _media("", value)
    if hasattr(value, "getexif"):
        return _thumbnail(value)
    if hasattr(value, "shape") and hasattr(value, "tolist") and len(value.shape):
        return _text(f"{value.dtype} {list(value.shape)}\n{reprlib.repr(value.reshape(-1)[:7].tolist())}")
    if isinstance(value, dict | list):
        pieces = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=str).iterencode(value)
        return _text("".join(islice(pieces, _TEXT_LENGTH + 1)))
    return _text(value)


def rows_table(rows: Sequence[Mapping[str, Any]], numbers: Sequence[int] | None = None) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    names.sort(key=lambda name: (name != "__key__", name == "__url__"))
    shown = names[:_COLUMNS]

    def line(number: int, row: Mapping[str, Any]) -> list[str]:
        values = {**row, "__url__": redact(str(row.get("__url__"))).rpartition("/")[2]}
        return [f"{number:,}", *(cell(values.get(name)) for name in shown)]

    more = note(f"and {len(names) - _COLUMNS} more columns") * (len(names) > _COLUMNS)
    return table(["", *shown], map(line, numbers or range(len(rows)), rows)) + more if rows else note("No rows.")
