"""What other libraries do to a dataset without telling it, read off the call stack.

Each of these closes a way to lose records silently for which the library offers nothing better, and is tested
against the library itself. Where Accelerate has an interface, `dataset_hooks` uses that.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_DEPTH = 24

#: Classes that divide what they read among the ranks, by their modules.
_DIVIDERS = {
    "accelerate.data_loader": ("DataLoaderDispatcher", "IterableDatasetShard"),
    "transformers.trainer_pt_utils": ("IterableDatasetShard",),
}


def _frames(module: str = "") -> Iterator[FrameType]:
    """The nearest callers, in modules whose name contains `module`."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            return
        if module in frame.f_globals.get("__name__", ""):
            yield frame
        frame = frame.f_back


def torch_batch_size() -> int | None:
    """The batch size of the torch DataLoader that is asking for a row. `get_worker_info()` does not have it."""
    for frame in _frames("torch.utils.data._utils.fetch"):
        if isinstance(indexes := frame.f_locals.get("possibly_batched_index"), list):
            return len(indexes) or None
    return None


def dividing_wrapper() -> object | None:
    """The caller that will divide this dataset's rows among the ranks, if there is one. It may be of a subclass."""
    dividers = tuple(
        getattr(sys.modules[module], name)
        for module, names in _DIVIDERS.items()
        for name in names
        if hasattr(sys.modules.get(module), name)
    )
    for frame in _frames() if dividers else ():
        if frame.f_code.co_name in ("__iter__", "set_epoch"):
            caller: object = frame.f_locals.get("self")
            if issubclass(type(caller), dividers):
                return caller
    return None


def accelerate_is_preparing() -> bool:
    """Whether `Accelerator.prepare` is calling. Its `shard()` means the rank split, which a user's may not."""
    return any(frame.f_code.co_name == "prepare_data_loader" for frame in _frames("accelerate.data_loader"))


class TrainerLoop(NamedTuple):
    """A running loop of `transformers.Trainer`. All fields are None outside of one."""

    #: The Trainer, under the name of what it is doing.
    evaluating: Any = None
    training: Any = None
    #: What the training resumes from.
    checkpoint: str | None = None


def trainer_loop() -> TrainerLoop:
    """The innermost loop of Trainer that is calling. Trainer takes no callback that its user has not added."""
    for frame in _frames("transformers.trainer"):
        if frame.f_code.co_name == "evaluation_loop":
            return TrainerLoop(evaluating=frame.f_locals.get("self"))
        if frame.f_code.co_name == "_inner_training_loop":
            names = frame.f_locals
            return TrainerLoop(training=names.get("self"), checkpoint=names.get("resume_from_checkpoint"))
    return TrainerLoop()
