"""HTML for notebooks. All text is escaped, all sizes are bounded, and colours follow the page's theme."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from hf_shardsafe.errors import printable, redact

TEXT_LENGTH = 300
_FACTS = 40
_UNWRAPPED_LENGTH = 24
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-bottom:1px solid #8884;background:none"
_TABLE = "border-collapse:collapse;margin:6px 0;color:inherit;font-size:13px;table-layout:auto"
_BROKEN = "border:2px dashed #e5484d;border-radius:4px;padding:6px;font-size:11px;overflow-wrap:anywhere;max-width:48ch"


def escaped(value: object, length: int = TEXT_LENGTH) -> str:
    """Any value as HTML text, with no credentials, and cut to `length` characters."""
    full = str(value)
    lines = redact(full[: 4 * length])[:length].split("\n")
    ellipsis = "…" if len(full) > length else ""
    return html.escape("\n".join(map(printable, lines))) + ellipsis


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def panel(title: str, *parts: str) -> str:
    """A titled box. Its classes ask MathJax not to take text between dollar signs for a formula."""
    look = 'class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;font-family:sans-serif"'
    return f"<div {look}><b>{escaped(title)}</b>{''.join(parts)}</div>"


def note(words: str) -> str:
    return f'<div style="opacity:.75;font-size:12px;margin:4px 0">{escaped(words, 1000)}</div>'


def broken(cause: object) -> str:
    """The mark for a member or a record that cannot be read."""
    return f'<div class="broken" style="{_BROKEN}"><b>broken</b><div>{escaped(cause)}</div></div>'


def side_by_side(parts: Iterable[str], gap: int) -> str:
    """The parts in a row that wraps at the edge of the page. `gap` is in pixels."""
    return f'<div style="display:flex;flex-wrap:wrap;gap:{gap}px;align-items:flex-start">{"".join(parts)}</div>'


def table(heads: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    """An HTML table. `rows` holds HTML, and `heads` text."""
    head = "".join(f'<th style="{_CELL}">{escaped(name, 60)}</th>' for name in heads)
    lines = ("".join(f'<td style="{_CELL}">{cell}</td>' for cell in row) for row in rows)
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in (head, *lines) if line)
    return f'<table style="{_TABLE}">{body}</table>'


def facts(values: Mapping[str, object]) -> str:
    rows = [[f"<b>{escaped(name, 60)}</b>", text(value)] for name, value in islice(values.items(), _FACTS)]
    if len(values) > _FACTS:
        rows.append([f"and {len(values) - _FACTS} more", ""])
    return table([], rows)


def text(value: object) -> str:
    """A value as HTML. Short text stays on its line, and long text wraps so that other columns stay in sight."""
    words = str(value)
    wrapped = f"white-space:pre-wrap;overflow-wrap:anywhere;min-width:{_UNWRAPPED_LENGTH}ch;max-width:48ch"
    style = wrapped if len(words) > _UNWRAPPED_LENGTH else "white-space:pre"
    return f'<div style="{style};line-height:1.25;max-height:15em;overflow-y:auto">{escaped(words)}</div>'
