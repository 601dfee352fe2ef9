"""Rows as HTML: a grid of captioned tiles where they hold images, and else a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import datasets

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.errors import SchemaError, ShardError, redact
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.transforms.decoders import with_decoders
from hf_shardsafe.pipeline.batch import records_per_row
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.views import markup
from hf_shardsafe.views.values import TILE_PIXELS, Rendered, is_media, render

#: What spoils one record, and leaves the others to be shown.
RECORD_ERRORS = (ShardError, SchemaError)
#: A row, or the error that it gave. The row of a skipped record is empty.
Shown = Mapping[str, Any] | ShardError | SchemaError

_COLUMNS = 16
_ROWS_OF_A_BATCH = 24
_CAPTION_LENGTH = 90
_TILE = f"margin:0;width:{TILE_PIXELS}px;font-size:11px;line-height:1.3;overflow-wrap:anywhere;text-align:left"
_FRAME = f"min-height:{TILE_PIXELS}px;display:flex;flex-direction:column;justify-content:flex-end;gap:2px"


def rows_to_show(node: Node, records: int) -> int:
    """How many of the pipeline's rows hold about so many records."""
    return max(1, records // records_per_row(node))


def rows_html(rows: Sequence[Shown], numbers: Sequence[int] | None) -> str:
    """The rows as HTML. `numbers` are their positions, if they have any."""
    if not rows:
        return markup.note("No rows.")
    labels = [f"{number:,}" for number in numbers[: len(rows)]] if numbers else [""] * len(rows)
    if not any(map(_is_batch_with_media, rows)):
        return _grid_or_table(rows, labels)
    return "".join(map(_batch, rows, labels))


def _is_batch_with_media(row: Shown) -> bool:
    if isinstance(row, Exception) or not all(isinstance(column, list) for column in row.values()):
        return False
    if len({len(column) for column in row.values()}) != 1:
        return False
    # Columns of bytes are how a batch of TFRecords holds its images.
    return any(is_media(value) or _is_tfrecord_bytes(value) for column in row.values() for value in column[:8])


def _is_tfrecord_bytes(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes)


def _batch(batch: Shown, label: str) -> str:
    if isinstance(batch, Exception) or not _is_batch_with_media(batch):
        return markup.note(f"batch {label}") + _grid_or_table([batch], [""])
    size = len(next(iter(batch.values())))
    count = min(size, _ROWS_OF_A_BATCH)
    rows = [{name: column[index] for name, column in batch.items()} for index in range(count)]
    heading = f"batch {label}: {markup.count_text(size, 'row')}"
    if count < size:
        heading += f", of which the first {count} are shown"
    return markup.note(heading) + _grid_or_table(rows, [""] * count)


def _grid_or_table(rows: Sequence[Shown], labels: Sequence[str]) -> str:
    sound = [row for row in rows if not isinstance(row, Exception)]
    names = list(dict.fromkeys(name for row in sound for name in row))
    names.sort(key=lambda name: (name != "__key__", name == "__url__"))
    more = markup.note(f"and {len(names) - _COLUMNS} more columns") if len(names) > _COLUMNS else ""
    names = names[:_COLUMNS]
    rendered = [_rendered(row, names) for row in rows]
    kinds = {value.kind for values in rendered for value in values.values()}
    if "images" in kinds and "audio" not in kinds:  # a player is too wide for a tile
        return markup.side_by_side(map(_tile, rows, rendered, labels), gap=12) + more
    lines = [_line(row, values, label) for row, values, label in zip(rows, rendered, labels, strict=True)]
    return markup.table(["", *names], lines) + more


def _rendered(row: Shown, names: Sequence[str]) -> dict[str, Rendered]:
    if isinstance(row, Exception) or not row:
        return {}
    values = dict(row)
    if isinstance(url := row.get("__url__"), str):
        values["__url__"] = redact(url).rpartition("/")[2]
    return {name: render(values.get(name)) for name in names}


def _mark(row: Shown) -> str:
    """The HTML that stands for a record that is damaged or skipped."""
    if isinstance(row, ShardError):
        return markup.broken(row.cause)
    return markup.broken(row if isinstance(row, Exception) else 'Left out by on_error="skip".')


def _origin(row: Shown) -> dict[str, Rendered]:
    if not isinstance(row, ShardError):
        return {}
    return {"__key__": Rendered("text", row.key or ""), "__url__": Rendered("text", row.shard.rpartition("/")[2])}


def _line(row: Shown, values: Mapping[str, Rendered], label: str) -> list[str]:
    if not values:
        place = ", ".join(value.content for value in _origin(row).values() if value.content)
        return [label, markup.escaped(place), _mark(row)]
    return [label, *(markup.text(one.content) if one.kind == "text" else one.content for one in values.values())]


def _tile(row: Shown, values: Mapping[str, Rendered], label: str) -> str:
    pictures = "".join(value.content for value in values.values() if value.kind == "images") if values else _mark(row)
    texts = {name: value.content for name, value in (values or _origin(row)).items() if value.kind == "text"}
    key, shard = texts.pop("__key__", ""), texts.pop("__url__", "")
    lines = [f"<div><b>{markup.escaped(key, _CAPTION_LENGTH)}</b></div>"]
    for name, words in sorted(texts.items(), key=lambda text: text[1].startswith(("{", "["))):  # JSON comes last
        if words:
            lines.append(f"<div>{markup.escaped(name, 30)}: {markup.escaped(words, _CAPTION_LENGTH)}</div>")
    place = ", ".join(filter(None, [label and f"row {label}", shard]))
    lines.append(f'<div style="opacity:.65">{markup.escaped(place, _CAPTION_LENGTH)}</div>')
    caption = f"<figcaption>{''.join(lines)}</figcaption>"
    return f'<figure style="{_TILE}"><div style="{_FRAME}">{pictures}</div>{caption}</figure>'


def with_encoded_images(spec: DatasetSpec) -> Node:
    """The pipeline with unused images left as unchecked bytes, so that a broken one spoils only its thumbnail."""
    node = spec.for_step(OutputFormat("arrow")).node
    return replace(spec, node=with_decoders(node, _unchecked)).decoded_for(OutputFormat("arrow")).node


def _unchecked(decoder: Decode) -> Decode:
    if decoder.target != "arrow":
        return decoder
    images = [name for name, feature in decoder.features.items() if isinstance(feature, datasets.Image)]
    features = datasets.Features({**decoder.features, **dict.fromkeys(images, datasets.Image(decode=False))})
    return replace(decoder, features=features, decode_media=False)
