"""A file to read, and the credentials to read it with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import fsspec

from hf_shardsafe.errors import StorageError, redact
from hf_shardsafe.limits import Limits


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def is_http(url: str) -> bool:
    return protocol_of(url) in ("http", "https")


def server_of(url: str) -> str:
    """The scheme and the host or bucket, such as s3://bucket."""
    return "/".join(url.split("/", 3)[:3])


def split_folder(url: str) -> tuple[str, str]:
    """A URL's folder and its file name, without an HTTP query."""
    folder, _, name = (url.partition("?")[0] if is_http(url) else url).rpartition("/")
    return folder, name


class Shard(NamedTuple):
    """A file as the listing found it. `url` is as the user gave it, and `pinned` names a Hub file by commit.

    A split archive has `parts`, and no file need exist at its `url`. A `url` that may hold a password or a signature
    has an `alias` without them.
    """

    url: str
    size: int | None = None
    version: str | None = None
    pinned: str | None = None
    parts: tuple[Shard, ...] = ()
    alias: str | None = None

    @property
    def public_url(self) -> str:
        """What rows and tables call the shard."""
        return self.alias or self.url

    @property
    def files(self) -> tuple[Shard, ...]:
        """The files that hold the shard's bytes."""
        return self.parts or (self,)

    @property
    def location(self) -> str:
        return self.pinned or self.url

    @property
    def name(self) -> str:
        return split_folder(self.url)[1]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def changed(self, what: str, before: object, now: object) -> StorageError:
        return StorageError(
            f"{redact(self.url)} was replaced or changed while in use: its {what} was {before} and is now {now}. "
            "Load the dataset again, and write new data under new names."
        )


@dataclass
class RemoteMetadata:
    """What answers have shown of a remote file. Later answers must agree. `target` is the Hub's signed link."""

    size: int | None = None
    version: str | None = None
    target: str | None = field(default=None, repr=False)
    ignores_range: bool = False

    def learn_size(self, shard: Shard, size: int) -> None:
        if self.size not in (None, size):
            raise shard.changed("size", self.size, size)
        self.size = size

    def learn_version(self, shard: Shard, what: str, version: str) -> None:
        known = self.version
        if known not in (None, version):
            raise shard.changed(what, known, version)
        self.version = version


@dataclass(eq=False)
class StorageConfig:
    """How to reach files. It holds secrets, so it never goes into a message, an index or a state."""

    token: str | bool | None = field(default=None, repr=False)
    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    endpoint: str = "https://huggingface.co"
    limits: Limits = field(default_factory=Limits)
    cache_dir: str = ""
    shard_cache_bytes: int = 0
    metadata: dict[str, RemoteMetadata] = field(default_factory=dict, repr=False)
    #: The servers that have given bytes. When one of them fails, that is an outage and not a wrong URL.
    answered: set[str] = field(default_factory=set, repr=False)

    def options_for(self, protocol: str) -> dict[str, Any]:
        """The storage options for one protocol. As in datasets, they are given flat or under its name."""
        if protocol in self.storage_options:
            options = dict(self.storage_options[protocol])
        else:
            protocols = {"hf", *fsspec.available_protocols()}
            options = {k: v for k, v in self.storage_options.items() if k not in protocols}
        return {"endpoint": self.endpoint, "token": self.token, **options} if protocol == "hf" else options

    def metadata_of(self, shard: Shard) -> RemoteMetadata:
        return self.metadata.setdefault(shard.location, RemoteMetadata(size=shard.size))


class File(Protocol):
    """A file that is read by offset. Reading forward is cheap in every implementation."""

    shard: Shard

    @property
    def size(self) -> int | None:
        """The file's length, or None while that is unknown."""

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes from `offset`. There are fewer only at the end of what can be read."""

    def check(self) -> None:
        """Raise if the bytes given so far are known to be unsound."""

    def close(self) -> None: ...


class Remote(Protocol):
    """A file on a server, from which ranges are fetched. Each kind of server has a class of its own."""

    metadata: RemoteMetadata

    def fetch(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`. There are fewer only at the end of the file."""

    def probe(self) -> None:
        """Asks the server for the size and the version, unless `metadata` has them."""

    def close(self) -> None: ...


class Traffic:
    """What this process reads from files and servers."""

    def __init__(self) -> None:
        #: The bytes so far.
        self.total = 0
        #: How many of those a loader has counted as its own, or has passed over.
        self.claimed = 0
        #: The shard of the latest read.
        self.latest: Shard | None = None
        self._requests: dict[object, Shard] = {}

    @contextmanager
    def request(self, shard: Shard) -> Iterator[None]:
        key = object()
        self._requests[key] = self.latest = shard
        try:
            yield
        finally:
            del self._requests[key]

    def awaited_shard(self) -> Shard | None:
        """The shard of the oldest request that is still open, or else of the latest read."""
        return next(iter(self._requests.copy().values()), self.latest)


traffic = Traffic()
