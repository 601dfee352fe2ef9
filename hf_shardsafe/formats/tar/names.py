"""Which members form a record, and which are not data at all."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from hf_shardsafe.formats.base import MisalignedError
from hf_shardsafe.storage.shard import Shard

_CLUTTER = re.compile(r"\._.*|Thumbs\.db|desktop\.ini", re.DOTALL)
_META_FOLDER = re.compile(r"(?:\./)*__[^/]*__/")
_NOTES = ("README", "readme", "LICENSE")
_NOTE_FIELDS = (("md",), ("txt",), ("rst",))
_REMEMBERED_KEYS = 8192


def split_name(name: str) -> tuple[str, str] | None:
    """Key and field, divided at the first dot of the file name. None for a stray member."""
    start = name.rfind("/") + 1
    dot = name.find(".", start + 1)
    if dot < 0 or (name[start] in ".Td" and _CLUTTER.fullmatch(name, start)) or (start and _META_FOLDER.match(name)):
        return None
    return name[:dot], name[dot + 1 :]


def is_note(key: str, fields: tuple[str, ...]) -> bool:
    """A README on its own. With other members beside it, it is a record."""
    return fields in _NOTE_FIELDS and key.rpartition("/")[2] in _NOTES


def are_plain_keys(joined: str, fields: tuple[str, ...]) -> bool:
    """Whether each NUL-terminated key is certain to pass `split_name` and `is_note` unchanged."""
    if fields in _NOTE_FIELDS and any(note in joined for note in _NOTES):
        return False
    if "db" in fields or "ini" in fields or "__/" in joined or "/\0" in joined or "\0\0" in "\0" + joined:
        return False
    return "." not in joined or not re.search(r"\.[^/\0]*\0", joined)


def scattered(shard: Shard, key: str, offset: int) -> MisalignedError:
    return MisalignedError(
        "its members are not adjacent: the key came before with other fields. "
        "Sort them with `hf-shardsafe repack`, or pack with `tar --sort=name`.",
        shard=shard.url,
        key=key,
        offset=offset,
    )


class SeenKeys:
    """The first and the latest keys of a span: enough to catch unsorted tars, in bounded memory."""

    def __init__(self) -> None:
        self._first: list[tuple[Sequence[str], tuple[str, ...]]] = []
        self._latest: list[tuple[Sequence[str], tuple[str, ...]]] = []
        self._count = 0
        self._layout: tuple[str, ...] | None = None
        self._tables: list[dict[str, tuple[str, ...]]] = []

    def _remember(self, keys: Sequence[str], fields: tuple[str, ...]) -> None:
        """While all records are alike nothing can conflict, so their keys are only kept, not looked at."""
        if self._count < _REMEMBERED_KEYS:
            self._first.append((keys, fields))
        else:
            if self._count % _REMEMBERED_KEYS < len(keys):
                del self._latest[: len(self._latest) // 2 + 1]
            self._latest.append((keys, fields))
        self._count += len(keys)

    def conflict(self, keys: Sequence[str], fields: tuple[str, ...]) -> str | None:
        """One of `keys` that came before with other fields, if any."""
        if not self._tables:
            if self._layout in (None, fields):
                self._layout = fields
                self._remember(keys, fields)
                return None
            self._tables = [_table(self._first), _table(self._latest), {}]
        for table in self._tables:
            for key in keys:
                if key in table and set(table[key]) != set(fields):
                    return key
        first, _, newest = self._tables
        (first if len(first) < _REMEMBERED_KEYS else newest).update(dict.fromkeys(keys, fields))
        if len(newest) >= _REMEMBERED_KEYS:
            self._tables = [first, newest, {}]
        return None


def _table(runs: Iterable[tuple[Sequence[str], tuple[str, ...]]]) -> dict[str, tuple[str, ...]]:
    return {key: fields for keys, fields in runs for key in keys}
