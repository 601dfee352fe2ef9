"""Telling a fault of the machine from a fault of the record in hand. Only the latter may be skipped."""

from __future__ import annotations

import errno
import traceback

_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)


def _came_from_an_import(error: BaseException) -> bool:
    """A wrong build of torchcodec or torch raises RuntimeError or OSError, from the body of one of its modules."""
    return any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__))


def is_machine_fault(error: BaseException) -> bool:
    """Whether a library is missing or cannot be loaded, or memory, disk space or file handles have run out."""
    is_exhausted = isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES
    return isinstance(error, ImportError | MemoryError) or is_exhausted or _came_from_an_import(error)


def raise_if_machine_fault(error: Exception) -> None:
    """For the handler around a decoder. A library that cannot be loaded always gives an ImportError."""
    if _came_from_an_import(error) and not isinstance(error, ImportError | MemoryError):
        raise ImportError(f"A library that decodes these records cannot be loaded: {error}") from error
    if is_machine_fault(error):
        raise error
