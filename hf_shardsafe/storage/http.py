"""Byte ranges over HTTP. Every answer is checked, and a broken one continues from the byte reached."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass
from http.client import HTTPException
from urllib.parse import urljoin, urlsplit

import urllib3

from hf_shardsafe.errors import StorageError, redact, warn
from hf_shardsafe.storage.http_client import HttpClient, basic_auth, finish
from hf_shardsafe.storage.hub import hub_request
from hf_shardsafe.storage.retry import RetryPolicy, TransientError, status_error
from hf_shardsafe.storage.shard import Shard, StorageConfig, protocol_of, traffic

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PIECE = 1 << 20
_FAR = 1 << 62
_BROKEN = (urllib3.exceptions.HTTPError, HTTPException, ConnectionError, TimeoutError, TransientError)


@dataclass
class _Body:
    response: urllib3.BaseHTTPResponse
    position: int
    end: int | None


def _plain_request(url: str, storage: StorageConfig) -> tuple[str, dict[str, str]]:
    options = storage.options_for(protocol_of(url))
    options = {**options.pop("client_kwargs", {}), **options}
    headers = {**urllib3.make_headers(basic_auth=basic_auth(url)), **options.pop("headers", {})}
    if auth := options.pop("auth", None):
        headers.update(urllib3.make_headers(basic_auth=f"{auth[0]}:{auth[1]}"))
    if cookies := options.pop("cookies", None):
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
    if unused := sorted(options.keys() - {"trust_env", "block_size", "cache_type"}):
        warn(f"For HTTP, storage_options may hold headers, auth and cookies. Not used: {unused}.")
    return url, headers


class HttpFile:
    def __init__(
        self,
        shard: Shard,
        storage: StorageConfig,
        client: HttpClient,
        stopped: threading.Event,
        resolving: threading.Lock,
    ) -> None:
        self.metadata = storage.metadata_of(shard)
        self._shard, self._limits, self._client = shard, storage.limits, client
        self._stopped, self._resolving = stopped, resolving
        self._on_hub = shard.location.startswith("hf://")
        self._url, self._headers = (hub_request if self._on_hub else _plain_request)(shard.location, storage)
        self._held: list[_Body] = []  # a server that ignores Range is read through one open answer

    def fetch(self, start: int, stop: int) -> bytes:
        attempts = RetryPolicy(self._shard.url, self._limits, self._stopped)
        parts: list[bytes] = []
        furthest = -1
        while start < (stop := stop if self.metadata.size is None else min(stop, self.metadata.size)):
            body, before = None, start
            try:
                body = self._resume(start) or self._request(start, stop)
                while body and (piece := self._read(body, start, stop)):
                    if body.position > start:
                        parts.append(piece)
                        start = body.position
                    if start >= stop or body.position == body.end:
                        self._put_down(body)
                        break
                else:
                    # With no length given, the end looks like a dropped connection until it comes twice.
                    if body and (self.metadata.size is not None or body.position != furthest):
                        furthest = max(furthest, body.position)
                        raise TransientError("the connection ended early")
                    if body:
                        self.metadata.size = furthest
            except _BROKEN as error:
                if body:
                    body.response.close()
                if start > before:
                    attempts.progressed()
                attempts.failed(error)
        return b"".join(parts)

    @staticmethod
    def _read(body: _Body, start: int, stop: int) -> bytes:
        wanted = (start if body.position < start else stop) - body.position
        piece = body.response.read1(min(wanted, _PIECE))
        body.position += len(piece)
        traffic.total += len(piece)
        return piece

    def _put_down(self, body: _Body) -> None:
        if body.response.status == 200 and body.position != body.end:
            self.close()
            self._held.append(body)
        else:
            finish(body.response)

    def _resume(self, start: int) -> _Body | None:
        try:
            body = self._held.pop()
        except IndexError:
            return None
        if body.position <= start:
            return body
        body.response.close()
        return None

    def _send(self, method: str, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        own = urlsplit(url)[:2] == urlsplit(self._url)[:2]  # credentials never follow a redirect elsewhere
        return self._client.request(method, url, {**self._headers, **headers} if own else headers)

    def _signed_url(self) -> str:
        """Ask the Hub once, without a Range, which makes the link good for every range."""
        with self._resolving:
            url = self._url
            for _ in range(_MOST_REDIRECTS):
                if target := self.metadata.target:
                    return target
                response = self._send("HEAD", url, {})
                finish(response)
                if response.status not in (200, *_REDIRECTS):
                    raise status_error(self._shard.url, response.status, response.headers)
                listed, linked = self._shard.version or "", response.headers.get("X-Linked-Etag", "").strip('"')
                if listed.startswith("sha256:") and len(linked) == 64 and listed != f"sha256:{linked}":
                    raise self._shard.changed("content", listed, linked)
                url = urljoin(url, response.headers.get("Location", ""))
                if response.status == 200 or urlsplit(url)[:2] != urlsplit(self._url)[:2]:
                    self.metadata.target, self.metadata.version = url, None
        raise StorageError(f"{redact(self._shard.url)}: too many redirects. Check the URL.")

    def _request(self, start: int, stop: int) -> _Body | None:
        first = url = self._signed_url() if self._on_hub else self._url
        for _ in range(_MOST_REDIRECTS):
            response = self._send("GET", url, {"Range": f"bytes={start}-{stop - 1}"})
            if response.status in (200, 206):
                try:
                    return self._accept(response, start, stop)
                except Exception:
                    response.close()
                    raise
            finish(response)
            if response.status in _REDIRECTS:
                url = urljoin(url, response.headers.get("Location", ""))
            elif response.status == 416:
                total = response.headers.get("Content-Range", "").rpartition("/")[2]
                self._learn_size(min(int(total), start) if total.isdigit() else start)
                return None
            elif response.status in (400, 403, 410) and self._on_hub and first != self._url and self._expire(first):
                raise TransientError(f"HTTP {response.status} from a signed link")
            else:
                raise status_error(self._shard.url, response.status, response.headers)
        raise StorageError(f"{redact(self._shard.url)}: too many redirects. Check the URL.")

    _refusals = 0

    def _expire(self, target: str) -> bool:
        """Forget a refused link. Fresh links that are refused as well mean that access is denied."""
        if self.metadata.target == target:
            self.metadata.target = None
        self._refusals += 1
        return self._refusals <= 3

    def _accept(self, response: urllib3.BaseHTTPResponse, start: int, stop: int) -> _Body:
        headers, self._refusals = response.headers, 0
        if version := headers.get("ETag", "").removeprefix("W/").strip('"') or headers.get("Last-Modified"):
            if self.metadata.version not in (None, version):
                raise self._shard.changed("ETag or date", self.metadata.version, version)
            self.metadata.version = version
        if response.status == 200:
            self.metadata.ignores_range = True
            if response.length_remaining is not None:
                self._learn_size(response.length_remaining)
            return _Body(response, 0, self.metadata.size)
        match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("Content-Range", "").strip())
        if not match or not int(match[1]) <= start <= int(match[2]):
            raise TransientError("the server sent another range than the one asked for")
        if match[3] != "*":
            self._learn_size(int(match[3]))
        return _Body(response, int(match[1]), int(match[2]) + 1)

    def _learn_size(self, size: int) -> None:
        if self.metadata.size not in (None, size):
            raise self._shard.changed("size", self.metadata.size, size)
        self.metadata.size = size

    def probe(self) -> None:
        if self.metadata.size is None or not (self.metadata.version or self._shard.version):
            self.fetch(0, 1)
        position = 0
        while self.metadata.size is None and position < _FAR:  # the server states no length: count
            position += len(self.fetch(position, position + 8 * _PIECE))

    def close(self) -> None:
        while self._held:
            self._held.pop().response.close()
