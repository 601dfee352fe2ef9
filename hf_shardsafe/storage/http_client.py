"""Connections for one pass over the data. None outlives it, and none crosses a fork."""

from __future__ import annotations

import os
import threading
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

import certifi
import urllib3

from hf_shardsafe.errors import StorageError
from hf_shardsafe.limits import Limits

_CONNECTIONS_PER_HOST = 64


def basic_auth(url: str) -> str | None:
    parts = urlsplit(url)
    return f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None


class HttpClient:
    def __init__(self, limits: Limits, stopped: threading.Event) -> None:
        self._timeout = limits.stall_seconds
        self._stopped = stopped
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._responses: WeakSet[urllib3.BaseHTTPResponse] = WeakSet()
        self._lock = threading.Lock()

    def _manager(self, url: str) -> urllib3.PoolManager:
        scheme, host = origin = urlsplit(url)[:2]
        with self._lock:
            if origin not in self._managers:
                bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or certifi.where()
                options: dict[str, Any] = {"maxsize": _CONNECTIONS_PER_HOST, "ca_certs": bundle}
                proxy = urllib.request.getproxies().get(scheme)
                if proxy and not urllib.request.proxy_bypass(host.rpartition("@")[2]):
                    headers = urllib3.make_headers(proxy_basic_auth=basic_auth(proxy))
                    self._managers[origin] = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
                else:
                    self._managers[origin] = urllib3.PoolManager(**options)
            return self._managers[origin]

    def request(self, method: str, url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        if self._stopped.is_set():
            raise StorageError("Reading was stopped.")
        response = self._manager(url).request(
            method,
            url,
            headers={"Accept-Encoding": "identity", "User-Agent": "hf_shardsafe", **headers},
            timeout=self._timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        with self._lock:
            self._responses.add(response)
        return response

    def interrupt(self) -> None:
        """Wake the threads that are waiting for a body."""
        with self._lock:
            responses = list(self._responses)
        for response in responses:
            with suppress(ValueError, RuntimeError, OSError):
                response.shutdown()

    def close(self) -> None:
        for response in list(self._responses):
            response.close()
        for manager in self._managers.values():
            for key in manager.pools.keys():  # noqa: SIM118 - the container cannot be iterated
                manager.pools[key].close()
            manager.clear()


def finish(response: urllib3.BaseHTTPResponse) -> None:
    """Give the connection back if little is left to read on it, and close it otherwise."""
    if response.length_remaining is not None and response.length_remaining <= 1 << 16:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()
