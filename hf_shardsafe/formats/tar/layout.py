"""Signs that the members of a tar were grouped into other records than its maker meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from hf_shardsafe.errors import printable, redact
from hf_shardsafe.formats.base import KeySplit, Record
from hf_shardsafe.formats.tar.names import LAST_DOT_ADVICE, Fields, split_name

_MOST_LAYOUTS = 4096
_KEYS_PER_LAYOUT = 256
_FEWEST_NUMBERED_FIELDS = 10
_FEWEST_CHANGING_STEMS = 4
_FEWEST_RECORDS_FOR_RARE = 10

#: Extensions that stand in for each other: a record has a `jpg` or a `png`.
_ALTERNATIVES = {
    "image": "jpg jpeg jpe jfif png webp gif bmp tif tiff avif heic jxl jp2 ppm pgm pbm",
    "audio": "wav flac mp3 ogg opus m4a aac aiff aif wma sph",
    "video": "mp4 mkv webm avi mov mpeg mpg m4v flv wmv ogv",
    "mesh": "glb gltf obj ply stl",
    "text": "txt text",
    "array": "npy npz",
}
_KIND_OF = {extension: kind for kind, extensions in _ALTERNATIVES.items() for extension in extensions.split()}


class Finding(NamedTuple):
    """Something that can be read, but is probably not what was meant. The message has the cause and the fix."""

    kind: Literal["dots", "apart", "features", "repeated", "left_out"]
    message: str
    shard: str = ""
    key: str | None = None

    def __str__(self) -> str:
        return printable(redact(f"{self.shard}: {self.message}" if self.shard else self.message))


@dataclass
class _Layout:
    """The records that have one list of fields. `keys` has the first few, each with its shard."""

    fields: Fields
    count: int = 0
    keys: list[tuple[str, str]] = field(default_factory=list)

    @property
    def stems(self) -> set[str]:
        return {stem for name in self.fields if (stem := _stem(name))}

    @property
    def shards(self) -> set[str]:
        return {shard for _, shard in self.keys}

    def member(self, name: str | None = None) -> str:
        """The name of a member of the first record."""
        return f"{self.keys[0][0]}.{name or self.fields[0]}"[:200]


def _stem(name: str) -> str:
    """What `key_split="last"` would move from the field to the key: `0` of `0.jpg`, and nothing of `json.gz`."""
    parts = split_name(f"key.{name}", "last")
    return parts.key[len("key.") :] if parts else ""


def _extension(name: str) -> str:
    return name.removeprefix(f"{stem}.") if (stem := _stem(name)) else name


def stray_record(record: Record, usual: Collection[str]) -> Finding | None:
    """A finding if the record has none of the usual fields, but would have them with its key cut at the last dot."""
    if all(name not in usual and _extension(name) in usual for name in record.fields):
        return _dots(_Layout(record.fields, 1, [(record.key, record.shard.url)]), "unlike the other records")
    return None


def _dots(layout: _Layout, sign: str) -> Finding:
    key, shard = layout.keys[0]
    name = next(name for name in layout.fields if _stem(name))
    message = (
        f"a key ends at the first dot of a file name, so the member '{layout.member(name)}' is the field "
        f"'{name[:100]}' of the record '{key[:200]}', {sign}. {LAST_DOT_ADVICE}"
    )
    return Finding("dots", message, shard, key)


class LayoutSurvey:
    """Counts which fields records have, in bounded memory. It serves for a sample and for a whole dataset.

    Call `add` with each record, and then `findings`.
    """

    def __init__(self, key_split: KeySplit | None = None) -> None:
        self._key_split = key_split
        self._layouts: dict[Fields, _Layout] = {}
        self._records = 0

    @property
    def fields(self) -> set[str]:
        return {name for fields in self._layouts for name in fields}

    def add(self, record: Record) -> None:
        self._count(record.fields, 1, [(record.key, record.shard.url)])

    def merge(self, other: LayoutSurvey) -> None:
        for layout in other._layouts.values():
            self._count(layout.fields, layout.count, layout.keys)

    def _count(self, fields: Fields, count: int, keys: list[tuple[str, str]]) -> None:
        self._records += count
        if (layout := self._layouts.get(fields)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                return
            layout = self._layouts[fields] = _Layout(fields)
        layout.count += count
        layout.keys += keys[: _KEYS_PER_LAYOUT - len(layout.keys)]

    def findings(self, total_records: int = 0) -> list[Finding]:
        """If only a sample was added, `total_records` is about how many records the dataset has."""
        layouts = sorted(self._layouts.values(), key=lambda layout: -layout.count)
        # Dots also scatter fields, so they are the better explanation where both are seen.
        finding = layouts and (
            _more_columns_than_rows(layouts, max(total_records, self._records))
            or _changing_fields(layouts)
            or _stray_layout(layouts)
            or _never_together(layouts, self._key_split)
        )
        return [finding] if finding else []

    def clear_dots(self, total_records: int = 0) -> Finding | None:
        """A finding that keys hold dots, if the signs leave no real doubt. The frames of a few clips do leave some."""
        layouts = sorted(self._layouts.values(), key=lambda layout: -layout.count)
        dotted = [layout for layout in layouts if layout.stems]
        # A field such as `json` beside the dotted ones shows that the key was meant to end at the first dot.
        if not dotted or not all(_stem(name) for layout in dotted for name in layout.fields):
            return None
        finding = _more_columns_than_rows(layouts, max(total_records, self._records))
        if finding and not _has_digit((finding.key or "").rpartition("/")[2]):  # `cat` is a class, `clip0` a record
            return finding
        numbered = {stem for layout in dotted for stem in layout.stems if _has_digit(stem)}
        if len(numbered) >= _FEWEST_CHANGING_STEMS and not all(map(_are_frames, dotted)):
            return _changing_fields(layouts)
        return None


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _are_frames(layout: _Layout) -> bool:
    """Whether the fields are numbered in even steps, as those of a clip that is cut from a longer video are."""
    if not all(map(str.isdecimal, layout.stems)):
        return False
    return len({after - before for before, after in pairwise(sorted(map(int, layout.stems)))}) == 1


def _more_columns_than_rows(layouts: list[_Layout], records: int) -> Finding | None:
    """A finding if a record has more numbered fields than the dataset has records.

    cat.0.jpg to dog.19.jpg are two records of 20 fields. Forty clips of 20 frames are no mistake.
    """

    def numbered(layout: _Layout) -> int:
        return sum(map(_has_digit, layout.stems))

    widest = max(layouts, key=numbered)
    if numbered(widest) >= _FEWEST_NUMBERED_FIELDS and numbered(widest) > records:
        return _dots(widest, f"which has {len(widest.fields):,} fields")
    return None


def _changing_fields(layouts: list[_Layout]) -> Finding | None:
    """A finding if no field is in most records, as where 1.25.jpg and 2.71.jpg give the fields 25.jpg and 71.jpg."""
    records = sum(layout.count for layout in layouts)
    dotted = [layout for layout in layouts if layout.stems]
    stems = {stem for layout in dotted for stem in layout.stems}
    coverage: Counter[str] = Counter()
    for layout in layouts:
        coverage.update(dict.fromkeys(layout.fields, layout.count))
    if len(stems) >= _FEWEST_CHANGING_STEMS and 2 * max(coverage.values()) <= records:
        return _dots(dotted[0], "and the fields differ from record to record")
    return None


def _stray_layout(layouts: list[_Layout]) -> Finding | None:
    """A finding if a few names have one dot more than the rest.

    Among 1.jpg and 2.jpg, 3.5.jpg has the field 5.jpg. Beside 3.jpg, it joins that record.
    """
    plain = next((layout for layout in layouts if not layout.stems), None)
    if plain is None:
        return None
    usual = set(plain.fields)
    for layout in layouts:
        dotted = [name for name in layout.fields if _stem(name)]
        if set(map(_extension, dotted)) != usual:
            continue
        stands_alone = len(dotted) == len(layout.fields)
        # One extra field, such as mask.png, is ordinary. All the usual fields again, just once, is another record.
        is_merged = len(usual) > 1 and layout.count == 1 and plain.count >= _FEWEST_RECORDS_FOR_RARE
        if stands_alone or is_merged:
            return _dots(layout, "unlike the other records")
    return None


def _role(name: str) -> str:
    """A name that is the same for fields that stand in for each other, such as `jpg`, `PNG` and `png.gz`."""
    extension = _extension(name).lower().partition(".")[0]
    return f"{_stem(name).lower()}.{_KIND_OF.get(extension, extension)}"


def _never_together(layouts: list[_Layout], key_split: KeySplit | None) -> Finding | None:
    """A finding if some records share no field with the commonest ones, not even by way of a third kind."""
    usual = layouts[0]
    linked, others = set(usual.fields), layouts[1:]
    while joining := [layout for layout in others if not linked.isdisjoint(layout.fields)]:
        others = [layout for layout in others if linked.isdisjoint(layout.fields)]
        linked.update(name for layout in joining for name in layout.fields)
    roles = set(map(_role, linked))
    usual_keys = {key.rpartition("/")[2] for key, _ in usual.keys}
    for other in others:
        if not set(usual.keys).isdisjoint(other.keys):  # an unsorted tar, which its reader reports
            continue
        if other.stems and set(map(_extension, other.fields)) == set(map(_extension, usual.fields)):
            return _dots(other, "and the fields differ from record to record")
        has_same_keys = any(key.rpartition("/")[2] in usual_keys for key, _ in other.keys)
        if has_same_keys or roles.isdisjoint(map(_role, other.fields)):
            return _apart(usual, other, key_split)
    return None


def _apart(usual: _Layout, other: _Layout, key_split: KeySplit | None) -> Finding:
    key, shard = other.keys[0]
    cause = (
        f"no record has both '{usual.fields[0][:100]}' and '{other.fields[0][:100]}', so members such as "
        f"'{usual.member()}' and '{other.member()}' give separate rows, each partly empty."
    )
    if usual.shards.isdisjoint(other.shards):
        fix = "If the shards are paired, load each set alone and unite them with hf_shardsafe.join(one, other)."
    elif key_split == "last":
        fix = 'If they belong together, give them one key, or see whether key_split="first" does.'
    else:
        fix = "If they belong together, pack them under one key, as in 0001.jpg and 0001.txt."
    return Finding("apart", f"{cause} {fix}", shard, key)
