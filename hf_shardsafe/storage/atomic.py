"""Cache files that several processes write and read at once."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def write_atomically(path: Path, parts: Iterable[bytes]) -> None:
    """Writes a file so that other processes see either the old one or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[bool]:
    """Holds a lock on `path` against other processes. Yields False if it was not free within `seconds`.

    Where the file system cannot make a lock, it yields True without one.
    """
    with ExitStack() as stack:
        free = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{path}.lock", timeout=seconds))
        except Timeout:
            free = False
        except (OSError, NotImplementedError):
            pass
        yield free
