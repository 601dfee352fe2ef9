"""Tables that a machine builds once, and its processes then share."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hf_shardsafe.errors import warn
from hf_shardsafe.storage.atomic import locked
from hf_shardsafe.storage.shard import StorageConfig

#: Raise the number when the same inputs would give other files.
_FOLDER = "tables-v2"


@cache
def _temporary_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="hf_shardsafe-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked worker
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _root(storage: StorageConfig) -> Path:
    root = Path(storage.cache_dir, _FOLDER)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=root):
            return root
    except OSError as error:
        warn(f"Cannot write to {root} ({error.strerror}), so tables are built anew in each run. Set cache_dir=.")
        return _temporary_folder()


def cached_folder(storage: StorageConfig, name: str | None, build: Callable[[Path], object]) -> Path:
    """The folder of this name, which `build` fills if it is not there yet. It only appears when whole.

    With no name, because the inputs' versions cannot be told, the folder lasts as long as this process.
    """
    if name and (found := Path(storage.cache_dir, _FOLDER, name)).is_dir():
        return found
    folder = _root(storage) / name if name else _temporary_folder() / uuid.uuid4().hex
    with locked(folder, storage.limits.wait_seconds):
        if folder.is_dir():  # another process has built it meanwhile
            return folder
        draft = folder.with_name(f".{uuid.uuid4().hex}.tmp")
        draft.mkdir()
        try:
            build(draft)
            for path in draft.iterdir():
                _flush(path)
            if not folder.is_dir():
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _flush(path: Path) -> None:
    """Write a file through to the disk, so that a power cut cannot leave it in place with parts missing."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
