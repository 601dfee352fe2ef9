"""The published index of Parquet files: the sizes of their row groups, which spare a job the reading of every footer.

It is a file of its own, since Parquet files often lie beside tars. docs/index-format.md describes it.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hf_shardsafe.errors import MissingFileError, redact, warn
from hf_shardsafe.index.manifest import FOLDER
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder

ROW_GROUPS = "row-groups.parquet"
_VERSION = 1
_SCHEMA = pa.schema(
    [
        pa.field("name", pa.string(), nullable=False),
        pa.field("size", pa.int64(), nullable=False),
        pa.field("version", pa.string()),
        pa.field("group_rows", pa.list_(pa.field("element", pa.uint64(), nullable=False)), nullable=False),
    ],
    {"hf_shardsafe": json.dumps({"version": _VERSION})},
)


class IndexedFile(NamedTuple):
    size: int
    version: str | None
    group_rows: list[int]

    @property
    def records(self) -> int:
        return sum(self.group_rows)

    def fits(self, shard: Shard) -> bool:
        """Whether the listed shard can be the indexed file. Of versions, only content hashes survive a copy."""
        are_hashes = all((version or "").startswith("sha256:") for version in (shard.version, self.version))
        return shard.size in (None, self.size) and (shard.version == self.version or not are_hashes)


def encode_row_groups(files: Mapping[str, IndexedFile]) -> bytes:
    rows = [{"name": name, **files[name]._asdict()} for name in sorted(files)]
    stored = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), stored, compression="zstd", write_page_checksum=True)
    return stored.getvalue()


def read_row_groups(session: Session, storage: StorageConfig, file: Shard | None) -> dict[str, IndexedFile] | None:
    """The files of one index, by name. None if there is no index, and empty if it cannot be used."""
    if file is None or (data := session.read_if_present(file, storage)) is None:
        return None
    try:
        stored = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        if (version := json.loads(stored.schema_arrow.metadata[b"hf_shardsafe"])["version"]) != _VERSION:
            warn(f"{file.url} is not used: it has format version {version}. Upgrade hf_shardsafe to use it.")
            return {}
        return {row.pop("name"): IndexedFile(**row) for row in stored.read(use_threads=False).cast(_SCHEMA).to_pylist()}
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        warn(f"{file.url} is not used: it is cut or corrupt. Run `hf-shardsafe index` again.")
        return {}


def listed_row_groups(
    storage: StorageConfig, lister: Lister, shards: Sequence[Shard], option: str
) -> dict[int, IndexedFile]:
    """What is published under the shards' names, fresh or not, by their numbers. `option` is the user's `index=`."""
    if option == "off":
        return {}
    folders = list(dict.fromkeys(split_folder(shard.url)[0] for shard in shards))
    with Session() as session:

        def read(folder: str, relative: str) -> dict[str, IndexedFile] | None:
            return read_row_groups(session, storage, lister.find(folder, relative))

        if option in ("auto", "build"):
            remote = not all(shard.is_local for shard in shards)
            found = list(session.each(lambda folder: read(folder, f"{FOLDER}/{ROW_GROUPS}"), folders, parallel=remote))
        else:
            place = option.removesuffix(ROW_GROUPS).rstrip("/")
            if (named := read(place, ROW_GROUPS)) is None and (named := read(place, f"{FOLDER}/{ROW_GROUPS}")) is None:
                raise MissingFileError(
                    f"No index of Parquet files at '{redact(option)}'. Write one with "
                    '`hf-shardsafe index SOURCE --output PLACE`, or pass index="auto".'
                )
            found = [named] * len(folders)
    of_folder = dict(zip(folders, found, strict=True))
    entries = (_entry_of(shard, of_folder[split_folder(shard.url)[0]] or {}) for shard in shards)
    return {number: entry for number, entry in enumerate(entries) if entry}


def _entry_of(shard: Shard, index: Mapping[str, IndexedFile]) -> IndexedFile | None:
    """The entry whose name is the longest end of the shard's path."""
    parts = [*split_folder(shard.url)[0].split("/"), shard.name] if index else []
    names = ("/".join(parts[depth:]) for depth in range(len(parts)))
    return next((index[name] for name in names if name in index), None)
