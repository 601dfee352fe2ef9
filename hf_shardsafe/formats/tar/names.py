"""Which members form a record, and which are not data at all."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from hf_shardsafe.formats.base import KeySplit, MisalignedError
from hf_shardsafe.formats.compression import SUFFIXES
from hf_shardsafe.storage.shard import Shard

_CLUTTER = re.compile(r"\._.*|Thumbs\.db|desktop\.ini", re.DOTALL)
_META_FOLDER = re.compile(r"(?:\./)*__[^/]*__/")
_NOTES = ("README", "readme", "LICENSE")
_NOTE_FIELDS = (("md",), ("txt",), ("rst",))
#: `.json.gz` is one field, even where keys end at the last dot.
_COMPRESSED_FIELD = re.compile(rf"\.[a-z][a-z0-9]*\.(?:{'|'.join(SUFFIXES)})\Z", re.IGNORECASE)
_DOTTED_KEY = re.compile(r"\.[^/\0]*\0")
_HIDDEN_KEY = re.compile(r"[/\0]\.[^/\0]*\0")
_REMEMBERED_KEYS = 8192

LAST_DOT_ADVICE = 'If the dots belong to the keys, pass key_split="last" (--key-split last on the command line).'

Fields = tuple[str, ...]


class MemberName(NamedTuple):
    key: str
    field: str


def split_name(name: str, key_split: KeySplit = "first", keep_hidden: bool = False) -> MemberName | None:
    """Key and field, or None for a member that is no part of any record.

    `a/cat.0.jpg` is `a/cat` and `0.jpg` at the first dot, or `a/cat.0` and `jpg` at the last.
    """
    start = name.rfind("/") + 1
    dot = name.find(".", start + 1)
    if dot < 0 or (start and _META_FOLDER.match(name)):
        return None
    if name[start] == "." and not keep_hidden:
        return None
    if name[start] in ".Td" and _CLUTTER.fullmatch(name, start):  # the first test spares most names the second
        return None
    if key_split == "last":
        compressed = _COMPRESSED_FIELD.search(name, dot)
        dot = compressed.start() if compressed else name.rfind(".")
    return tuple.__new__(MemberName, (name[:dot], name[dot + 1 :]))  # a third of the cost of MemberName(...)


def is_note(key: str, fields: Fields) -> bool:
    """Whether these members are just a README, which is no record. With other members beside it, it is one."""
    return fields in _NOTE_FIELDS and key.rpartition("/")[2] in _NOTES


def are_plain_keys(joined: str, fields: Fields, key_split: KeySplit) -> bool:
    """Whether each NUL-terminated key is certain to pass `split_name` and `is_note` unchanged."""
    if fields in _NOTE_FIELDS and any(note in joined for note in _NOTES):
        return False
    may_be_clutter = "db" in fields or "ini" in fields or "__/" in joined
    has_empty_name = "/\0" in joined or "\0\0" in "\0" + joined
    if may_be_clutter or has_empty_name:
        return False
    if "." not in joined:
        return True
    if key_split == "last" and not any(field.lower() in SUFFIXES for field in fields):
        return not _HIDDEN_KEY.search("\0" + joined)
    return not _DOTTED_KEY.search(joined)


def scattered(shard: Shard, key: str, offset: int, fields: Fields = ()) -> MisalignedError:
    cause = "its members are not adjacent: the key came before with other fields."
    fix = "Sort them with `hf-shardsafe repack`, or pack with `tar --sort=name`."
    if fields and all("." in field for field in fields):
        fix += f" Its member '{key[:200]}.{fields[0][:100]}' has several dots. {LAST_DOT_ADVICE}"
    return MisalignedError(f"{cause} {fix}", shard=shard.url, key=key, offset=offset)


class SeenKeys:
    """The first and the latest keys of a span: enough to catch unsorted tars, in bounded memory.

    While all records have the same fields nothing can conflict, so their keys are only kept, in the lists that
    they came in. Tables are made at the first record that differs.
    """

    def __init__(self) -> None:
        self._common_fields: Fields | None = None
        self._first_runs: list[Sequence[str]] = []
        self._latest_runs: list[Sequence[str]] = []
        self._count = 0
        self._tables: list[dict[str, Fields]] = []

    def conflict(self, keys: Sequence[str], fields: Fields) -> str | None:
        """One of `keys` that came before with other fields, if any."""
        if not self._tables:
            if self._common_fields is None or self._common_fields == fields:
                self._common_fields = fields
                self._keep(keys)
                return None
            first = dict.fromkeys(chain.from_iterable(self._first_runs), self._common_fields)
            latest = dict.fromkeys(chain.from_iterable(self._latest_runs), self._common_fields)
            self._tables = [first, latest, {}]
        for table in self._tables:
            for key in keys:
                if key in table and set(table[key]) != set(fields):
                    return key
        first, _, newest = self._tables
        filling = first if len(first) < _REMEMBERED_KEYS else newest
        filling.update(dict.fromkeys(keys, fields))
        if len(newest) >= _REMEMBERED_KEYS:
            self._tables = [first, newest, {}]
        return None

    def _keep(self, keys: Sequence[str]) -> None:
        if self._count < _REMEMBERED_KEYS:
            self._first_runs.append(keys)
        else:
            if self._count % _REMEMBERED_KEYS < len(keys):  # once in that many keys, the older half is forgotten
                del self._latest_runs[: len(self._latest_runs) // 2 + 1]
            self._latest_runs.append(keys)
        self._count += len(keys)
