"""Ending a pass and its waits at once: when a loop is left, on Ctrl-C, and when the interpreter exits."""

from __future__ import annotations

import atexit
import gc
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from hf_shardsafe.errors import StorageError

T = TypeVar("T")
P = ParamSpec("P")

_POLL_SECONDS = 0.1
_signals: WeakSet[StopSignal] = WeakSet()
_generators: WeakSet[Any] = WeakSet()


class StopSignal:
    """Tells the threads of one pass that nobody wants their results any more."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._event = threading.Event()
        self._callbacks: list[Callable[[], None]] = []
        _signals.add(self)
        _stop_all_at_exit()

    def on_stop(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def stop(self) -> None:
        self._event.set()
        while self._callbacks:
            self._callbacks.pop()()

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    def check(self) -> None:
        if self._event.is_set():
            raise StorageError("Reading was stopped.")

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    def run(self, call: Callable[[], T]) -> T:
        """Make a call that nothing can interrupt, such as a DNS lookup, on a thread that a stop leaves behind."""
        self.check()
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        try:
            threading.Thread(target=work, name="hf_shardsafe-call", daemon=True).start()
        except RuntimeError:  # the process may start no more threads
            work()
        while not wait([future], _POLL_SECONDS).done:
            self.check()
        return future.result()


def _stop_all() -> None:
    for signal in list(_signals):
        if signal.owner == os.getpid():  # a forked copy shares its sockets with the parent
            signal.stop()


@cache
def _stop_all_at_exit() -> None:
    """Python joins the threads of a pool before it runs `atexit`, and they may be waiting out an outage.

    Only this private hook runs earlier. The last one registered runs first, so the pools' own must come before ours.
    """
    with suppress(AttributeError, RuntimeError):
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_stop_all)  # type: ignore[attr-defined]


def closed_at_exit(generator_function: Callable[P, Iterator[T]]) -> Callable[P, Iterator[T]]:
    """Decorates a generator that a script may still hold when it ends, and closes it then.

    Python would close it only after emptying the modules, where its cleanup fails with a traceback.
    """

    @wraps(generator_function)
    def start(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        _generators.add(generator := generator_function(*args, **kwargs))
        return generator

    return start


@atexit.register
def _close_generators() -> None:
    paused = [generator for generator in list(_generators) if generator.gi_frame and not generator.gi_running]
    for generator in paused:
        with suppress(ValueError):  # a daemon thread has just resumed it
            generator.close()
    if paused:
        gc.collect()  # the readers below them may be held by cycles
