"""What the package raises and warns, and how foreign text is made safe to show."""

from __future__ import annotations

import errno
import re
import traceback
import warnings
from typing import Any

FETCH_AGAIN = 'Download or write the file again, or pass on_error="skip" to read what can be saved.'

#: In other URLs than HTTP's, a question mark may be a wildcard, so there a query needs an equals sign.
_QUERY = re.compile(
    r"""(\b(?:https?://[^\s?'"]*|[a-z][a-z0-9+.-]*://[^\s?'"]*(?=\?[^\s'"]*=)))\?[^\s'"]+""", re.IGNORECASE
)
_USER_INFO = re.compile(r"(://)[^/\s@:]*:[^/\s]*@|(https?://)[^/\s]*@")
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)


def redact(text: str) -> str:
    """Remove passwords and query strings, where signatures live, from the URLs in `text`."""
    return _USER_INFO.sub(r"\1\2", _QUERY.sub(r"\1", text))


def printable(text: str) -> str:
    """Escape control characters, so that a file's text cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class ShardSafeError(ValueError):
    """Base of the errors raised on purpose. The message holds the cause and the fix.

    Example:
        try:
            rows = list(dataset)
        except hf_shardsafe.ShardSafeError as error:
            print(error)
    """


class ShardError(ShardSafeError):
    """A shard, or a record in it, is damaged or past a limit. `on_error="skip"` passes over these.

    Args:
        cause: What is wrong, and how to mend it.
        shard: The shard's path or URL. It is kept without its password and query.
        key: The record's key, if it is known.
        offset: The byte of the shard at which the damage lies, if it is known.

    Example:
        try:
            rows = list(dataset)
        except hf_shardsafe.ShardError as error:
            print(error.shard, error.key, error.offset)
    """

    def __init__(self, cause: str, *, shard: str = "", key: str | None = None, offset: int | None = None) -> None:
        place = [redact(shard)] if shard else []
        if key is not None:
            place.append(f"record '{key[:200]}'")
        if offset is not None:
            place.append(f"offset {offset}")
        # DataLoader rebuilds a worker's error from its formatted traceback alone.
        super().__init__(printable(f"{', '.join(place)}: {cause}") if place else cause)
        self.cause, self.shard, self.key, self.offset = cause, redact(shard), key, offset

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class SchemaError(ShardSafeError):
    """A value does not fit its feature, and converting it would change it."""


class StorageError(ShardSafeError, OSError):
    """A file cannot be fetched, or changed while it was in use."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file or a pattern names nothing that can be read."""


class StaleIndexError(ShardSafeError):
    """An index or a published count disagrees with its shard."""


class StateError(ShardSafeError):
    """A saved position does not belong to this dataset or topology."""


class JobError(ShardSafeError):
    """The ranks of a job disagree, or one of them failed or never answered."""


class ShardSafeWarning(UserWarning):
    """Category of every warning of the package.

    Example:
        warnings.simplefilter("error", hf_shardsafe.ShardSafeWarning)
    """


def warn(message: str) -> None:
    warnings.warn(printable(redact(message)), ShardSafeWarning, stacklevel=3)


class Once:
    """Remembers which topics were mentioned."""

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def first(self, topic: object) -> bool:
        fresh = topic not in self._topics
        self._topics.add(topic)
        return fresh

    def warn(self, topic: object, message: str) -> None:
        if self.first(topic):
            warn(message)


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
