"""The Hub and plain HTTP, on loopback."""

import gc
import os
import pickle
import shutil
import subprocess
import threading
import time
from itertools import islice

import pytest
from datasets.distributed import split_dataset_by_node
from support.hub_mock import _Handler
from support.launch import free_port
from support.shards import batches, by_rank, flat, load, members_of, numbers, write_shards

import hf_shardsafe
from hf_shardsafe import DataLoader, ShardSafeWarning
from hf_shardsafe.cli.main import main

COUNTS = [120, 60, 20]
EVERYTHING = list(range(200))


def files(hub, scheme):
    return f"hf://datasets/{hub.repo}/*.tar" if scheme == "hf" else f"{hub.files_url}/shard-{{000..002}}.tar"


def checked(rows):
    rows = list(iter(rows))
    assert all(row["bin"] == members_of(row["cls"], len(row["bin"]))[2][1] for row in rows)
    return numbers(rows)


FAULTS = {
    "none": {},
    "drops": {"drop_every": 2},
    "stalls": {"stall_every": 7, "stall_seconds": 1},
    "5xx": {"error_every": 3, "error_on": "cdn,files,resolve"},
    "429": {"error_every": 4, "error_status": 429, "retry_after": "0"},
    "ignored range": {"ignore_range": True},
    "ignored range and drops": {"ignore_range": True, "drop_every": 3},
    "no length": {"no_length": True, "drop_every": 3},
    "no length or range": {"no_length": True, "ignore_range": True, "drop_every": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("index", ["published", "auto", "off"])
@pytest.mark.parametrize("scheme", ["hf", "http"])
@pytest.mark.parametrize("fault", FAULTS)
def test_rows_stay_right_through_faults(hub, quick_retries, fault, scheme, index):
    write_shards(hub.root, COUNTS, payload=20_000)
    if index == "published":
        main(["index", str(hub.root)])
    vars(hub.options).update(FAULTS[fault])
    options = {
        "index": index.replace("published", "auto"),
        "limits": {"stall_seconds": 0.1 if fault == "stalls" else 30},
    }
    dataset = load(files(hub, scheme), remainder="keep", **options)
    assert checked(dataset) == EVERYTHING
    assert flat(checked(split_dataset_by_node(dataset, rank, 3)) for rank in range(3)) == EVERYTHING
    injected = {"drop_every": "drops", "stall_every": "stalls", "error_every": "errors"}
    assert all(hub.stats()[count] for option, count in injected.items() if option in FAULTS[fault])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hf", "http"])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_after_the_parent_has_read(hub, scheme, context):
    write_shards(hub.root, COUNTS, payload=3000)
    dataset = load(files(hub, scheme)).shuffle(seed=0)
    rows = iter(dataset)
    first = next(rows)["cls"]
    assert sorted(flat(batches(DataLoader(dataset, 16, num_workers=2, multiprocessing_context=context)))) == EVERYTHING
    assert sorted([first, *checked(rows)]) == EVERYTHING


@pytest.mark.slow
def test_expired_links_are_resolved_again(hub, quick_retries):
    write_shards(hub.root, COUNTS, payload=20_000)
    hub.options.url_ttl = 2
    dataset = load(files(hub, "hf"))
    time.sleep(2)
    hub.options.url_ttl = 3600
    hub.reset()
    assert checked(dataset) == EVERYTHING
    assert hub.stats()["resolve"] == 3


@pytest.mark.slow
def test_a_real_rate_limit_is_waited_out(hub):
    write_shards(hub.root, COUNTS)
    dataset = load(files(hub, "hf"), index="off")
    hub.reset()
    vars(hub.options).update(error_every=3, error_status=429)
    assert numbers(dataset) == EVERYTHING
    assert hub.stats()["errors"] == 1


@pytest.mark.parametrize(("status", "words"), [(401, "storage_options"), (403, "storage_options"), (404, "not found")])
def test_refusals_are_not_retried_and_hide_signatures(hub, status, words):
    write_shards(hub.root, [2])
    vars(hub.options).update(error_every=1, error_status=status)
    with pytest.raises(OSError, match=rf"shard-000\.tar: HTTP {status}.*{words}") as caught:
        load(f"{hub.files_url.replace('//', '//me:secret@')}/shard-000.tar?Signature=secret")
    assert "secret" not in str(caught.value)
    assert hub.stats()["files"] == 1


@pytest.mark.slow
def test_a_private_repo_and_where_its_token_goes(hub, cache):
    write_shards(hub.root, COUNTS)
    hub.options.token = "hf_secret"
    with pytest.raises(OSError, match="token="):
        load(files(hub, "hf"))
    dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, token="hf_secret")
    loader = DataLoader(dataset, 50)
    assert flat(batches(loader)) == EVERYTHING
    assert "cdn_with_token" not in hub.stats()
    shown = f"{loader.state_dict()} {loader.stats()} {dataset.reshard().state_dict()} {dataset!r} {dataset._spec}"
    shown += dataset._repr_html_()
    assert "hf_secret" not in shown
    assert not any(b"hf_secret" in path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert numbers(pickle.loads(pickle.dumps(dataset))) == EVERYTHING


def test_http_headers_and_no_request_per_shard(hub):
    write_shards(hub.root, [2] * 60)
    dataset = load(
        f"{hub.files_url}/shard-{{000..059}}.tar", storage_options={"headers": {"Authorization": "Bearer x"}}
    )
    assert next(iter(dataset))["cls"] == 0
    assert hub.stats()["files"] == hub.stats()["files_with_token"] < 20


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_shard_replaced_mid_read_is_an_error(hub, scheme):
    write_shards(hub.root, [800, 1, 1], payload=30_000)
    rows = iter(load(files(hub, scheme), index="off"))
    next(rows)
    write_shards(hub.root.parent, [800], first=1000, payload=30_000)
    (hub.root.parent / "shard-000.tar").replace(hub.root / "shard-000.tar")
    seen = []
    with pytest.raises(OSError, match=r"shard-000\.tar was replaced"):
        seen.extend(row["cls"] for row in rows)
    assert seen == list(range(1, len(seen) + 1))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
@pytest.mark.parametrize("wrap", [iter, lambda dataset: iter(DataLoader(dataset))])
def test_leaving_early_leaks_no_thread_or_socket(hub, wrap):
    write_shards(hub.root, [300, 200, 100], payload=30_000)
    dataset = load(files(hub, "http"))
    datasets = [dataset, dataset.shuffle(seed=0, buffer_size=50)]

    def held():
        time.sleep(0.3)  # the server's side of a connection lives in this process too
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    gc.collect()
    gc.disable()
    try:
        before = held()
        for one in datasets:
            assert len(list(islice(wrap(one), 60))) == 60
        assert all(now <= then for now, then in zip(held(), before, strict=True))
    finally:
        gc.enable()


@pytest.mark.slow
def test_eight_ranks_fetch_a_large_shard_about_once(hub):
    write_shards(hub.root, [1480], payload=100_000)
    size = (hub.root / "shard-000.tar").stat().st_size

    def fetched(shuffle):
        hub.reset()
        seen = []
        for rank in range(8):
            dataset = hf_shardsafe.load_dataset(hub.repo, split="train", streaming=True, remainder="keep")
            seen += numbers(split_dataset_by_node(dataset.shuffle(seed=0) if shuffle else dataset, rank, 8))
        assert sorted(seen) == list(range(1480))
        return hub.stats()["body_bytes"] / size

    assert size > 150e6
    assert max(fetched(False), fetched(True)) <= 1.25
    main(["index", str(hub.root)])
    assert max(fetched(False), fetched(True)) <= 1.1


@pytest.mark.slow
def test_about_one_resolver_call_for_each_shard(hub):
    write_shards(hub.root, [50] * 20, payload=2000)
    main(["index", str(hub.root)])
    dataset = load(files(hub, "hf")).shuffle(seed=0)
    assert hub.stats()["requests"] < 20
    for epoch in range(2):
        assert sorted(by_rank(dataset, 1, epoch)[0]) == list(range(1000))
    assert hub.stats()["resolve"] == 20 + 2  # and the index's two files


@pytest.mark.slow
def test_byte_cuts_start_after_a_few_requests_and_resume_by_seeking(hub):
    write_shards(hub.root, [4000], payload=10_000)

    def part():
        return split_dataset_by_node(load(f"{hub.files_url}/shard-000.tar", remainder="keep"), 2, 4)

    first = part()
    hub.reset()
    rows = iter(first)
    start = next(rows)["cls"]
    assert hub.stats()["requests"] <= 7
    assert numbers(islice(rows, 899)) == list(range(start + 1, start + 900))
    second = part()
    second.load_state_dict(first.state_dict())
    del rows
    hub.reset()
    assert numbers(second) == list(range(start + 900, start + 1000))
    assert hub.stats()["body_bytes"] < 2e6


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_second_epoch_comes_from_the_cache(hub, scheme):
    write_shards(hub.root, COUNTS, payload=20_000)

    def epoch(number):
        dataset = load(files(hub, scheme), shard_cache_bytes=10**8).shuffle(seed=0)
        return sorted(flat(by_rank(dataset, 4, number)))

    assert epoch(0) == EVERYTHING
    hub.reset()
    assert epoch(1) == EVERYTHING
    assert hub.stats().get("body_bytes", 0) <= 3  # plain HTTP asks each shard for its version


def test_the_cache_keeps_its_limit_and_survives_damage(hub, cache):
    write_shards(hub.root, COUNTS, payload=40_000)
    dataset = load(files(hub, "hf"), shard_cache_bytes=3_500_000)
    assert checked(dataset) == EVERYTHING
    pages = list((cache / "shardsafe" / "pages").iterdir())
    assert 1e6 < sum(page.stat().st_size for page in pages) <= 3_500_000
    for page in pages:
        page.write_bytes(bytes(page.stat().st_size))
    assert checked(dataset.skip(150)) == EVERYTHING[150:]


def test_an_unwritable_cache_does_not_stop_a_job(hub, cache):
    write_shards(hub.root, COUNTS, payload=100)
    (cache / "shardsafe").write_text("not a folder")
    with pytest.warns(ShardSafeWarning, match="Cannot write"):
        assert flat(by_rank(load(files(hub, "hf"), shard_cache_bytes=10**8), 4)) == EVERYTHING


def test_a_changed_remote_file_is_built_again(hub):
    for first in (0, 10):
        write_shards(hub.root, [3], first=first)
        assert numbers(load(f"{hub.files_url}/shard-000.tar", streaming=False)) == [first, first + 1, first + 2]


@pytest.mark.filterwarnings("ignore:.*compressed")
def test_other_file_systems_and_chained_urls(tmp_path):
    import fsspec

    write_shards(tmp_path / "in", COUNTS)
    fsspec.filesystem("memory").put(str(tmp_path / "in"), "/shards", recursive=True)
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "in")
    for pattern in ("memory://shards/*.tar", f"zip://*.tar::{archive}", f"file://{tmp_path}/in/*.tar"):
        assert flat(by_rank(load(pattern), 4)) == EVERYTHING


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_nginx(tmp_path):
    write_shards(tmp_path / "www", COUNTS, payload=20_000)
    main(["index", str(tmp_path / "www")])
    port, temporary = (
        free_port(),
        "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")),
    )
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {temporary}"
        f" gzip on; gzip_types *; server {{ listen 127.0.0.1:{port}; root {tmp_path}/www;"
        f" location /whole/ {{ alias {tmp_path}/www/; max_ranges 0; }} }} }}"
    )
    server = subprocess.Popen(["nginx", "-c", tmp_path / "nginx.conf", "-e", tmp_path / "errors"])
    try:
        for folder in ("", "whole/"):
            for index in ("auto", "off"):
                dataset = load(f"http://127.0.0.1:{port}/{folder}shard-{{000..002}}.tar", index=index, remainder="keep")
                parts = (split_dataset_by_node(dataset.shuffle(seed=0), rank, 3) for rank in range(3))
                assert sorted(flat(map(checked, parts))) == EVERYTHING
    finally:
        server.terminate()
        server.wait(10)


def test_urls_that_differ_only_in_their_query_share_no_cache(hub, monkeypatch):
    monkeypatch.setattr("support.hub_mock._digest", lambda path: "the same ETag")
    for first in (0, 10):
        write_shards(hub.root, [4], first)
        dataset = load(f"{hub.files_url}/shard-000.tar?id={first}", shard_cache_bytes=10**8)
        assert flat(by_rank(dataset, 2)) == list(range(first, first + 4))


def test_a_server_that_refuses_unknown_paths(hub, monkeypatch):
    real = _Handler._json
    monkeypatch.setattr(_Handler, "_json", lambda self, status, *rest: real(self, 400, *rest))
    write_shards(hub.root, [4])
    assert numbers(load(f"{hub.files_url}/shard-000.tar")) == [0, 1, 2, 3]
