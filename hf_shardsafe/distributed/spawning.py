"""Sending a user's lambdas and local functions to a spawned process, which pickle alone refuses."""

from __future__ import annotations

import io
import pickle
import sys
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def with_functions(attributes: dict[str, Any]) -> object:
    """For a `__getstate__`. A process that is being spawned gets `attributes` with the code that it cannot import."""
    return _Parcel(attributes) if get_spawning_popen() else attributes


@dataclass(frozen=True, eq=False)
class _Parcel:
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[object, ...]:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(self.attributes)
        if not pickler.holds_code:  # then objects that are also sent in other ways stay one and the same
            return dict, (self.attributes,)
        return _unpack, (file.getvalue(), pickler.shared)


def _unpack(content: bytes, shared: list[object]) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.holds_code = False
        #: Tensors, pipes and the like. They are left to multiprocessing, which keeps them shared.
        self.shared: list[object] = []
        self._shared_types = set(ForkingPickler(file).dispatch_table)

    def persistent_id(self, value: object) -> int | None:
        if type(value) not in self._shared_types or callable(value):
            return None
        self.shared.append(value)
        return len(self.shared) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Parcel):  # a function may refer back to its dataset, and only one pickler sees a cycle
            return dict, (value.attributes,)
        if isinstance(value, FunctionType | type):
            is_in_main = value.__module__ == "__main__"
            if "<" in value.__qualname__ or (is_in_main and not hasattr(sys.modules["__main__"], "__file__")):
                self.holds_code = True  # it is local, or from a notebook
            elif is_in_main:
                return NotImplemented  # the new process runs the script again, and it sees its globals there
        return super().reducer_override(value)
