"""Byte ranges over HTTP. Every answer is checked, and a broken one continues from the byte reached."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from http.client import HTTPException
from urllib.parse import urljoin

import urllib3

from hf_shardsafe.storage.failures import TransientError, status_error
from hf_shardsafe.storage.http_client import Response, finish
from hf_shardsafe.storage.links import MOST_REDIRECTS, REDIRECTS, Link, too_many_redirects
from hf_shardsafe.storage.retry import RetryPolicy
from hf_shardsafe.storage.shard import Shard, StorageConfig, server_of, traffic
from hf_shardsafe.storage.stopping import StopSignal

_PIECE = 1 << 20
_LONGEST_PIECE = 12 << 20
_BROKEN = (urllib3.exceptions.HTTPError, HTTPException, ConnectionError, TimeoutError, TransientError)


@dataclass
class _Body:
    """An open answer: the file's bytes from `position` to `end`, which the server need not have stated."""

    response: Response
    position: int
    end: int | None

    def read(self, size: int, *, wary: bool) -> bytes:
        """The next bytes. A long read saves a copy, but loses them if the connection stalls. A `wary` one does not."""
        piece = self.response.read1(min(size, _PIECE)) if wary else self.response.read(min(size, _LONGEST_PIECE))
        self.position += len(piece)
        traffic.total += len(piece)
        return piece


@dataclass
class _Transfer:
    """The progress of fetching one range, over however many attempts."""

    position: int
    stop: int
    has_failed: bool = False
    furthest_end: int = -1
    _received: io.BytesIO | None = None

    def add(self, piece: bytes) -> None:
        self.position += len(piece)
        if self._received is None:
            self._received = io.BytesIO(piece)  # shares the piece, so a range of one piece is never copied
            self._received.seek(0, io.SEEK_END)
        else:
            self._received.write(piece)

    def result(self) -> bytes:
        return self._received.getvalue() if self._received else b""


class HttpFile:
    """A `Remote` on an HTTP server or the Hub."""

    def __init__(self, shard: Shard, storage: StorageConfig, link: Link, stop: StopSignal) -> None:
        self.metadata = storage.metadata_of(shard)
        self._shard, self._storage = shard, storage
        self._link, self._stop = link, stop
        #: Answers that a later fetch reads on in. A server that ignores Range is read through a single one.
        self._held: list[_Body] = []
        self._first_request_stop = 0

    def expect(self, stop: int) -> None:
        """Says that all bytes up to `stop` will be fetched in turn with no pause, so one request can serve them."""
        self._first_request_stop = stop

    def fetch(self, start: int, stop: int) -> bytes:
        with traffic.request(self._shard):
            return self._fetch_retrying(start, stop)

    def _fetch_retrying(self, start: int, stop: int) -> bytes:
        attempts = RetryPolicy(self._shard.url, self._storage.limits, self._stop, self._storage.answered)
        transfer = _Transfer(start, stop)
        while True:
            if self.metadata.size is not None:
                transfer.stop = min(stop, self.metadata.size)
            if transfer.position >= transfer.stop:
                return transfer.result()
            before = transfer.position
            try:
                self._attempt(transfer)
            except _BROKEN as error:
                transfer.has_failed = True
                if transfer.position > before:
                    attempts.progressed()
                attempts.failed(error)

    def _attempt(self, transfer: _Transfer) -> None:
        stop = max(transfer.stop, self._first_request_stop)
        body = self._resume(transfer.position) or self._request(transfer.position, stop)
        if body is None:
            return
        try:
            self._receive(body, transfer)
        except BaseException:
            body.response.close()
            raise

    def _receive(self, body: _Body, transfer: _Transfer) -> None:
        while transfer.position < transfer.stop and body.position != body.end:
            is_wanted = body.position == transfer.position
            size = transfer.stop - body.position if is_wanted else min(transfer.position - body.position, _PIECE)
            if not (piece := body.read(size, wary=transfer.has_failed)):
                self._ended_early(body, transfer)
                return
            if is_wanted:
                transfer.add(piece)
        is_read_on = body.response.status == 200 or body.position < self._first_request_stop
        if is_read_on and body.position != body.end:
            self.close()
            self._held.append(body)
        else:
            finish(body.response)

    def _ended_early(self, body: _Body, transfer: _Transfer) -> None:
        """Handles a body that stopped short, as a dropped connection or as the end of the file.

        With no length given, the two look alike. It counts as the end once two answers stop at the same byte.
        """
        self._stop.check()
        if self.metadata.size is not None or body.position != transfer.furthest_end:
            transfer.furthest_end = max(transfer.furthest_end, body.position)
            raise TransientError("the connection ended early")
        self.metadata.size = body.position

    def _resume(self, start: int) -> _Body | None:
        if start >= self._first_request_stop and not self.metadata.ignores_range:
            return None
        try:
            body = self._held.pop()
        except IndexError:
            return None
        if body.position <= start:
            return body
        body.response.close()
        return None

    def _request(self, start: int, stop: int) -> _Body | None:
        """Asks for a range and returns the open answer, or None if the file ends before `start`."""
        target = self._link.target()
        try:
            response = self._get(target, {"Range": f"bytes={start}-{stop - 1}"})
        except _BROKEN:
            self._link.replace(target, None)
            raise
        if response.status in (200, 206):
            try:
                return self._accept(response, start)
            except Exception:
                response.close()
                raise
        finish(response)
        if response.status == 416:
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            self._learn_size(min(int(total), start) if total.isdigit() else start)
            return None
        error = status_error(self._shard.url, response.status, response.headers)
        if self._link.replace(target, response.status) and not isinstance(error, TransientError):
            raise TransientError(f"HTTP {response.status} from a signed link")
        raise error

    def _get(self, url: str, headers: dict[str, str]) -> Response:
        for _ in range(MOST_REDIRECTS):
            response = self._link.send("GET", url, headers)
            if response.status not in REDIRECTS:
                return response
            finish(response)
            url = urljoin(url, response.headers.get("Location", ""))
        raise too_many_redirects(self._shard)

    def _accept(self, response: Response, start: int) -> _Body:
        headers = response.headers
        self._link.succeeded()
        if version := headers.get("ETag", "").removeprefix("W/").strip('"') or headers.get("Last-Modified"):
            self.metadata.learn_version(self._shard, "ETag or date", version)
        body = self._whole_file(response) if response.status == 200 else self._range(response, start)
        self._storage.answered.add(server_of(self._shard.url))
        return body

    def _whole_file(self, response: Response) -> _Body:
        self.metadata.ignores_range = True
        if response.length_remaining is not None:
            self._learn_size(response.length_remaining)
        return _Body(response, 0, self.metadata.size)

    def _range(self, response: Response, start: int) -> _Body:
        stated = response.headers.get("Content-Range", "").strip()
        match = re.fullmatch(r"bytes (?P<first>\d+)-(?P<last>\d+)/(?P<total>\d+|\*)", stated)
        if not match or not int(match["first"]) <= start <= int(match["last"]):
            raise TransientError("the server sent another range than the one asked for")
        if match["total"] != "*":
            self._learn_size(int(match["total"]))
        return _Body(response, int(match["first"]), int(match["last"]) + 1)

    def _learn_size(self, size: int) -> None:
        self.metadata.learn_size(self._shard, size)

    def probe(self) -> None:
        if self.metadata.size is None or not (self.metadata.version or self._shard.version):
            self.fetch(0, 1)
        position = 0
        while self.metadata.size is None:  # the server states no length: count
            position += len(self.fetch(position, position + 8 * _PIECE))

    def close(self) -> None:
        while self._held:
            self._held.pop().response.close()
