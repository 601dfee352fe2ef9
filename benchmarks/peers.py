"""Each library's usual way to read shards into dicts with text, JSON and labels decoded."""

import contextlib
import io
import os
from functools import cache
from pathlib import Path

import datasets
import torch
import webdataset
from megatron import energon
from PIL import Image
from spdl_loop import ENCODED

import hf_shardsafe


def pixels(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


DECODED = {**ENCODED, "jpg": pixels}


def _media(dataset, images: bool):
    return (
        dataset if images or "jpg" not in dataset.features else dataset.cast_column("jpg", datasets.Image(decode=False))
    )


def ours(files, images: bool = False, streaming: bool = True, **options):
    return _media(
        hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=streaming, **options), images
    )


def stock(files, images: bool = False, streaming: bool = True, **options):
    hf_shardsafe.unregister()
    return _media(
        datasets.load_dataset("webdataset", data_files=files, split="train", streaming=streaming, **options), images
    )


def web(files, images: bool = False):
    handlers = [webdataset.handle_extension("jpg", pixels)] * images
    return webdataset.WebDataset(files, shardshuffle=False).decode(*handlers)


def _decoded(sample, decoders: dict) -> dict:
    row = {field: decoders[field](data) for field, data in sample.items() if field in decoders}
    return {**row, "__key__": sample["__key__"].rpartition("/")[2]}


class _Cooked(energon.DefaultTaskEncoder):
    decoder = None

    def __init__(self, decoders: dict, finish) -> None:
        @energon.stateless
        def cook(sample):
            return finish(_decoded(sample, decoders))

        self.cookers = [energon.Cooker(cook)]
        super().__init__()


@cache
def _prepared(files: tuple[str, ...]) -> Path:
    """Energon needs its own index. It gets a folder of links, so that no other reader sees that."""
    folder = Path(f"{Path(files[0]).parent}-energon")
    folder.mkdir()
    for file in files:
        os.link(file, folder / Path(file).name)
    with contextlib.redirect_stdout(io.StringIO()):
        names = [Path(file).name for file in files]
        energon.BaseWebdatasetFactory.prepare_dataset(
            folder, names, split_parts_ratio=[("train", 1)], shuffle_seed=None, workers=1
        )
    (folder / ".nv-meta" / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")
    return folder


def nvidia(files, images: bool = False, workers: int = 0, finish=lambda row: row, batch_size: int | None = None):
    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=workers)
    encoder = _Cooked(DECODED if images else ENCODED, finish)
    with contextlib.redirect_stdout(io.StringIO()):
        options = {"split_part": "train", "worker_config": config, "batch_size": batch_size, "task_encoder": encoder}
        return energon.get_loader(energon.get_val_dataset(_prepared(tuple(files)), **options))


class InWorkers(torch.utils.data.IterableDataset):
    """Gives each worker every nth item of `source`, for the readers that have no splitting of their own."""

    def __init__(self, read, source) -> None:
        self.read, self.source = read, source

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.read(self.source[worker.id :: worker.num_workers]))


def essence(rows) -> list[tuple]:
    def value(item):
        return item["bytes"] if isinstance(item, dict) and "bytes" in item else item

    return [tuple(value(row.get(field)) for field in ("__key__", *ENCODED)) for row in iter(rows)]
