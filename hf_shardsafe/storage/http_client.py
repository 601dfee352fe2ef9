"""HTTP connections, with the certificates and proxies that the environment names.

They serve one pass over the data. None outlives it, and none crosses a fork.
"""

from __future__ import annotations

import os
import socket
import ssl
import sys
import threading
import urllib.request
from contextlib import suppress
from functools import cache
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

import certifi
import urllib3

from hf_shardsafe.errors import StorageError, printable
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.stopping import StopSignal

Response = urllib3.BaseHTTPResponse

COMMON_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "hf_shardsafe"}
_WORTH_DRAINING = 1 << 16

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_CONNECTIONS_PER_HOST = 64


class Client(Protocol):
    def request(self, method: str, url: str, headers: dict[str, str]) -> Response:
        """One request, with no redirect and no retry. The body is left unread."""


class HttpClient:
    """Sends requests through urllib3, over connections that `stop` can break at any time."""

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


def basic_auth(url: str) -> str | None:
    parts = urlsplit(url)
    return f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None


def _system_context() -> ssl.SSLContext:
    if sys.platform == "darwin":  # OpenSSL cannot read the keychain
        with suppress(ImportError):
            import truststore

            return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    return context


@cache  # reading a bundle costs more than a handshake
def _tls_context(bundles: tuple[str, ...], folders: str) -> ssl.SSLContext:
    """The TLS settings that trust the certificates in `bundles`, or else the system's and certifi's.

    Those in `folders` are trusted in either case.
    """
    context = urllib3.util.create_urllib3_context() if bundles else _system_context()
    for path in [*(bundles or [certifi.where()]), *filter(os.path.isdir, folders.split(os.pathsep))]:
        try:
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            variables = ", ".join(_BUNDLE_VARIABLES)
            raise StorageError(
                f"Cannot read certificates from '{printable(path)}' ({error.strerror}). Check {variables}."
            ) from None
    return context


def _proxy_for(scheme: str, host: str) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(host.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def pool_manager(scheme: str, host: str) -> urllib3.PoolManager:
    """Connections to one server, direct or through its proxy."""
    proxy = _proxy_for(scheme, host)
    bundles = tuple(path for name in _BUNDLE_VARIABLES if (path := os.environ.get(name)))
    folders = os.environ.get("SSL_CERT_DIR", "")
    options: dict[str, Any] = {"maxsize": _CONNECTIONS_PER_HOST}
    if scheme == "https":
        options["ssl_context"] = _tls_context(bundles, folders)
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.startswith("https:"):
        options["proxy_ssl_context"] = options["ssl_context"] = _tls_context(bundles, folders)
    try:
        if proxy.startswith("socks"):
            from urllib3.contrib.socks import SOCKSProxyManager

            user, _, password = (basic_auth(proxy) or "").partition(":")
            return SOCKSProxyManager(proxy, user or None, password or None, **options)
        headers = urllib3.make_headers(proxy_basic_auth=basic_auth(proxy))
        return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    except ImportError:
        raise StorageError("The environment names a SOCKS proxy. Run `pip install PySocks`.") from None
    except ValueError:  # its text would show the proxy's password
        raise StorageError(f"{scheme}_proxy or all_proxy holds no proxy's URL, such as http://host:3128.") from None
