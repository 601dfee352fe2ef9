import io
import json
from html.parser import HTMLParser

import pytest
import torch
from datasets import interleave_datasets
from PIL import Image
from support.shard_cases import pack, picture
from support.shards import batches, flat, load, numbers, write_shards

from hf_shardsafe import DataLoader, ShardSafeError, browse, explain
from hf_shardsafe.index import catalog
from hf_shardsafe.storage.shard import traffic

ATTACK = '<script>alert(1)</script>"><img src=x onerror=alert(1)>'


def tags(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


@pytest.mark.parametrize("index", ["auto", "off"])
def test_random_access(uneven, index):
    view = browse(load(uneven, index=index).map(lambda row: {"twice": 2 * row["cls"]}))
    assert (len(view), view[60]["twice"], view[-1]["cls"], view["000081"]["twice"]) == (103, 120, 102, 162)
    assert (numbers(view[48:53]), numbers(view[::-50]), numbers(view[10:20][2:4])) == (
        [48, 49, 50, 51, 52],
        [102, 52, 2],
        [12, 13],
    )
    assert numbers(view.sample(9, seed=1)) == numbers(view.sample(9, seed=1)) != numbers(view.sample(9, seed=2))
    assert sorted(numbers(view.sample(999))) == list(range(103))
    with pytest.raises(IndexError, match="103"):
        view[103]
    with pytest.raises(KeyError, match="nope"):
        view["nope"]


def test_a_view_follows_the_datasets_order(uneven):
    dataset = load(uneven).shuffle(seed=0, buffer_size=30)
    view = browse(dataset)
    assert [view[i]["cls"] for i in range(103)] == numbers(dataset)
    assert view["000007"]["cls"] == 7
    with pytest.raises(ShardSafeError, match="before filter"):
        browse(dataset.filter(bool))


def test_each_row_is_one_ranged_read(hub):
    write_shards(hub.root, [300], payload=10_000)
    view = browse(load(f"{hub.files_url}/shard-000.tar"))
    len(view)
    hub.reset()
    assert view[211]["cls"] == 211
    assert hub.stats() == {"requests": 1, "files": 1, "body_bytes": 12_800}


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_view_is_a_map_style_dataset(uneven, context):
    view = browse(load(uneven))
    view[0]
    seen = flat(
        batches(torch.utils.data.DataLoader(view, 8, shuffle=True, num_workers=2, multiprocessing_context=context))
    )
    assert sorted(seen) == list(range(103)) != seen


def test_html_shows_media_and_is_escaped_and_bounded(tmp_path, monkeypatch):
    fields = {"png": picture(1), "wav": bytes(2_000_000), "txt": ATTACK.encode() * 10**4, "<b>x": b"\xff" * 9}
    fields["json"] = json.dumps({ATTACK: [ATTACK] * 10**4}).encode()
    key = ATTACK.replace("/", "")
    (tmp_path / "<i>.tar").write_bytes(
        pack([(f"{key}{i}.{name}", data) for i in range(2) for name, data in fields.items()])
    )
    dataset = load(tmp_path / "<i>.tar")
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "scan", None)
        pages = [dataset._repr_html_(), dataset.shuffle(seed=0)._repr_html_()]
    assert all("not counted yet" in page for page in pages)
    for page in [*pages, browse(dataset)._repr_html_()]:
        shown = tags(page)
        assert {tag for tag, _ in shown} <= {"div", "b", "table", "tr", "th", "td", "img", "audio"}
        assert [a["src"][:14] for _, a in shown if "src" in a] == ["data:image/png", "data:audio/wav"] * 2
        assert "&lt;script&gt;" in page
        assert len(page) < 1_200_000
    assert "2 rows" in dataset._repr_html_()
    assert "i" not in {tag for tag, _ in tags(explain(dataset, world_size=2)._repr_html_())}


@pytest.mark.parametrize(("size", "width"), [((8, 8), 48), ((640, 480), 96), ((640, 20), 96), ((20, 640), 3)])
def test_a_thumbnail_fits_its_cell_whatever_its_shape(tmp_path, size, width):
    Image.new("RGB", size).save(data := io.BytesIO(), "PNG")
    (tmp_path / "one.tar").write_bytes(pack([("0.png", data.getvalue())]))
    page = browse(load(tmp_path / "one.tar"))._repr_html_()
    assert [a["style"].split(";")[0] for tag, a in tags(page) if tag == "img"] == [f"width:{width}px"]
    assert "<b>1 row</b>" in page


@pytest.mark.parametrize("remainder", ["pad", "drop", "keep"])
@pytest.mark.parametrize("kind", ["plain", "shuffled", "mixed"])
def test_explain_agrees_with_the_loader(tmp_path, remainder, kind):
    dataset = load(write_shards(tmp_path, [50, 30, 23], payload=200_000), remainder=remainder)
    dataset = dataset if kind == "plain" else dataset.shuffle(seed=0)
    dataset = interleave_datasets([dataset, dataset.take(9)], [0.9, 0.1], seed=0) if kind == "mixed" else dataset
    for plan in explain(dataset, world_size=4, batch_size=5).ranks:
        before = traffic.total
        steps = batches(DataLoader(dataset, 5, rank=plan.rank, world_size=4))
        assert (plan.records, plan.steps) == (len(flat(steps)), len(steps))
        assert plan.bytes == pytest.approx(traffic.total - before, rel=0.3)
        assert kind == "mixed" or plan.padded == plan.records - len(set(flat(steps)))
    assert kind == "mixed" or sum(p.dropped for p in explain(dataset, world_size=4).ranks) == 3 * (remainder == "drop")


def test_explain_stays_small_at_1024_ranks_and_says_what_it_cannot_know(tmp_path):
    pattern = write_shards(tmp_path, [25] * 100)
    plan = explain(load(pattern).shuffle(seed=0), world_size=1024, num_workers=2, batch_size=2)
    assert (len(plan.ranks), len(str(plan).splitlines())) == (1024, 4)
    assert len(plan._repr_html_()) < 500_000
    assert "ranks 992-1023" in plan._repr_html_()
    uncounted = explain(load(pattern, index="off"), world_size=3)
    assert ({plan.steps for plan in uncounted.ranks}, "no index" in str(uncounted)) == ({None}, True)
    assert "before filtering" in str(explain(load(pattern).filter(bool), world_size=3))
