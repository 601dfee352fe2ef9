"""Where the requests for a file go, and which of them carry its credentials.

The Hub serves a file through a signed link, which one user's processes on one machine share, so that it is asked once
for all of them. A link opens the file to whoever holds it. So links lie only in a folder that no other user can enter,
apart from the caches that people copy and share, and only a process with the same token finds them.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import urllib3

from hf_shardsafe.errors import StorageError, warn
from hf_shardsafe.storage.atomic import locked, write_atomically
from hf_shardsafe.storage.failures import shown, status_error
from hf_shardsafe.storage.http_client import Client, Response, basic_auth, finish
from hf_shardsafe.storage.hub import hub_origins, hub_request
from hf_shardsafe.storage.shard import Shard, StorageConfig, protocol_of, server_of

REDIRECTS = (301, 302, 303, 307, 308)
MOST_REDIRECTS = 10
_EXPIRED = (400, 403, 410)
_MOST_REFUSED_LINKS = 3

_PERIOD_SECONDS = 1800  # half the life of a link
_LOCK_SECONDS = 1


def too_many_redirects(shard: Shard) -> StorageError:
    return StorageError(f"{shown(shard.url)}: too many redirects. Check the URL.")


class Link:
    """A URL and its credentials, which never follow a redirect to a server that is not `trusted`."""

    def __init__(self, client: Client, url: str, credentials: dict[str, str], trusted: set[str]) -> None:
        self._client, self._url = client, url
        self._credentials, self._trusted = credentials, trusted

    def send(self, method: str, url: str, headers: dict[str, str]) -> Response:
        credentials = self._credentials if server_of(url) in self._trusted else {}
        return self._client.request(method, url, {**credentials, **headers})

    def target(self) -> str:
        """The URL to ask for bytes."""
        return self._url

    def succeeded(self) -> None:
        """Notes that the target has given bytes."""

    def replace(self, target: str, status: int | None) -> bool:
        """Whether a new target may do better than this one, which answered `status` or not at all."""
        return False


def plain_link(shard: Shard, storage: StorageConfig, client: Client) -> Link:
    url = shard.location
    options = storage.options_for(protocol_of(url))
    options = {**options.pop("client_kwargs", {}), **options}
    headers = {**urllib3.make_headers(basic_auth=basic_auth(url)), **options.pop("headers", {})}
    if auth := options.pop("auth", None):
        headers.update(urllib3.make_headers(basic_auth=f"{auth[0]}:{auth[1]}"))
    if cookies := options.pop("cookies", None):
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
    if unused := sorted(options.keys() - {"trust_env", "block_size", "cache_type"}):
        warn(f"For HTTP, storage_options may hold headers, auth and cookies. Not used: {unused}.")
    return Link(client, url, headers, {server_of(url)})


class HubLink(Link):
    """The link to a file on the Hub. It asks for a signed link once, and again when that one expires."""

    def __init__(self, shard: Shard, storage: StorageConfig, client: Client) -> None:
        super().__init__(client, *hub_request(shard.location, storage), hub_origins(storage))
        self._shard, self._metadata = shard, storage.metadata_of(shard)
        self._lock = threading.Lock()
        self._rejected: str | None = None
        self._is_borrowed = False  # from another process, and not yet seen to work here
        self._refused_links = 0

    def target(self) -> str:
        with self._lock:
            if not (target := self._metadata.target):
                target = self._metadata.target = self._shared_or_new()
            return target

    def _shared_or_new(self) -> str:
        if self._shard.version is None:
            return self._resolve()
        self._is_borrowed = True  # unless `_resolve` is called after all
        key = f"{self._url} {self._shard.version} {self._credentials.get('Authorization')}"
        return shared_link(key, self._resolve, self._rejected)

    def _resolve(self) -> str:
        """Asks the Hub for a signed link. The request has no Range, so the link is good for every range."""
        url, self._is_borrowed = self._url, False
        for _ in range(MOST_REDIRECTS):
            response = self.send("HEAD", url, {})
            finish(response)
            if response.status not in (200, *REDIRECTS):
                raise status_error(self._shard.url, response.status, response.headers)
            self._check_content(response)
            if response.status == 200:
                return url
            url = urljoin(url, response.headers.get("Location", ""))
            if not self._is_resolver(url):
                return url
        raise too_many_redirects(self._shard)

    def _is_resolver(self, url: str) -> bool:
        """Whether a URL is still a Hub's resolver, as after a redirect by a mirror or a renamed repo."""
        _, marker, file = urlsplit(self._url).path.partition("/resolve/")
        return server_of(url) in self._trusted or urlsplit(url).path.endswith(marker + file)

    def _check_content(self, response: Response) -> None:
        listed = self._shard.version or ""
        linked = response.headers.get("X-Linked-Etag", "").strip('"')
        if listed.startswith("sha256:") and len(linked) == 64 and listed != f"sha256:{linked}":
            raise self._shard.changed("content", listed, linked)
        hashed = response.headers.get("X-Xet-Hash")
        if listed.startswith("xet:") and hashed and listed != f"xet:{hashed}":
            raise self._shard.changed("content", listed, hashed)

    def succeeded(self) -> None:
        self._refused_links, self._is_borrowed = 0, False

    def replace(self, target: str, status: int | None) -> bool:
        with self._lock:
            if self._metadata.target != target:  # another thread has met the same
                return True
            is_expired = status in _EXPIRED and not self._is_resolver(target)
            # Fresh links that are refused as well mean that access is denied.
            if not (self._is_borrowed or is_expired) or self._refused_links >= _MOST_REFUSED_LINKS:
                return False
            self._refused_links += 1
            self._metadata.target, self._rejected = None, target
            if not self._shard.location.startswith("hf://buckets/"):  # a commit's file cannot change
                self._metadata.version = None  # the next link may lead to another store, with other ETags
            return True


def _private_folder() -> Path | None:
    """The folder for this half hour's signed links, or None where it cannot be kept from other users."""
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
