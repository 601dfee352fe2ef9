"""Signed links that one user's processes on one machine share, so that the Hub is asked once for all of them.

A link opens one file to whoever holds it. So links lie only in a folder that no other user can enter, apart from the
caches that people copy and share, and only a process with the same token finds them.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hf_shardsafe.storage.atomic import locked, write_atomically

_PERIOD_SECONDS = 1800  # half the life of a link
_LOCK_SECONDS = 1


def _private_folder() -> Path | None:
    """This period's folder, or None where it cannot be kept from other users."""
    if not hasattr(os, "getuid"):
        return None
    try:
        root = Path(tempfile.gettempdir(), f"hf_shardsafe-links-{os.getuid()}")
        root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
            return None
        folder = root / str(int(time.time() // _PERIOD_SECONDS))
        if not folder.exists():
            for outdated in set(root.iterdir()) - {folder}:
                shutil.rmtree(outdated, ignore_errors=True)
        return folder
    except OSError:
        return None


def shared_link(key: str, resolve: Callable[[], str], rejected: str | None) -> str:
    """The link that another process stored under `key`, unless it is the `rejected` one. Else resolve and store it."""
    if (folder := _private_folder()) is None:
        return resolve()
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    with locked(path, _LOCK_SECONDS):  # workers start together; one that tires of waiting asks for itself
        with suppress(OSError, ValueError):
            if (stored := path.read_text("utf-8")) not in ("", rejected):
                return stored
        link = resolve()
        with suppress(OSError):
            write_atomically(path, [link.encode()])
        return link
