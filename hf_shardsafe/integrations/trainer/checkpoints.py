"""The data's position in a `transformers.Trainer` checkpoint."""

from __future__ import annotations

import json
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from hf_shardsafe.errors import StateError
from hf_shardsafe.storage.atomic import write_atomically

STATE_FILE = "shardsafe_state.json"


class StepShape(NamedTuple):
    """What one optimizer step holds."""

    world_size: int
    batch_size: int
    accumulation_steps: int

    @property
    def rows(self) -> int:
        return prod(self)


class Checkpoint(NamedTuple):
    """What a resume of the data needs from a checkpoint's folder."""

    folder: Path
    loader_state: dict[str, Any]
    shape: StepShape
    # These three are Trainer's own counts. `epoch` is 1.5 halfway through the second epoch.
    global_step: int
    max_steps: int
    epoch: float


def save_position(folder: Path, loader_state: dict[str, Any], shape: StepShape) -> None:
    saved = {"step_shape": list(shape), "loader": loader_state}
    write_atomically(folder / STATE_FILE, [json.dumps(saved).encode()])


def has_position(folder: Path) -> bool:
    return (folder / STATE_FILE).is_file()


def read_checkpoint(folder: Path) -> Checkpoint:
    if not has_position(folder):
        raise StateError(
            f"Cannot resume: {folder / STATE_FILE} is missing, so this checkpoint was not saved with TrainerMixin. "
            "Resume it without the mixin, or pass ignore_data_skip=True to start the data anew."
        )
    try:
        ours, trainers = (json.loads((folder / name).read_bytes()) for name in (STATE_FILE, "trainer_state.json"))
        return Checkpoint(
            folder,
            loader_state=dict(ours["loader"]),
            shape=StepShape(*map(int, ours["step_shape"])),
            global_step=int(trainers["global_step"]),
            max_steps=int(trainers["max_steps"]),
            epoch=float(trainers["epoch"] or 0),
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise StateError(
            f"Cannot resume: {STATE_FILE} or trainer_state.json in {folder} is damaged ({type(error).__name__}). "
            "Resume from an earlier checkpoint."
        ) from error


def refuse_without_mixin(folder: Path) -> None:
    """Raise if the mixin saved `folder`. Trainer alone would skip the trained batches in another order."""
    if has_position(folder):
        raise StateError(
            f"Cannot resume: {folder} was saved with hf_shardsafe.TrainerMixin. Trainer alone reads in another order, "
            "so it would lose some records and repeat others. Add the mixin and use its get_train_dataloader, or pass "
            "ignore_data_skip=True to start the data anew."
        )
