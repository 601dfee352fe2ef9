"""The certificates and proxies that the environment names."""

from __future__ import annotations

import os
import ssl
import sys
import urllib.request
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import certifi
import urllib3

from hf_shardsafe.errors import StorageError, printable

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_CONNECTIONS_PER_HOST = 64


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
    """A named bundle takes the place of the system's store and of certifi's. Folders add to either."""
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
