import io
import json
import re
from html.parser import HTMLParser

import pytest
from PIL import Image
from support.shard_cases import pack, picture
from support.shards import load

from hf_shardsafe import browse, explain
from hf_shardsafe.index import lookup

ATTACK = '<script>alert(1)</script>"><img src=x onerror=alert(1)>'


def tags(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def test_html_shows_media_and_is_escaped_and_bounded(tmp_path, monkeypatch):
    fields = {"png": picture(1), "wav": bytes(2_000_000), "txt": ATTACK.encode() * 10**4, "<b>x": b"\xff" * 9}
    fields["json"] = json.dumps({ATTACK: [ATTACK] * 10**4}).encode()
    key = ATTACK.replace("/", "")
    (tmp_path / "<i>.tar").write_bytes(
        pack([(f"{key}{i}.{name}", data) for i in range(2) for name, data in fields.items()])
    )
    dataset = load(tmp_path / "<i>.tar")
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "scan", None)
        pages = [dataset._repr_html_(), dataset.shuffle(seed=0)._repr_html_()]
    assert all("not counted yet" in page for page in pages)
    for page in [*pages, browse(dataset)._repr_html_()]:
        shown = tags(page)
        assert {tag for tag, _ in shown} <= {"div", "b", "table", "tr", "th", "td", "img", "audio"}
        assert [a["src"][:14] for _, a in shown if "src" in a] == ["data:image/png", "data:audio/wav"] * 2
        assert "&lt;script&gt;" in page
        assert len(page) < 1_200_000
    assert len(browse(dataset)) == len(dataset) == 2
    assert "2 rows" in dataset._repr_html_()
    assert "i" not in {tag for tag, _ in tags(explain(dataset, world_size=2)._repr_html_())}


@pytest.mark.parametrize(("size", "width"), [((8, 8), 160), ((640, 480), 160), ((640, 20), 160), ((20, 640), 5)])
def test_a_thumbnail_fits_its_cell_whatever_its_shape(tmp_path, size, width):
    Image.new("RGB", size).save(data := io.BytesIO(), "PNG")
    (tmp_path / "one.tar").write_bytes(pack([("0.png", data.getvalue())]))
    page = browse(load(tmp_path / "one.tar"))._repr_html_()
    assert [a["width"] for tag, a in tags(page) if tag == "img"] == [str(width)]
    assert "<b>1 row</b>" in page


def photo(number):
    Image.effect_noise((200, 150), number + 1).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def album(tmp_path, replaced=(), count=8, **options):
    members = {}
    for number in range(count):
        members |= {f"k{number}.jpg": photo(number), f"k{number}.json": json.dumps({"says": f"c{number}"}).encode()}
    (tmp_path / "album.tar").write_bytes(pack((members | dict(replaced)).items()))
    return load(tmp_path / "album.tar", **options)


def tiles(view):
    """For each tile: its key, its number of images, and whether it is marked as broken."""
    figures = re.findall("<figure.*?</figure>", view._repr_html_(), re.DOTALL)
    keys = [re.search("<figcaption><div><b>(.*?)</b>", figure)[1] for figure in figures]
    return [(key, one.count("<img"), 'class="broken"' in one) for key, one in zip(keys, figures, strict=True)]


def sound(numbers):
    return [(f"k{number}", 1, False) for number in numbers]


VIEWS = {"dataset": lambda dataset: dataset, "browse": lambda dataset: browse(dataset)[:6]}


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("index", ["auto", "off"])
class TestTheGrid:
    def test_images_are_tiles_with_captions(self, tmp_path, view, index):
        shown = view(album(tmp_path, index=index))
        assert tiles(shown) == sound(range(6))
        assert re.search(r"<b>k4</b>.{0,60}c4.{0,60}row 4, album.tar", shown._repr_html_())

    @pytest.mark.parametrize("step", ["plain", "map", "torch", "skip"])
    @pytest.mark.parametrize(
        "damage", [{"k2.jpg": photo(30)[:2000]}, {"k2.jpg": b"<html>"}, {"k2.json": b"{"}], ids=["cut", "page", "json"]
    )
    @pytest.mark.filterwarnings("ignore:Skipped")
    def test_a_broken_member_spoils_only_its_own_tile(self, tmp_path, view, index, step, damage):
        dataset = album(tmp_path, damage, index=index, on_error="skip" if step == "skip" else "raise")
        if step == "map":
            dataset = dataset.map(lambda row: {"width": row["jpg"].width})
        shown = tiles(view(dataset.with_format("torch") if step == "torch" else dataset))
        assert shown[:2] + shown[3:] == sound([0, 1, 3, 4, 5])
        assert shown[2][1:] == (0, True)
        assert shown[2][0] == "k2" or step == "skip"

    def test_a_batch_shows_its_images(self, tmp_path, view, index):
        shown = view(album(tmp_path, {"k1.jpg": b"no"}, index=index).batch(3).take(2))
        assert "batch 1: 3 rows" in shown._repr_html_()
        assert tiles(shown) == [*sound([0]), ("k1", 0, True), *sound([2, 3, 4, 5])]


@pytest.mark.slow
@pytest.mark.parametrize("index", ["auto", "off"])
def test_the_rows_before_the_end_of_a_cut_shard_are_shown(tmp_path, index):
    album(tmp_path, count=200)
    shard = tmp_path / "album.tar"
    shard.write_bytes((data := shard.read_bytes())[: data.index(b"k110.jpg") + 700])
    view = browse(load(shard, index=index))[108:]
    assert tiles(view) == [*sound([108, 109]), ("k110", 0, True)]
    assert "truncated" in view._repr_html_()


def test_a_list_of_images_shares_one_tile(tmp_path):
    clips = album(tmp_path).map(lambda row: {"frames": [row["jpg"]] * 20}, remove_columns=["jpg"])
    assert tiles(browse(clips)[:1]) == [("k0", 8, False)]


@pytest.mark.slow
def test_a_large_batch_is_shown_in_part(tmp_path):
    view = browse(album(tmp_path, count=70).batch(30))
    assert tiles(view) == sound(range(24))
    assert "batch 0: 30 rows, of which the first 24 are shown" in view._repr_html_()


def test_a_thumbnail_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (640, 320)).save(data := io.BytesIO(), "JPEG", exif=exif)
    page = browse(album(tmp_path, {"k0.jpg": data.getvalue()}, count=1))._repr_html_()
    assert [a["width"] for tag, a in tags(page) if tag == "img"] == ["80"]
