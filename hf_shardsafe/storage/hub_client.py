"""Requests through the client that a user gave to huggingface_hub, with its certificates, proxies and headers."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

import urllib3

from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.failures import classify
from hf_shardsafe.storage.http_client import COMMON_HEADERS, Response
from hf_shardsafe.storage.stopping import StopSignal

_CHUNK_BYTES = 1 << 16


def has_custom_client() -> bool:
    """Whether `set_client_factory`, or `configure_http_backend` before 1.0, was given a factory of the user's.

    No public name tells. If the private ones go, the answer is yes, which is slower but never wrong.
    """
    from huggingface_hub.utils import _http

    names = vars(_http)
    factory = names.get("_GLOBAL_CLIENT_FACTORY") or names.get("_GLOBAL_BACKEND_FACTORY")
    default = names.get("default_client_factory") or names.get("_default_backend_factory")
    return factory is None or factory is not default


class _Body(io.RawIOBase):
    """Another library's chunks, as a file for urllib3."""

    def __init__(self, chunks: Iterator[bytes], close: Callable[[], None], stop: StopSignal) -> None:
        self._chunks, self._close, self._stop = chunks, close, stop
        self._unread = bytearray()

    def _fill(self, size: int) -> None:
        try:
            while len(self._unread) < size and (chunk := next(self._chunks, b"")):
                self._unread += chunk
        except Exception as error:
            if not self._unread:  # or else the caller has those bytes first, and then finds the body short
                raise ConnectionError(type(error).__name__) from error

    def read(self, size: int = -1) -> bytes:
        size = _CHUNK_BYTES if size < 0 else size
        self._stop.run(lambda: self._fill(size))
        piece = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return piece

    read1 = read

    def close(self) -> None:
        super().close()
        self._close()


class HubClient:
    def __init__(self, limits: Limits, stop: StopSignal) -> None:
        self._timeout, self._stop = limits.stall_seconds, stop

    def request(self, method: str, url: str, headers: dict[str, str]) -> Response:
        from huggingface_hub import get_session

        session, headers = get_session(), {**COMMON_HEADERS, **headers}
        send = self._send_with_httpx if hasattr(session, "build_request") else self._send_with_requests
        try:
            answer, chunks = self._stop.run(lambda: send(session, method, url, headers))
        except Exception as error:
            raise classify(url, error) from None
        return urllib3.HTTPResponse(
            _Body(chunks, answer.close, self._stop),
            dict(answer.headers),
            answer.status_code,
            preload_content=False,
            decode_content=False,
            request_method=method,
        )

    def _send_with_httpx(
        self, session: Any, method: str, url: str, headers: dict[str, str]
    ) -> tuple[Any, Iterator[bytes]]:
        request = session.build_request(method, url, headers=headers, timeout=self._timeout)
        answer = session.send(request, stream=True, follow_redirects=False)
        # A hook of the user's may have read the body already.
        return answer, iter([answer.content]) if answer.is_stream_consumed else answer.iter_raw()

    def _send_with_requests(
        self, session: Any, method: str, url: str, headers: dict[str, str]
    ) -> tuple[Any, Iterator[bytes]]:
        options = {"timeout": self._timeout, "stream": True, "allow_redirects": False}
        answer = session.request(method, url, headers=headers, **options)
        return answer, answer.raw.stream(_CHUNK_BYTES, decode_content=False)
