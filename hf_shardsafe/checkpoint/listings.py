"""Making a source's `Listing`, and storing the listings of a state as one text."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import orjson
import xxhash

from hf_shardsafe.distributed import job
from hf_shardsafe.formats.compression import zstd
from hf_shardsafe.pipeline.source import Source
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.sources.counted import CountedSource
from hf_shardsafe.sources.listing import Listing
from hf_shardsafe.sources.ranged import RangedSource
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder

#: Marks of this kind are a server's ETags, which say nothing of a copy in another place.
VERSIONS = "versions"

_DIGITS = 6
_NAME_DIGITS = 8  # two shards are only confused if their sizes and marks agree too
_READ_WHOLE_BYTES = 256 << 10
_SAMPLE_BYTES = 4 << 10
_TAIL_BYTES = 12 << 10  # a record that is appended within a tar's padding changes no size
_SAMPLES = 15
_MOST_SAMPLED_INSIDE = 4096
_MANY_SHARDS = 256
_LONGEST_WITH_NAMES = 1_700_000
_MOST_UNPACKED_BYTES = 1 << 30


class _Marks(NamedTuple):
    kind: str = ""
    sizes: Sequence[int | None] = ()
    marks: Sequence[str] = ()


_found: WeakKeyDictionary[StorageConfig, dict[str, _Marks]] = WeakKeyDictionary()


def _short(data: bytes, digits: int = _DIGITS) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:digits]


def _content_mark(session: Session, storage: StorageConfig, inside: bool, shard: Shard) -> str:
    """Digits for a small file or the ends of a large one, and with `inside`, more for samples from all over it."""
    with closing(session.open(shard, storage)) as file:
        if (size := file.size or 0) <= _READ_WHOLE_BYTES:
            return _short(file.read(0, size), _DIGITS * (1 + inside))
        mark = _short(file.read(0, _SAMPLE_BYTES) + file.read(size - _TAIL_BYTES, _TAIL_BYTES))
        offsets = [size * sample // (_SAMPLES + 1) for sample in range(1, _SAMPLES + 1)] if inside else []
        return mark + _short(b"".join(file.read(offset, _SAMPLE_BYTES) for offset in offsets), _DIGITS * inside)


def _look_at(source: Source, storage: StorageConfig, may_ask_many: bool) -> _Marks:
    """A modification time would not survive a copy, so a local shard is known by its bytes."""
    shards, is_many = list(source.shards), len(source.shards) > _MANY_SHARDS
    with Session() as session:
        if not source.is_remote:
            mark = partial(_content_mark, session, storage, len(shards) <= _MOST_SAMPLED_INSIDE)
            return _Marks(
                "content", [shard.size for shard in shards], list(session.each(mark, shards, parallel=is_many))
            )
        if any(shard.size is None for shard in shards):  # a list of links, where each question costs a request
            if is_many and (indexed := source.indexed_marks()):
                return _Marks("index", (), [mark[:_DIGITS] for mark in indexed])
            if is_many and not may_ask_many:
                return _Marks()
            shards = list(session.each(lambda shard: session.probe(shard, storage), shards, parallel=True))
    sizes, versions = [shard.size for shard in shards], [shard.version or "" for shard in shards]
    if not all(versions):
        return _Marks("", sizes)
    kind = "sha256" if all(version.startswith("sha256:") for version in versions) else VERSIONS
    return _Marks(kind, sizes, [_short(version.encode()) for version in versions])


def _dump_marks(marks: _Marks) -> bytes:
    return orjson.dumps(list(marks))


def _load_marks(text: bytes) -> _Marks:
    return _Marks(*orjson.loads(text))


def _marks_of(source: Source, is_for_loader: bool) -> _Marks:
    if (storage := source.storage) is None:
        return _Marks("", [shard.size for shard in source.shards])
    name = digest("marks", [shard[:3] for shard in source.shards], is_for_loader)
    known = _found.setdefault(storage, {})
    if name not in known:
        look = partial(_look_at, source, storage, is_for_loader)
        is_shared = is_for_loader and len(source.shards) > _MANY_SHARDS
        shared = job.SharedWork.of_this_job(source.limits.wait_seconds) if is_shared else None
        known[name] = shared.by_one_rank(name, look, _dump_marks, _load_marks) if shared else look()
    return known[name]


def listing_of(source: Source, *, is_for_loader: bool, may_scan: bool) -> Listing:
    """A dataset's own state is made in every worker, so that does not ask a server about each of many shards."""
    paths = [split_folder(shard.public_url) for shard in source.shards]
    places = {folder: digest(folder)[:_DIGITS] for folder in {folder for folder, _ in paths}}
    kind, sizes, marks = _marks_of(source, is_for_loader)
    listing = Listing(
        names=[_printable(name) for _, name in paths],
        folders=[_printable(folder.rpartition("/")[2]) for folder, _ in paths],
        places=[places[folder] for folder, _ in paths],
        sizes=[] if None in sizes else [size or 0 for size in sizes],
        marks=list(marks),
        mark_kind=kind,
        identity=source.identity,
        rule=source.record_rule,
        subset=", ".join(map(str, source.settings())) if source.is_indexed else "",
        level=source.level,
        is_compressed=source.is_compressed,
        row_bytes=source.row_bytes,
    )
    with Session() as session:
        if isinstance(source, RangedSource):
            weights, lone_weights = source.sizes(session), source.sizes(session, probe=False)
            return replace(listing, weights=weights, lone_weights=lone_weights, stays_whole=source.stays_whole)
        if not isinstance(source, CountedSource) or not (may_scan or source.knows_length):
            return listing
        counts, seekable, seekable_bytes, runs = source.layout(session)
    listing = replace(listing, counts=counts.tolist(), seekable=seekable.tolist(), seekable_bytes=seekable_bytes)
    return listing if runs is None else replace(listing, runs=runs.tolist())


