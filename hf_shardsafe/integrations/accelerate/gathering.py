"""Stopping an evaluation before its first `gather_for_metrics`, where that would hang, abort or be wrong.

A training loop may use the same loader safely, and even gather its running metrics, so the loader alone cannot refuse.
Accelerate has no hook here. Once such a loader is seen, two methods of `Accelerator` are wrapped. They act on no other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from hf_shardsafe.errors import JobError, warn
from hf_shardsafe.integrations.hooks import callers

#: The attribute of a loader that holds what to do at the first gather of this pass.
_PENDING = "_shardsafe_at_gather"

_wrapped: set[type] = set()


def refuse_gather(loader: Any, *, is_counted: bool) -> None:
    """For ranks whose batches differ in number or size."""
    if is_counted:
        cause = 'remainder="keep" or a short batch from ds.batch() leaves the ranks uneven'
        fix = "Load the dataset with the default remainder, and let the DataLoader make the batches"
    else:
        cause = "the dataset has no index, or a step such as filter() changes its count"
        fix = "Leave dispatch_batches at its default"
    message = (
        f"This evaluation would hang or abort in gather_for_metrics, which needs batches of one size on every rank: "
        f"{cause}. {fix}. Or use hf_shardsafe.TrainerMixin, or sum on each rank and reduce once at the end."
    )
    _at_first_gather(loader, partial(_refuse, message))


def warn_at_gather(loader: Any, problem: str) -> None:
    message = f"What gather_for_metrics returns {problem}. Gather an id with each row, and leave out the repeats."
    _at_first_gather(loader, partial(warn, message))


def _refuse(message: str) -> None:
    raise JobError(message)


def _at_first_gather(loader: Any, action: Callable[[], None]) -> None:
    if callers.evaluating_trainer():  # it took hold of the method when it was made, before any wrapping
        action()
        return
    setattr(loader, _PENDING, action)
    accelerator_class = sys.modules["accelerate"].Accelerator
    if accelerator_class not in _wrapped:
        _wrapped.add(accelerator_class)
        accelerator_class.gather_for_metrics = _checking(accelerator_class.gather_for_metrics)
        accelerator_class.backward = _clearing(accelerator_class.backward)


def _take_pending(accelerator: Any) -> Callable[[], None] | None:
    loader = accelerator.gradient_state.active_dataloader
    return None if loader is None else vars(loader).pop(_PENDING, None)


def _is_training(accelerator: Any) -> bool:
    has_optimizer = bool(getattr(accelerator, "_optimizers", ()))
    return has_optimizer and any(model.training for model in getattr(accelerator, "_models", ()))


def _checking(gather_for_metrics: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(gather_for_metrics)
    def checked(accelerator: Any, *args: Any, **options: Any) -> Any:
        if (action := _take_pending(accelerator)) and not _is_training(accelerator):
            action()
        return gather_for_metrics(accelerator, *args, **options)

    return checked


def _clearing(backward: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that is left with `break` stays registered. A later gather must not be taken for one of its own."""

    @wraps(backward)
    def cleared(accelerator: Any, *args: Any, **options: Any) -> Any:
        _take_pending(accelerator)
        return backward(accelerator, *args, **options)

    return cleared
