"""Batches that come through lent buffers are the batches that torch would have sent."""

import multiprocessing
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data

from hf_shardsafe.integrations.torch import hand_over

pytestmark = pytest.mark.timeout(120)
Pair = namedtuple("Pair", ["left", "right"])


def row(number):
    return {
        "pixels": np.full((100 + number // 2 % 3, 100, 3), number, np.uint8),
        "half": torch.full((20_000,), number, dtype=torch.bfloat16),
        "pair": Pair(torch.full((10_000,), float(number)), torch.tensor(number % 2 == 0)),
        "turned": torch.arange(10_000).view(100, 100).T + number,
        "empty": torch.zeros(0),
        "label": number,
        "text": str(number),
    }


def own_collate(rows):
    stacked = torch.stack([one["half"] for one in rows])
    return [stacked, stacked.T, {"scalar": stacked.sum(), "grad": torch.ones(2, requires_grad=True)}, [1, 2]]


class Batches(data.IterableDataset):
    def __init__(self, collate):
        self.collate = collate

    def __iter__(self):
        send, made, allocate = hand_over.HandOver(self.collate), [], hand_over._shared_bytes
        hand_over._shared_bytes = lambda size: made.append(size) or allocate(size)  # in the worker only
        for step in range(40):
            yield send([row(2 * step), row(2 * step + 1)]), len(made)


def from_a_worker(collate=data.default_collate):
    return data.DataLoader(Batches(collate), None, num_workers=1, collate_fn=tuple, timeout=60)


def described(value):
    if isinstance(value, torch.Tensor):
        content = value.detach().double().numpy().tobytes()
        return value.dtype, value.shape, value.numel() and value.stride(), value.requires_grad, content
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return (type(value), [described(item) for item in value]) if isinstance(value, list | tuple) else value


@pytest.mark.slow
@pytest.mark.parametrize("collate", [data.default_collate, own_collate])
def test_batches_are_unchanged_and_buffers_are_used_again(collate):
    for step, (batch, buffers) in enumerate(from_a_worker(collate)):
        assert described(batch) == described(collate([row(2 * step), row(2 * step + 1)]))
        assert buffers < 30
    assert step == 39


def test_whatever_the_consumer_keeps_is_never_overwritten():
    kept = [(batch["pixels"][1, 5].numpy(), batch["half"][0, :3]) for batch, _ in from_a_worker()]
    assert [(int(pixels.max()), int(half.max())) for pixels, half in kept] == [(2 * n + 1, 2 * n) for n in range(40)]


def test_a_forked_child_keeps_seeing_its_batch():
    context, batches = multiprocessing.get_context("fork"), iter(from_a_worker())
    go_on, held = context.Event(), [next(batches)[0]["pixels"]]
    child = context.Process(target=lambda: exit(0 if go_on.wait(60) and held[0].numpy().max() == 1 else 1))
    child.start()
    held.clear()
    assert sum(1 for _ in batches) == 39
    go_on.set()
    child.join(60)
    assert child.exitcode == 0
