"""Certificates, proxies and huggingface_hub's own client, against a Hub that speaks TLS."""

import base64
import hashlib
import os
import ssl
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import trustme
from cryptography import x509
from huggingface_hub.utils import _http
from support.hub_mock import HubMock
from support.proxy_mock import ProxyMock
from support.shards import by_rank, flat, load, numbers, write_shards

from hf_shardsafe.storage import http_client
from hf_shardsafe.storage.hub_client import has_custom_client

EVERYTHING = list(range(40))
AUTHORITY = trustme.CA(organization_name="tests", organization_unit_name="authority")


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """A Hub whose authority's certificate lies at `secure.bundle`, and an environment that names nothing."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    http_client._tls_context.cache_clear()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    write_shards(tmp_path / "served", [40], payload=5000)
    with HubMock(tmp_path / "served", tls=context) as hub:
        hub.shard = f"{hub.files_url}/shard-000.tar"
        hub.bundle = tmp_path / "authorities" / f"{subject_hash()}.0"
        hub.bundle.parent.mkdir()
        AUTHORITY.cert_pem.write_to_path(hub.bundle)
        yield hub


def subject_hash():
    """The name under which OpenSSL looks for the authority in a folder."""
    subject = x509.load_pem_x509_certificate(AUTHORITY.cert_pem.bytes()).subject.public_bytes()
    return hashlib.sha1(subject[2:]).digest()[3::-1].hex()


def test_an_unknown_authority_is_refused_at_once(secure, monkeypatch):
    with pytest.raises(OSError, match=r"not trusted.*SSL_CERT_FILE"):
        load(secure.shard)
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.root / "typo.pem"))
    with pytest.raises(OSError, match=r"Cannot read certificates from.*typo"):
        load(secure.shard)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"])
def test_an_authority_named_in_the_environment(secure, monkeypatch, variable):
    monkeypatch.setenv(variable, str(secure.bundle.parent if variable.endswith("DIR") else secure.bundle))
    assert numbers(load(secure.shard)) == EVERYTHING


def test_an_authority_in_the_systems_store(secure, monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", lambda self: AUTHORITY.configure_trust(self))
    assert numbers(load(secure.shard)) == EVERYTHING


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "prefix", "greeting"),
    [
        ("https_proxy", "", b"CONNECT"),
        ("HTTPS_PROXY", "http://me:p%40ss@", base64.b64encode(b"me:p@ss")),
        ("all_proxy", "http://", b"CONNECT"),
        ("ALL_PROXY", "socks5://", b"\x05"),
    ],
)
def test_proxies(secure, monkeypatch, variable, prefix, greeting):
    monkeypatch.setenv("SSL_CERT_FILE", str(secure.bundle))
    with ProxyMock({urlsplit(secure.shard).port}) as proxy:
        monkeypatch.setenv(variable, prefix + proxy.address)
        assert numbers(load(secure.shard)) == EVERYTHING
        assert greeting in proxy.greetings[0]
        proxy.greetings.clear()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert numbers(load(secure.shard)) == EVERYTHING
        assert proxy.greetings == []


def test_a_malformed_proxy_is_named_without_its_password(secure, monkeypatch):
    monkeypatch.setenv("https_proxy", "ftp://me:secret@127.0.0.1:1")
    with pytest.raises(OSError, match="https_proxy") as caught:
        load(secure.shard)
    assert "secret" not in str(caught.value)


@pytest.fixture
def custom_client(secure):
    """Only this client trusts the Hub."""
    assert not has_custom_client()
    if hasattr(huggingface_hub, "set_client_factory"):
        install, default = huggingface_hub.set_client_factory, _http.default_client_factory
        client_class = type(huggingface_hub.get_session())
        install(lambda: client_class(verify=ssl.create_default_context(cafile=secure.bundle), follow_redirects=True))
    else:
        install, default = huggingface_hub.configure_http_backend, _http._default_backend_factory

        def factory():
            session = default()
            session.verify = str(secure.bundle)
            return session

        install(factory)
    yield
    install(default)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [{}, {"drop_every": 2}, {"error_every": 3}, {"no_length": True, "drop_every": 3}])
def test_huggingface_hubs_client_factory(secure, custom_client, quick_retries, faults):
    vars(secure.options).update(faults, token="hf_secret")
    options = {"storage_options": {"hf": {"endpoint": secure.endpoint}}, "token": "hf_secret"}
    dataset = load("hf://datasets/org/name/*.tar", index="off", remainder="keep", **options)
    assert flat(by_rank(dataset, 3)) == EVERYTHING
    assert secure.stats()["resolve"] == 1
    assert "cdn_with_token" not in secure.stats()
