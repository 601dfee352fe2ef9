"""How far an epoch has come, and its stored form."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hf_shardsafe.checkpoint.state import State
from hf_shardsafe.pipeline.streaming import Position, damaged_state, dump_position, load_position
from hf_shardsafe.plan.schedule import Stage, Topology

#: The keys of a loader's state, in each version.
FIELDS = {
    1: ("order", "epoch", "finished", "history", "ranks"),
    2: ("order", "epoch", "finished", "history", "ranks", "details"),
}
#: A `RankProgress` as text for each rank. None is a rank that the saving process could not hear from.
RankTexts = tuple[str | None, ...]


class RankProgress(NamedTuple):
    """Each worker's position, whose batch is next, and the batches of padding since the rank ran out."""

    positions: tuple[Position | None, ...]
    turn: int = 0
    padded: int = 0
    #: A dumped position at which a batch began, so that padding need not search for rows that a filter keeps.
    pads_from: str = ""
    #: Once a step has proved unrepeatable, moving rows would repeat some each time.
    rows_must_stay: bool = False

    def dump(self, workers: Sequence[str] | None = None) -> str:
        """A line of JSON, and then one for each worker. `workers` has those lines, if they are at hand."""
        head = json.dumps({name: value for name, value in self._asdict().items() if name != "positions"})
        return "\n".join([head, *(workers or map(dump_position, self.positions))])

    @staticmethod
    def workers_in(text: str) -> int:
        return text.count("\n")

    @classmethod
    def load(cls, text: str) -> RankProgress:
        head, *workers = text.split("\n")
        try:
            return cls(tuple(map(load_position, workers)), **json.loads(head))
        except (ValueError, TypeError):
            raise damaged_state() from None


class Details(NamedTuple):
    """A state only holds those that differ from these defaults."""

    #: The state version that began the epoch.
    rules: int = 2
    #: The world size that the epoch began on, which its shuffle was cut for.
    shuffled_for: int = 1
    #: Rows that padding has repeated so far.
    repeated: int = 0
    #: How often unread rows have changed hands.
    redistributions: int = 0
    #: With `steps_per_epoch`: how many of those epochs are over, and the steps taken in the current one.
    fixed_epoch: int = 0
    fixed_step: int = 0


def _no_ranks() -> RankTexts:
    return ()


@dataclass(frozen=True)
class Progress:
    """`ranks` only gives something where steps are agreed. It may have to ask the job's store, so it is a function."""

    epoch: int = 0
    finished: bool = False
    history: tuple[Stage, ...] = ()
    details: Details = field(default_factory=Details)
    ranks: Callable[[], RankTexts] = _no_ranks

    def __reduce__(self) -> tuple[object, ...]:
        return Progress, (self.epoch, self.finished, self.history, self.details, KnownRanks(self.ranks()))

    def on(self, topology: Topology) -> tuple[tuple[Stage, ...], int]:
        """The history before `topology` took over, and the steps that it has taken since."""
        if self.history and self.history[-1].topology == topology and isinstance(steps := self.history[-1].steps, int):
            return self.history[:-1], steps
        return self.history, 0

    def stepped(self, topology: Topology, *, finished: bool = False) -> Progress:
        before, done = self.on(topology)
        return Progress(self.epoch, finished, (*before, Stage(topology, done + 1)), self.details)

    def ended(self) -> Progress:
        return replace(self, finished=True, ranks=_no_ranks)

    @property
    def steps_taken(self) -> int:
        """By rank 0, on all of the epoch's topologies."""
        return sum(stage.steps_of(0) for stage in self.history)

    @property
    def rows_delivered(self) -> int:
        """At most: a short batch counts as a whole one."""
        return sum(stage.topology.batch_size * stage.topology.world_size * stage.steps_of(0) for stage in self.history)

    def stored(self) -> State:
        details = {name: n for name, n in self.details._asdict().items() if n != Details._field_defaults[name]}
        return {
            "epoch": self.epoch,
            "finished": self.finished,
            "history": [_words({**stage.topology._asdict(), "steps": stage.steps}) for stage in self.history],
            "details": _words(details),
            "ranks": list(self.ranks()),
        }

    @classmethod
    def restored(cls, state: State) -> Progress:
        """The `ranks` of version 1 are left for the caller, since reading them takes the pipeline."""
        try:
            if state["version"] == 1:
                stages, details, ranks = map(dict, state["history"]), Details(rules=1), []
            else:
                stages, details = map(_from_words, state["history"]), Details(**_from_words(state["details"]))
                ranks = state["ranks"]
            if not all(text is None or isinstance(text, str) for text in ranks):
                raise TypeError
            history = tuple(map(_stage, stages))
            return cls(int(state["epoch"]), bool(state["finished"]), history, details, KnownRanks(tuple(ranks)))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise damaged_state() from None


@dataclass(frozen=True)
class KnownRanks:
    texts: RankTexts

    def __call__(self) -> RankTexts:
        return self.texts


def _words(values: State) -> str:
    """As "world_size=4 remainder=pad steps=[3,5]"."""
    compact = (",", ":")
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=compact)}"
        for name, value in values.items()
    )


def _from_words(text: str) -> State:
    pairs = (word.split("=") for word in text.split())
    return {name: value if name == "remainder" else json.loads(value) for name, value in pairs}


def _stage(fields: State) -> Stage:
    steps, topology = fields.pop("steps"), Topology(**fields)
    counts: Sequence[int] = [steps] if isinstance(steps, int) else steps
    sound = min(topology.world_size, topology.num_workers, topology.batch_size) >= 1 and min(counts) >= 0
    if not sound or (counts is steps and len(counts) != topology.world_size):
        raise ValueError(fields)
    return Stage(topology, steps if isinstance(steps, int) else tuple(steps))
