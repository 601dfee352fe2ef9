"""The recipes of docs/evaluation.md, as they stand there, on three ranks. test_recipes.py judges them."""

import contextlib
import os
import re
import sys
from functools import partial
from pathlib import Path

import lightning  # noqa: F401  (imported once, before the fork)
import torch
import torch.distributed as dist
import torch.distributed.nn
from scenarios import fork_ranks, run_all
from support.launch import ROOT
from transformers import Trainer  # noqa: F401

import hf_shardsafe

os.chdir(sys.argv[1])
rank = fork_ranks(3)
dist.init_process_group("gloo")
SETUP, *RECIPES = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "evaluation.md").read_text(), re.S | re.M)


class Crash(Exception):
    pass


def crashing(model, steps):
    """A model that fails in its next call after so many."""
    calls = iter(range(steps))

    def call(*inputs):
        if next(calls, None) is None:
            raise Crash
        return model(*inputs)

    return call


def follow(name, keep):
    page = {}
    exec(SETUP, page)
    model = page["model"]
    dataset = page["validation"] = page["validation"].filter(keep) if keep else page["validation"]
    (whole,) = torch.utils.data.DataLoader(dataset, 1000)
    for recipe in RECIPES:
        exec(recipe, page)

    first, second, third = (Path(f"{name}-{run}") for run in range(3))
    with contextlib.suppress(Crash, hf_shardsafe.ShardSafeError):
        page["predict"](crashing(model, [3, 0, 1][rank]), dataset, first)
    for folder, earlier in ((second, first), (third, second)):
        dist.barrier()
        page["predict"](model, dataset, folder, earlier)
    return {
        "alone": model(whole["pixels"], whole["labels"])["loss"].item(),
        "keys": whole["key"],
        **{recipe: page[f"{recipe}_loss"] for recipe in ("ddp", "lightning", "trainer")},
    }


def lopsided(row):
    return int(row["key"]) < 45 or int(row["key"]) % 9 == 0


run_all({"counted": partial(follow, "counted", None), "filtered": partial(follow, "filtered", lopsided)}, ".")
