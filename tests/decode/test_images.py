"""Images: orientation, damage, and decoding at a smaller scale."""

import io
import pickle
import random
import struct

import datasets
import pytest
from PIL import Image
from support.shard_cases import pack, save
from support.shards import load

from hf_shardsafe import ShardSafeWarning
from hf_shardsafe.decode.images import decode_image, stored_bytes


def photo(size=(24, 16), kind="JPEG", **options):
    out = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1])).save(out, kind, **options)
    return out.getvalue()


def exif(orientation, *, mistyped=False):
    """The mistyped tag is a resolution that is stored as text."""
    tags = [struct.pack("<HHII", 274, 3, 1, orientation), *[struct.pack("<HHII", 282, 2, 4, 0x636261)] * mistyped]
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(tags) + bytes(4)


def by_stock(data):
    return datasets.Image().decode_example({"bytes": data, "path": None})


def pixels(image):
    return image.size, image.tobytes()


def shard_of(tmp_path, pictures):
    save(tmp_path, pack([(f"{number}.jpg", data) for number, data in enumerate(pictures)]), "data.tar")
    return tmp_path / "data.tar"


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_are_turned_as_in_stock_even_with_a_mistyped_tag(kind, orientation):
    expected = by_stock(photo(kind=kind, exif=exif(orientation)))
    for mistyped in (False, True):
        image = decode_image(photo(kind=kind, exif=exif(orientation, mistyped=mistyped)))
        assert pixels(image) == pixels(expected)
        assert image.getexif().get(274) == expected.getexif().get(274)


def test_unreadable_exif_costs_no_picture(tmp_path):
    path = shard_of(tmp_path, [photo(exif=b"Exif\0\0no TIFF header")])
    assert [pixels(row["jpg"]) for row in load(path)] == [pixels(by_stock(photo()))]


def test_a_build_mends_only_the_exif_that_stock_could_not_open(tmp_path):
    sound, mistyped = photo(exif=exif(6)), photo(exif=exif(6, mistyped=True))
    with pytest.warns(ShardSafeWarning, match=r"EXIF data of '1\.jpg'"):
        built = load(shard_of(tmp_path, [sound, mistyped]), streaming=False)
    assert [pixels(row["jpg"]) for row in built] == [pixels(by_stock(sound))] * 2
    assert built.data["jpg"][0].as_py()["bytes"] == sound


def test_a_build_that_skips_keeps_no_broken_image(tmp_path):
    png = photo(kind="PNG")
    path = shard_of(tmp_path, [photo(), photo()[:-60], png[: len(png) // 2], png, b"junk"])
    with pytest.warns(ShardSafeWarning, match="Skipped"):
        built = load(path, streaming=False, on_error="skip")
    assert [(row["__key__"], row["jpg"].size) for row in built] == [("0", (24, 16)), ("3", (24, 16))]


@pytest.mark.parametrize(
    ("decode_size", "size"), [(None, (256, 96)), (97, (256, 96)), (49, (256, 96)), (48, (128, 48)), (1, (32, 12))]
)
def test_decode_size_leaves_both_sides_long_enough(decode_size, size):
    assert decode_image(photo((256, 96)), decode_size=decode_size).size == size
    assert decode_image(photo((256, 96), exif=exif(6)), "L", decode_size).size == size[::-1]
    assert decode_image(photo((256, 96), "PNG"), decode_size=decode_size).size == (256, 96)


def test_an_image_knows_its_file_until_it_is_changed():
    data = photo()
    image = decode_image(data, "L")
    assert stored_bytes(image) == data
    assert stored_bytes(image.rotate(90)) is None
    assert data not in pickle.dumps(image)
    image.putpixel((0, 0), 255 - image.getpixel((0, 0)))
    assert stored_bytes(image) is None
