"""Connections for one pass over the data. None outlives it, and none crosses a fork."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit
from weakref import WeakSet

import urllib3

from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.network import pool_manager
from hf_shardsafe.storage.stopping import StopSignal

Response = urllib3.BaseHTTPResponse

COMMON_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hf_shardsafe"}
_WORTH_DRAINING = 1 << 16


class Client(Protocol):
    def request(self, method: str, url: str, headers: dict[str, str]) -> Response:
        """One request, with no redirect and no retry. The body is left unread."""


class HttpClient:
    def __init__(self, limits: Limits, stop: StopSignal) -> None:
        self._timeout = limits.stall_seconds
        self._stop = stop
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._responses: WeakSet[Response] = WeakSet()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.RLock()  # the garbage collector may close a session at any point
        stop.on_stop(self._interrupt)

    def request(self, method: str, url: str, headers: dict[str, str]) -> Response:
        self._stop.check()
        response = self._manager(url).request(
            method,
            url,
            headers={**COMMON_HEADERS, **headers},
            timeout=self._timeout,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        with self._lock:
            self._responses.add(response)
        return response

    def _manager(self, url: str) -> urllib3.PoolManager:
        origin = urlsplit(url)[:2]
        with self._lock:
            if origin not in self._managers:
                manager = self._managers[origin] = pool_manager(*origin)
                pools = manager.pool_classes_by_scheme
                manager.pool_classes_by_scheme = {scheme: self._stoppable(pool) for scheme, pool in pools.items()}
            return self._managers[origin]

    def _stoppable(self, pool_class: Any) -> Any:
        """A kind of pool whose connections end at a stop, whether they are being made or waiting for an answer."""
        stop, lock, sockets = self._stop, self._lock, self._sockets

        class Connection(pool_class.ConnectionCls):  # type: ignore[misc]
            def connect(self) -> None:
                stop.run(super().connect)
                connected: Any = getattr(self.sock, "socket", self.sock)  # TLS inside a proxy's TLS has a wrapper
                with lock:
                    sockets.add(connected)
                stop.check()

        return type(pool_class.__name__, (pool_class,), {"ConnectionCls": Connection})

    def _interrupt(self) -> None:
        with self._lock:
            sockets = list(self._sockets)
        for connection in sockets:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, which another thread is using

    def close(self) -> None:
        with self._lock:
            responses, managers = list(self._responses), list(self._managers.values())
        for response in responses:
            response.close()
        for manager in managers:
            for key in manager.pools.keys():  # noqa: SIM118 - the container cannot be iterated
                manager.pools[key].close()
            manager.clear()


def finish(response: Response) -> None:
    """Give the connection back if little is left to read on it, and close it otherwise."""
    if response.length_remaining is not None and response.length_remaining <= _WORTH_DRAINING:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()
