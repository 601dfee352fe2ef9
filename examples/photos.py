"""Three shards of real photos with captions, for the notebooks: `python examples/photos.py FOLDER`.

Each record is a crop of a picture that comes with scikit-image or scikit-learn, so nothing is downloaded. Its `json`
names the picture, its maker and its licence. The captions are model-labelled.
"""

import io
import random
import sys
from pathlib import Path
from typing import NamedTuple

import skimage.data
from PIL import Image
from sklearn.datasets import load_sample_image
from webdataset import TarWriter

SHARD_SIZES = (240, 160, 80)


class Photo(NamedTuple):
    name: str
    caption: str
    credit: str


FROM_SCIKIT_IMAGE = [
    Photo("chelsea", "a tabby cat", "Stefan van der Walt, CC0"),
    Photo("coffee", "a cup of espresso", "Rachel Michetti, CC0"),
    Photo("astronaut", "an astronaut in an orange suit", "NASA, public domain"),
    Photo("rocket", "a rocket on its launch pad", "SpaceX, public domain"),
    Photo("camera", "a man behind a camera", "Lav Varshney, CC0"),
    Photo("hubble_deep_field", "distant galaxies", "NASA, public domain"),
    Photo("coins", "old Greek coins", "Brooklyn Museum, no known restrictions"),
    Photo("retina", "a human retina", "Mikael Häggström, CC0"),
]
FROM_SCIKIT_LEARN = [
    Photo("china", "a pagoda above a lake", "danielbuechele, CC BY 2.0"),
    Photo("flower", "an orange flower", "vultilion, CC BY 2.0"),
]


def load_photos() -> list[tuple[Photo, Image.Image]]:
    arrays = {photo: getattr(skimage.data, photo.name)() for photo in FROM_SCIKIT_IMAGE}
    arrays |= {photo: load_sample_image(f"{photo.name}.jpg") for photo in FROM_SCIKIT_LEARN}
    return [(photo, Image.fromarray(array).convert("RGB")) for photo, array in arrays.items()]


def random_crop(image: Image.Image, chance: random.Random) -> Image.Image:
    width, height = (int(side * chance.uniform(0.6, 1)) for side in image.size)
    left, top = chance.randint(0, image.width - width), chance.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height))
    crop.thumbnail((480, 480))
    return crop


def write_shards(folder: Path, sizes: tuple[int, ...] = SHARD_SIZES, cut_short: tuple[int, ...] = ()) -> None:
    """The JPEGs of the records that are numbered in `cut_short` lose their second half, as after a bad download."""
    photos, chance, first = load_photos(), random.Random(0), 0
    folder.mkdir(parents=True, exist_ok=True)
    for shard, size in enumerate(sizes):
        with TarWriter(str(folder / f"train-{shard:03d}.tar"), mtime=0) as writer:
            for number in range(first, first + size):
                photo, image = photos[number % len(photos)]
                crop, encoded = random_crop(image, chance), io.BytesIO()
                crop.save(encoded, "JPEG", quality=90)
                jpeg = encoded.getvalue()
                if number in cut_short:
                    jpeg = jpeg[: len(jpeg) // 2]
                facts = {"credit": photo.credit, "photo": photo.name, "width": crop.width, "height": crop.height}
                writer.write({"__key__": f"{number:04d}", "jpg": jpeg, "txt": photo.caption, "json": facts})
        first += size


if __name__ == "__main__":
    write_shards(Path(sys.argv[1]))
