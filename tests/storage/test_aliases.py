"""A URL's password and signature reach nothing that is shown or stored, and shards stay apart without them."""

import json

import pytest
from datasets import concatenate_datasets
from support.shards import load, numbers, write_shards

from hf_shardsafe import DataLoader, ShardSafeError, join, metadata, subset, write
from hf_shardsafe.checkpoint.description import listings_in
from hf_shardsafe.cli.main import main
from hf_shardsafe.errors import redact
from hf_shardsafe.index.columns import ShardList
from hf_shardsafe.storage.aliases import Aliases
from hf_shardsafe.storage.shard import Shard

SECRET = "s3cret"


def aliases(*urls):
    return [shard.public_url for shard in ShardList(Aliases().added_to(list(map(Shard, urls))))]


@pytest.mark.parametrize(
    ("url", "alias"),
    [
        ("https://me:p@ss@host:8/a.tar?Signature=x&download=true", "https://host:8/a.tar"),
        ("https://token@host/a.tar?token", "https://host/a.tar"),
        ("ftp://me:pass@host/a.tar", "ftp://host/a.tar"),
        ("zip://a.tar::https://me:pass@host/all.zip?sig=x", "zip://a.tar::https://host/all.zip"),
        ("hf://datasets/org/name@main/a.tar", "hf://datasets/org/name@main/a.tar"),
        ("/data/me@home/what?a=b.tar", "/data/me@home/what?a=b.tar"),
    ],
)
def test_an_alias_is_the_url_without_secrets(url, alias):
    assert aliases(url) == [alias]
    assert redact(url) == alias


def test_links_that_differ_only_in_their_query_stay_apart():
    one, two = aliases("https://host/get?id=1&sig=a", "https://host/get?id=2&sig=b")
    assert one != two
    assert aliases("https://host/get?X-Amz-Date=9&id=2&sig=new") == [two]
    assert len(set(aliases(*(f"https://host/a.tar?{query}" for query in ("v=1", "v=2", "key=1", "key=2"))))) == 4
    assert len(set(aliases("https://host/get?key=1", "https://host/get?key=1"))) == 1


def same_keys(number):
    return [(f"{number % 3}.cls", b"%d" % number)]


def signed(hub, path):
    return hub.files_url.replace("://", f"://reader:{SECRET}@") + path


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/shard-00{}.tar?Signature=s3cret", "/a.tar?file=shard-00{}.tar&Signature=s3cret"])
def test_nothing_stored_holds_a_secret(hub, tmp_path, cache, capsys, path):
    write_shards(hub.root, [3, 3], members=same_keys)
    links = [signed(hub, path.format(number)) for number in range(2)]
    streamed, built = load(links, shard_cache_bytes=1 << 24), load(links, streaming=False)
    table = metadata(streamed)
    urls = list(built["__url__"])
    assert urls == [row["__url__"] for row in streamed] == list(table["__url__"])
    assert len(set(urls)) == 2

    assert numbers(subset(streamed, table.select([1, 5]))) == [1, 5]
    for other in (table.rename_column("cls", "again"), streamed.rename_column("cls", "again")):
        assert [row["again"] for row in join(streamed, other)] == list(range(6))

    built.save_to_disk(tmp_path / "saved")
    write(streamed, tmp_path / "written")
    assert main(["index", links[0], "--output", str(tmp_path / "index"), "--metadata"]) == 0
    states = [streamed.state_dict()]
    next(iter(loader := DataLoader(streamed, batch_size=2)))
    states.append(loader.state_dict())
    listings = [vars(listing) for state in states for listing in listings_in(state)]  # which are stored compressed
    shown = [json.dumps([states, listings]), streamed._repr_html_(), *capsys.readouterr()]
    assert SECRET not in repr([shown, streamed, built.info, streamed.info])
    stored = [file for folder in (tmp_path, cache) for file in folder.rglob("*") if file.is_file()]
    assert [file for file in stored if SECRET.encode() in file.read_bytes() or SECRET in str(file)] == []


def test_namesakes_from_two_loads_are_not_taken_for_one_shard(hub):
    write_shards(hub.root, [3, 3], members=same_keys)
    both = concatenate_datasets([load(signed(hub, f"/a.tar?file=shard-00{number}.tar")) for number in range(2)])
    with pytest.raises(ShardSafeError, match="Two different shards"):
        subset(both, ["1"])
