"""What the training examples share: scikit-learn's handwritten digits as three uneven shards, and a small model."""

import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

# Imported later, this would keep the process group alive in its default arguments, and gloo can abort at exit.
import torch.distributed.nn

import hf_shardsafe

SHARD_SIZES = (1200, 500, 97)


def write_shards(folder: Path, sizes: tuple[int, ...] = SHARD_SIZES) -> None:
    from PIL import Image
    from sklearn.datasets import load_digits
    from webdataset import TarWriter

    digits, first = load_digits(), 0
    folder.mkdir(parents=True, exist_ok=True)
    for shard, size in enumerate(sizes):
        with TarWriter(str(folder / f"train-{shard:03d}.tar"), mtime=0) as writer:
            for number in range(first, first + size):
                image = Image.fromarray((digits.images[number] * 255 / 16).astype(np.uint8))
                writer.write({"__key__": f"{number:04d}", "png": image, "cls": int(digits.target[number])})
        first += size


def to_tensors(row: dict) -> dict:
    pixels = torch.from_numpy(np.asarray(row["png"], np.float32).ravel() / 255)
    return {"pixels": pixels, "labels": row["cls"], "number": int(row["__key__"])}


def load(folder: str | Path):
    dataset = hf_shardsafe.load_dataset(str(folder), split="train", streaming=True)
    return dataset.shuffle(seed=0).map(to_tensors, remove_columns=dataset.column_names)


def leave_job() -> None:
    """Stop gloo's threads while Python still runs. Call it once nothing refers to the DDP model."""
    gc.collect()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class Model(torch.nn.Module):
    """With TRACE set, it also prints which records each step trains on."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def forward(self, pixels, labels, number):
        if os.environ.get("TRACE"):
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            sys.stdout.write(f"trace {json.dumps([rank, number.tolist()])}\n")
            sys.stdout.flush()
        return {"loss": torch.nn.functional.cross_entropy(self.layers(pixels), labels)}


if __name__ == "__main__":
    write_shards(Path(sys.argv[1]))
