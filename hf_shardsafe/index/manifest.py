"""The published index: a Parquet table of shards, and one file that holds all their pages."""

from __future__ import annotations

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from hf_shardsafe.errors import StaleIndexError
from hf_shardsafe.index.entry import INDEX_VERSION, PAGE_RECORDS, ShardIndex
from hf_shardsafe.storage.shard import Shard

FOLDER = ".shardsafe"
MANIFEST = "index.parquet"
PACK_NAME = re.compile(r"offsets-[0-9a-f]{16}\.bin")

_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("size", pa.int64()),
        ("version", pa.string()),
        ("fingerprint", pa.string()),
        ("records", pa.int64()),
        ("compression", pa.string()),
        ("coverage", pa.string()),
        ("page_ends", pa.list_(pa.int64())),
        ("base", pa.int64()),
    ]
)


def encode_index(entries: Iterable[tuple[str, ShardIndex, bytes]], shard_format: str) -> dict[str, bytes]:
    """File names and contents, in the order to write them: the manifest names a pack that is already there."""
    rows, pack = [], io.BytesIO()
    for name, entry, pages in entries:
        rows.append({**entry.described(), "name": name, "coverage": json.dumps(entry.coverage), "base": pack.tell()})
        pack.write(pages)
    pack_name = f"offsets-{hashlib.blake2b(pack.getbuffer(), digest_size=8).hexdigest()}.bin"
    about = {"version": INDEX_VERSION, "format": shard_format, "pack": pack_name, "pack_size": pack.tell()}
    table = pa.Table.from_pylist(rows, _SCHEMA.with_metadata({"hf_shardsafe": json.dumps(about)}))
    manifest = io.BytesIO()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, manifest, compression="zstd", **options)
    return {pack_name: pack.getvalue(), MANIFEST: manifest.getvalue()}


def decode_index(data: bytes, shard_format: str, find: Callable[[str], Shard | None]) -> Mapping[str, ShardIndex]:
    """`find` gives a file beside the manifest. Raises StaleIndexError, with the cause alone, unless all is sound."""
    try:
        stored = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        about = json.loads(stored.schema_arrow.metadata[b"hf_shardsafe"])
        if about["version"] != INDEX_VERSION:
            raise StaleIndexError(
                f"it has format version {about['version']}, and this release reads {INDEX_VERSION} "
                "(upgrade hf_shardsafe to use it)"
            )
        if about["format"] != shard_format:
            return {}
        pack = find(about["pack"]) if PACK_NAME.fullmatch(about["pack"]) else None
        if pack is None or pack.size not in (None, about["pack_size"]):
            raise StaleIndexError("its offsets file is missing or cut")
        entries = {}
        for row in stored.read(use_threads=False).cast(_SCHEMA).to_pylist():
            name, coverage = row.pop("name"), json.loads(row.pop("coverage"))
            entry = ShardIndex(**row, coverage={k: [int(n), int(i)] for k, (n, i) in coverage.items()}, pages=pack)
            edges = [0, entry.base, *(entry.base + end for end in entry.page_ends), about["pack_size"]]
            pages = -(-entry.records // PAGE_RECORDS)
            if entry.records < 0 or len(entry.page_ends) != pages or any(a > b for a, b in pairwise(edges)):
                raise ValueError(name)
            entries[name] = entry
    except StaleIndexError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, OSError) and isinstance(error, ValueError):  # a storage failure inside `find`
            raise
        raise StaleIndexError("it is cut or corrupt") from None
    return entries
