"""`map(function, seed=...)`: the seed of one call, and running that call under seeded global generators.

A seed follows the record, and not the record's place in the order. The generators of Python, NumPy and torch are put
back afterwards.
"""

from __future__ import annotations

import hashlib
import os
import random
import sys
import threading
import types
from collections import Counter, defaultdict
from collections.abc import Awaitable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.pipeline.checksum import content_checksum
from hf_shardsafe.pipeline.map import RowOp
from hf_shardsafe.pipeline.origin import Origin, origin_of, traced
from hf_shardsafe.reader.context import Context
from hf_shardsafe.storage.shard import Shard

_NO_SHARD = Shard("")


@dataclass(frozen=True)
class Seeds:
    """A record is known by its shard's file name, its offset and its key, which stay the same if the data is moved."""

    seed: int
    #: How many seeded maps come before. Without it, `.map(flip, seed=0).map(crop, seed=0)` would draw alike.
    step: int = 0
    #: By URL, a number for each shard whose file name is also used in another folder.
    namesakes: dict[str, int] = field(default_factory=dict, repr=False)

    def of(self, origins: Iterable[Origin]) -> bytes:
        """The seed for one call of the function, on the rows with these origins."""
        text = f"{self.seed} {self.step} {' '.join(map(self._identity, origins))}"
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()

    def _identity(self, origin: Origin) -> str:
        shard, key, offset, visit, part, content = origin
        if content is not None:
            return f"{visit} {content}"
        return f"{visit} {shard.name} {self.namesakes.get(shard.url, 0)} {offset} {part} {key}"


def namesakes_among(shards: Iterable[Shard]) -> dict[str, int]:
    """A number for the URL of each shard that shares its name: `de/0.tar` and `en/0.tar` get 0 and 1."""
    urls_by_name = defaultdict(set)
    for shard in shards:
        urls_by_name[shard.name].add(shard.url)
    shared = (sorted(urls) for urls in urls_by_name.values() if len(urls) > 1)
    return {url: number for urls in shared for number, url in enumerate(urls)}


def _content(row: Row) -> int | None:
    try:
        return content_checksum(row)
    except (TypeError, ValueError, RuntimeError):
        return None


def known_by_content(rows: Sequence[Row]) -> list[Row]:
    """For the new rows that a batched function made. Which rows share a batch depends on the number of workers.

    Equal rows are numbered, so that two copies of a picture get two different crops.
    """
    copies: Counter[int] = Counter()
    known = []
    for row in rows:
        origin, content = origin_of(row), _content(row)
        if origin and content is not None:
            copies[content] += 1
            origin = origin._replace(content=f"{content} {copies[content]}")
        known.append(traced(row, origin))
    return known


def origin_or_content(row: Row, context: Context) -> Origin:
    return origin_of(row) or Origin(_NO_SHARD, "", 0, context.visit, content=str(_content(row)))


class GiveOrigin(RowOp):
    """Stands above a step whose rows have no one record, such as `token_blocks`, where the lap is still known."""

    ignores_values = True

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        for row in rows:
            yield row if row is None or origin_of(row) else traced(row, origin_or_content(row, context))


T = TypeVar("T")

#: Bit generators that no call is using. Making one costs more than a whole seeded call.
_spare_bit_generators: list[np.random.MT19937] = []
_SMALL_BIT_GENERATOR = np.random.SFC64(0)


class _Turn:
    """Seeded calls in several threads take turns, or each would draw from the other's seed."""

    lock = threading.RLock()

    @classmethod
    def forget(cls) -> None:
        cls.lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread whose turn it is does not live on in a child
    os.register_at_fork(after_in_child=_Turn.forget)


class _States(NamedTuple):
    """Copying NumPy's state costs 90 microseconds each way, so its bit generator is set aside as it is."""

    python: tuple[Any, ...]
    bit_generator: np.random.BitGenerator
    #: NumPy draws normal values in pairs, and keeps the second outside of its bit generator.
    spare_normal: float | None
    torch: Any


def _torch_generator() -> Any:
    """`datasets` has already imported torch, if it is installed."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _show_numpy(bit_generator: np.random.BitGenerator) -> None:
    """Choose whose state `get_state` and `set_state` copy. If NumPy ever refuses, those are merely slower."""
    with suppress(AttributeError):
        np.random.mtrand._rand._bit_generator = bit_generator


def _current_states() -> _States:
    bit_generator = get_bit_generator()
    _show_numpy(_SMALL_BIT_GENERATOR)
    numpy_state: Any = np.random.get_state(legacy=False)
    _show_numpy(bit_generator)
    spare_normal = numpy_state["gauss"] if numpy_state["has_gauss"] else None
    torch = _torch_generator()
    return _States(random.getstate(), bit_generator, spare_normal, torch and torch.get_state())


def _restore(states: _States) -> None:
    random.setstate(states.python)
    set_bit_generator(states.bit_generator)
    if states.spare_normal is not None:
        _show_numpy(_SMALL_BIT_GENERATOR)
        np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": states.spare_normal})
        _show_numpy(states.bit_generator)
    if states.torch is not None:
        _torch_generator().set_state(states.torch)


class SeededGenerators:
    """Inside `with SeededGenerators(seed):`, the global generators follow the 16 bytes of `seed`."""

    def __init__(self, seed: bytes) -> None:
        self._seed, self._turn = seed, _Turn.lock

    def _borrow(self) -> None:
        self._turn.acquire()
        self._outer = _current_states()

    def _give_back(self) -> None:
        try:
            _restore(self._outer)
        finally:
            self._turn.release()

    def __enter__(self) -> None:
        self._borrow()
        try:
            self._bit_generator = _spare_bit_generators.pop()
        except IndexError:
            self._bit_generator = np.random.MT19937(0)
        # All three are Mersenne Twisters, which would give the same numbers for the same seed.
        random.seed(int.from_bytes(self._seed[:8], "little"))
        set_bit_generator(self._bit_generator)
        np.random.seed(int.from_bytes(self._seed[8:12], "little"))
        if torch := _torch_generator():
            torch.manual_seed(int.from_bytes(self._seed[12:], "little"))

    def __exit__(self, *_: object) -> None:
        self._give_back()
        _spare_bit_generators.append(self._bit_generator)

    @types.coroutine
    def awaited(self, work: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await `work` under the seed. Other calls run whenever it waits, so it has the generators only in between."""
        steps = work.__await__()
        resume: Any = steps.send
        value = None
        with self:
            while True:
                try:
                    waited_for = resume(value)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                own = _current_states()
                self._give_back()
                try:
                    resume, value = steps.send, (yield waited_for)
                except BaseException as error:
                    resume, value = steps.throw, error
                self._borrow()
                _restore(own)
