"""Pipelines with seeded maps, for a real job and for the one process that checks it."""

import random

import numpy as np
import torch

from support.shards import load


def draw(row):
    if row["cls"] == 20:
        raise ValueError("too dark")
    return {"draw": random.random() + float(np.random.rand()) + torch.rand(1).item()}


def pairs(rows):
    return [[row["cls"], row["draw"]] for row in rows]


def lopsided(folder):
    dataset = load(folder / "*.tar", index="off", remainder="keep")
    dataset = dataset.filter(lambda row: row["cls"] < 40 or row["cls"] % 10 == 0)
    return dataset.map(draw, seed=0, on_error="skip").repeat(3)


def chosen_by_a_draw(folder):
    dataset = load(folder / "*.tar", remainder="keep").map(draw, seed=0, on_error="skip")
    return dataset.filter(lambda row: row["draw"] < 1.5).take(36)


PIPELINES = {"lopsided": lopsided, "chosen by a draw": chosen_by_a_draw}
