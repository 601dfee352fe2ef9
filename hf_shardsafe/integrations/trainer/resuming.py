"""The loader's position in a `transformers.Trainer` checkpoint."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hf_shardsafe.errors import StateError
from hf_shardsafe.integrations.loader import DataLoader
from hf_shardsafe.loading import state
from hf_shardsafe.loading.state import State
from hf_shardsafe.storage.atomic import write_atomically

STATE_FILE = "shardsafe_state.json"


class StepShape(NamedTuple):
    """Trainer counts its epochs in steps, so a resume cannot change what a step holds."""

    world_size: int
    batch_size: int
    accumulation_steps: int


class TrainingLoader(DataLoader):
    #: How many batches Trainer has taken from it.
    batches_taken = 0

    def set_epoch(self, epoch: int) -> None:
        """Without a length, Trainer counts epochs from 0 again after a resume. The loader's own count is right."""

    def _batches(self) -> Generator[Any, None, None]:
        with closing(super()._batches()) as batches:
            for batch in batches:
                self.batches_taken += 1
                yield batch


def save_position(checkpoint: Path, loader: DataLoader, shape: StepShape) -> None:
    saved = {"step_shape": list(shape), "loader": loader.state_dict()}
    write_atomically(checkpoint / STATE_FILE, [json.dumps(saved).encode()])


def saved_position(checkpoint: Path, shape: StepShape) -> State:
    path = checkpoint / STATE_FILE
    if not path.is_file():
        raise StateError(f"Cannot resume: {path} is missing. Pass ignore_data_skip=True to start the data anew.")
    saved = json.loads(path.read_text())
    if saved["step_shape"] != list(shape):
        what = "[world size, batch size, accumulation steps]"
        fix = "Trainer counts its epochs in steps, so these must stay. Or pass ignore_data_skip=True."
        raise state.refusal(what, saved["step_shape"], list(shape), fix)
    return dict(saved["loader"])


def hook_is_gone(finding: str) -> StateError:
    return StateError(
        f"Cannot resume: transformers {sys.modules['transformers'].__version__} {finding}, so TrainerMixin cannot "
        "tell that no record is lost or repeated. Upgrade hf_shardsafe, or pass ignore_data_skip=True to start the "
        "data anew."
    )


@contextmanager
def skipping_by(hook: Callable[[Any, int], Any]) -> Iterator[None]:
    """A Trainer from before `get_resumed_dataloader` calls Accelerate's function in its place."""
    names = vars(sys.modules["transformers.trainer"])
    if "skip_first_batches" not in names:
        raise hook_is_gone("has no way that we know of to leave out its own skipping of batches")
    stock, names["skip_first_batches"] = names["skip_first_batches"], hook
    try:
        yield
    finally:
        names["skip_first_batches"] = stock
