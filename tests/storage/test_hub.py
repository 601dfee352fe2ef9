"""The Hub's buckets, mirrors, refusals and signed links."""

import multiprocessing
import os
import stat

import huggingface_hub
import pytest
from support.hub_mock import HubMock
from support.shards import by_rank, flat, load, numbers, write_shards

from hf_shardsafe.storage import hub as hub_module
from hf_shardsafe.storage import links
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import StorageConfig

needs_buckets = pytest.mark.skipif(not hasattr(huggingface_hub.HfApi, "bucket_info"), reason="needs buckets")


def first_byte(endpoint, shard, token=None):
    """As a new process would read it."""
    with Session() as session:
        return session.read(shard, StorageConfig(token, endpoint=endpoint), 0, 1)


@pytest.fixture
def shard(hub):
    write_shards(hub.root, [1])
    (shard,) = Lister(StorageConfig(endpoint=hub.endpoint)).resolve([f"hf://datasets/{hub.repo}/*.tar"], "")
    hub.reset()
    return shard


@pytest.mark.slow
@needs_buckets
@pytest.mark.parametrize("form", ["hf://buckets/{repo}/data/*.tar", "{endpoint}/buckets/{repo}/resolve/data/{name}"])
def test_a_bucket_is_read_with_one_resolver_call_and_no_listing(hub, form):
    write_shards(hub.root / "data", [100], payload=40_000)
    hub.options.token = "hf_secret"
    files = form.format(repo=hub.repo, endpoint=hub.endpoint, name="shard-000.tar")
    dataset = load(files, token="hf_secret", index="off")
    assert hub.stats()["resolve"] == 1
    hub.reset()
    assert numbers(dataset) == list(range(100))
    assert hub.stats().keys() == {"requests", "cdn", "body_bytes"}
    assert hub.stats()["body_bytes"] <= 1.05 * (hub.root / "data" / "shard-000.tar").stat().st_size


@needs_buckets
def test_a_file_replaced_in_a_bucket_is_an_error(hub):
    write_shards(hub.root, [3])
    (shard,) = Lister(StorageConfig(endpoint=hub.endpoint)).resolve([f"hf://buckets/{hub.repo}/*.tar"], "")
    write_shards(hub.root, [3], first=3)
    with pytest.raises(OSError, match="replaced"):
        first_byte(hub.endpoint, shard)


@pytest.mark.slow
@pytest.mark.parametrize("is_the_hub", [True, False])
def test_a_mirror_that_redirects(hub, monkeypatch, is_the_hub):
    write_shards(hub.root, [100], payload=40_000)
    with HubMock(hub.root) as behind:
        hub.options.mirror_of = behind.endpoint
        if is_the_hub:
            monkeypatch.setattr(hub_module, "HUB_ORIGINS", (behind.endpoint,))
        dataset = load(f"hf://datasets/{hub.repo}/*.tar", token="hf_secret", index="off", remainder="keep")
        assert flat(by_rank(dataset, 3)) == list(range(100))
        assert behind.stats()["resolve"] == 1 < behind.stats()["cdn"]
        assert ("resolve_with_token" in behind.stats()) == is_the_hub
        assert "cdn_with_token" not in behind.stats()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code", "fix"), [(402, "EgressLimitReached", "allowance"), (403, "", "token="), (400, "", "refused")]
)
@pytest.mark.parametrize("kind", ["api", "cdn"])
def test_the_hubs_reason_is_passed_on(hub, quick_retries, kind, status, code, fix):
    write_shards(hub.root, [1])
    headers = {"X-Error-Code": code, "X-Error-Message": "You have downloaded 3 TB.\x1b[2J"}
    vars(hub.options).update(error_every=1, error_on=kind, error_status=status, error_headers=headers)
    with pytest.raises(OSError, match=f"You have downloaded 3 TB.*{fix}") as caught:
        load(f"hf://datasets/{hub.repo}/*.tar")
    assert "\x1b" not in str(caught.value)
    assert "Check the URL" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.tar", "{000..199}.tar"])
def test_a_listing_takes_one_page_for_a_thousand_files(hub, pattern):
    for number in range(200):
        (hub.root / f"{number:03d}.tar").touch()
    shards = Lister(StorageConfig(endpoint=hub.endpoint)).resolve([f"hf://datasets/{hub.repo}/{pattern}"], "")
    assert len(shards) == 200
    assert hub.stats()["api"] <= 4  # with 50 files to a page, the listing alone would take 4


@pytest.mark.slow
def test_processes_share_a_link_in_private(hub, shard, temporary, monkeypatch):
    monkeypatch.setattr(links, "_LOCK_SECONDS", 60)
    monkeypatch.setattr(links, "_PERIOD_SECONDS", 10**12)
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=first_byte, args=(hub.endpoint, shard, "hf_secret")) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert (hub.stats()["resolve"], hub.stats()["cdn"]) == (1, 4)
    (folder,) = temporary.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not any(b"hf_secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())

    hub.options.token = "hf_secret"
    with pytest.raises(PermissionError):
        first_byte(hub.endpoint, shard, token="hf_another")


@pytest.mark.parametrize("flaw", ["open to others", "a link"])
def test_no_link_is_stored_in_an_unsafe_folder(hub, shard, temporary, tmp_path, flaw):
    folder = temporary / f"hf_shardsafe-links-{os.getuid()}"
    if flaw == "a link":
        (tmp_path / "elsewhere").mkdir(mode=0o700)
        folder.symlink_to(tmp_path / "elsewhere")
    else:
        folder.mkdir()
        folder.chmod(0o755)
    assert first_byte(hub.endpoint, shard) == b"0"
    assert list(folder.iterdir()) == []


def test_a_shared_link_that_fails_is_replaced_for_all(hub, shard, temporary, quick_retries, monkeypatch):
    monkeypatch.setattr(links, "_PERIOD_SECONDS", 10**12)
    first_byte(hub.endpoint, shard)
    (stored,) = (path for path in temporary.rglob("*") if path.is_file() and path.stat().st_size)
    stored.write_text(f"{hub.cdn_url}/gone")
    assert first_byte(hub.endpoint, shard) == first_byte(hub.endpoint, shard) == b"0"
    assert hub.stats()["resolve"] == 2

    monkeypatch.setattr(links, "_PERIOD_SECONDS", 1)
    first_byte(hub.endpoint, shard)
    assert not stored.exists()


@pytest.mark.parametrize("address", ["https://hf.co", "https://huggingface.co"])
def test_a_link_at_either_address_is_the_hubs(address):
    link = f"{address}/datasets/org/name/resolve/main/a%20b.tar?download=true"
    assert hub_module.as_hub_url(link, StorageConfig()) == "hf://datasets/org/name@main/a b.tar"
    assert hub_module.as_hub_url(link, StorageConfig(endpoint="https://hub.example")) == link
    lookalike = link.replace(address, f"{address}.example")
    assert hub_module.as_hub_url(lookalike, StorageConfig()) == lookalike