def _printable(name: str) -> str:
    """A file name need not be UTF-8, but JSON must."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def with_digests(listing: Listing) -> Listing:
    if listing.has_digests:
        return listing
    names = [hashlib.blake2b(name.encode()).hexdigest()[:_NAME_DIGITS] for name in listing.names]
    return replace(listing, names=names, has_digests=True)


def _stored(listing: Listing) -> dict[str, Any]:
    """Digests of one length are laid end to end, since quotes and commas would take as much room as they do."""
    columns = {field.name: getattr(listing, field.name) for field in fields(listing)}
    return {**columns, **{name: "".join(columns[name]) for name in _digest_columns(columns)}}


def _restored(columns: dict[str, Any]) -> Listing:
    shards = len(columns["places"])
    for name in _digest_columns(columns):
        text = columns[name]
        digits = max(len(text) // max(shards, 1), 1)
        columns[name] = [text[start : start + digits] for start in range(0, len(text), digits)]
    return Listing(**columns)


def _digest_columns(columns: dict[str, Any]) -> list[str]:
    return ["marks", "names"] if columns["has_digests"] else ["marks"]


def _packed(listings: Sequence[Listing]) -> str:
    """After a change, several listings hold the same shards. Long-distance matching stores those once."""
    text = orjson.dumps(list(map(_stored, listings)))
    setting = zstd.CompressionParameter
    options: dict[int, int] = {
        setting.enable_long_distance_matching: 1,
        setting.ldm_hash_rate_log: 4,  # new shards cut the lists into short matches
        setting.ldm_min_match: 32,
        setting.checksum_flag: 1,
    }
    return base64.b64encode(zstd.compress(text, options=options)).decode()


def dump_listings(listings: Sequence[Listing]) -> str:
    text = _packed(listings)
    return text if len(text) <= _LONGEST_WITH_NAMES else min(text, _packed([*map(with_digests, listings)]), key=len)


def load_listings(text: str) -> list[Listing]:
    """Raises ValueError or TypeError if the text is damaged."""
    try:
        unpacked = zstd.ZstdDecompressor().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    return list(map(_restored, orjson.loads(unpacked)))
