"""Finding the split archives in a list of files, and making one shard of each."""

from __future__ import annotations

import tarfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from hf_shardsafe.errors import MissingFileError, ShardSafeError, printable, redact, warn
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.part_names import PartName, parse_part
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig, split_folder

#: Files whose names differ only in their counter, in the counter's order.
Series = dict[PartName, Shard]

_BLOCK = tarfile.BLOCKSIZE
_MAGIC_BYTES = 3


def join_parts(shards: list[Shard], storage: StorageConfig) -> list[Shard]:
    """Put one shard in the place of each split archive's parts. A missing part is an error."""
    candidates = _find_series(shards)
    if not candidates:
        return shards
    remote = not all(shard.is_local for shard in shards)
    with Session() as session:
        are_whole = session.each(lambda series: _are_whole(series, session, storage), candidates, parallel=remote)
        split = [series for series, whole in zip(candidates, are_whole, strict=True) if not whole]
        for series in split:
            _check_complete(series)
        archives = [_joined(series, session, storage) for series in split]

    by_url = {shard.url: shard for shard in shards}
    replacements: dict[str, Shard | None] = {}
    for archive in archives:
        replacements |= dict.fromkeys(part.url for part in archive.parts)
        if archive.url in by_url:
            _check_is_copy(archive, by_url[archive.url])
        else:
            replacements[archive.parts[0].url] = archive
    return [kept for shard in shards if (kept := replacements.get(shard.url, shard))]


def _find_series(shards: Sequence[Shard]) -> list[Series]:
    groups: dict[object, dict[Shard, PartName]] = defaultdict(dict)
    for shard in shards:
        if name := parse_part(shard.url):
            groups[split_folder(shard.url)[0], name._replace(counter=""), name.is_numbered][shard] = name
    found = []
    for group in groups.values():
        if len(set(group.values())) < len(group):  # links that differ only in their query
            continue
        series: Series = {}
        expected: list[PartName] = []
        for shard, name in sorted(group.items(), key=lambda item: (len(item[1].counter), item[1].counter)):
            if name.is_plausible or name in expected:
                series[name] = shard
                expected = name.following()
        if len(series) > 1:
            found.append(series)
    return found


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except (tarfile.HeaderError, ValueError):
        return False
    return True


def _are_whole(series: Series, session: Session, storage: StorageConfig) -> bool:
    """Whether each file is an archive of its own, going by the first seam and the last."""
    files = list(series.values())
    start = session.read(files[0], storage, 0, _BLOCK)

    def new_archive_begins(before: Shard, after: Shard) -> bool:
        head = session.read(after, storage, 0, _BLOCK)
        if not _is_tar_header(head):
            # Compressed archives all begin with their codec's magic number, and a cut hardly ever falls on it.
            magic = start[:_MAGIC_BYTES]
            return not _is_tar_header(start) and any(magic) and head.startswith(magic)
        # A cut may fall just before a member's header, but then the file before it has no end blocks.
        size = session.probe(before, storage).size or 0
        if size == 0 or size % _BLOCK:
            return _is_tar_header(start)
        return not any(session.read(before, storage, max(size - 2 * _BLOCK, 0), size))

    seams = list(pairwise(files))
    return any(new_archive_begins(*seam) for seam in dict.fromkeys([seams[0], seams[-1]]))


def _first_missing(names: Sequence[PartName]) -> PartName | None:
    first, last = names[0], names[-1]
    start = int(first.counter) if first.is_numbered else 0
    if first != first.first() and start != 1:
        return first._replace(counter="1".zfill(len(first.counter))) if first.is_numbered else first.first()
    for name, successor in pairwise(names):
        if successor not in name.following():
            return name.following()[0]
    if last.total and len(names) < int(last.total.lower().strip("._-of")):
        return last.following()[0]
    return None


def _check_complete(series: Series) -> None:
    if missing := _first_missing(list(series)):
        folder = split_folder(next(iter(series.values())).url)[0]
        raise MissingFileError(
            printable(
                f"The split archive {redact(folder)}/{missing.whole} lacks its part {missing}. "
                "Fetch that part, and see that data_files names all the parts."
            )
        )


def _joined(series: Series, session: Session, storage: StorageConfig) -> Shard:
    files = list(series.values())
    unsized = any(file.size is None for file in files)
    parts = tuple(session.each(lambda file: session.probe(file, storage), files, parallel=unsized))
    url = f"{split_folder(parts[0].url)[0]}/{next(iter(series)).whole}"
    versioned = all(part.version for part in parts)
    version = f"parts:{digest([(part.url, part.size, part.version) for part in parts])}" if versioned else None
    return Shard(url, sum(part.size or 0 for part in parts), version, parts=parts)


def _check_is_copy(archive: Shard, whole: Shard) -> None:
    """People join the parts with `cat`, and leave them beside the result."""
    parts = f"{archive.parts[0].name} to {archive.parts[-1].name}"
    if whole.size not in (None, archive.size):
        raise ShardSafeError(
            printable(
                f"{redact(whole.url)} has {whole.size:,} bytes, but its parts {parts} have {archive.size:,}. "
                "Name either the file or the parts in data_files."
            )
        )
    warn(f"Both {whole.url} and its parts {parts} are named. The parts are left out, so that no record comes twice.")
