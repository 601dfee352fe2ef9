"""python aspect_buckets.py [SHARDS]

Images and captions in batches of one aspect ratio each, as a diffusion model wants them. SHARDS is a folder or a repo
whose records have `jpg` and `txt`. Without it, pieces of scikit-learn's two sample photos are used.
"""

import math
import random
import sys
import tempfile
from collections import Counter

import numpy as np
import torch
from PIL import Image, ImageOps

import hf_shardsafe

SIZES = [(96, 160), (112, 144), (128, 128), (144, 112), (160, 96)]


def nearest_size(row: dict) -> tuple[int, int]:
    width, height = row["jpg"].size
    return min(SIZES, key=lambda size: abs(math.log(size[0] / size[1] * height / width)))


def augment(row: dict) -> dict:
    size = nearest_size(row)
    image = ImageOps.fit(row["jpg"].convert("RGB"), size, centering=(random.random(), random.random()))
    return {"pixels": np.array(image), "size": size}


def collate(batch: dict) -> dict:
    return {"pixels": torch.from_numpy(np.stack(batch["pixels"])).permute(0, 3, 1, 2), "captions": batch["txt"]}


def main(shards: str) -> None:
    dataset = hf_shardsafe.load_dataset(shards, split="train", streaming=True, decode_size=160)
    dataset = dataset.shuffle(seed=0).map(augment, seed=0, on_error="skip", remove_columns="jpg")
    dataset = hf_shardsafe.bucket_batches(dataset, key="size", batch_size=16)
    loader = hf_shardsafe.DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=collate, steps_per_epoch=20)
    shapes = Counter(tuple(batch["pixels"].shape) for batch in loader)
    for shape, batches in sorted(shapes.items()):
        print(f"{batches:3} batches of shape {shape}")


def sample_records():
    from sklearn.datasets import load_sample_image

    rng = random.Random(0)
    for name in ("china", "flower"):
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for number in range(250):
            piece = photo.crop((0, 0, rng.randint(200, 420), rng.randint(200, 420)))
            yield {"__key__": f"{name}{number}", "jpg": piece, "txt": f"a corner of the {name} photo"}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            hf_shardsafe.write(sample_records(), f"{folder}/shards")
            main(f"{folder}/shards")
