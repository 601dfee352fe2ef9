"""How far an epoch has come, and its stored form."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from hf_shardsafe.checkpoint.state import STATE_VERSION, State, reading_a_state
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Position, damaged_state, dump_position, load_position
from hf_shardsafe.plan.runs import END
from hf_shardsafe.plan.schedule import Remainder, Stage, Topology

#: More workers than any job has. A state that claims more is refused before anything is planned for it.
MOST_CONSUMERS = 1 << 20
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
        with reading_a_state():
            progress = cls(tuple(map(load_position, workers)), **json.loads(head))
            if not (_is_count(progress.turn) and _is_count(progress.padded) and isinstance(progress.pads_from, str)):
                raise ValueError
            return progress


@dataclass(frozen=True, eq=False)
class Course:
    """The pipeline that finishes a resumed epoch, where that is not the one that the user has written."""

    node: Node
    #: The keys that describe it in a state.
    description: State
    #: The state version that began the epoch.
    rules: int = STATE_VERSION


def streams_in_turn(ranks: Mapping[int, RankProgress], first_rank: int = 0) -> list[tuple[int, int]]:
    """Each rank's streams as pairs of numbers, in the order of their next batches if `first_rank` has the next."""
    waits = {
        (rank, stream): ((stream - one.turn) % len(one.positions), rank < first_rank, rank)
        for rank, one in ranks.items()
        for stream in range(len(one.positions))
    }
    return sorted(waits, key=waits.__getitem__)


class Details(NamedTuple):
    """The rarer parts of a loader's progress. A state only holds those that differ from their defaults."""

    course: Course | None = None
    #: The world size that the epoch began on, which its shuffle was cut for.
    shuffled_for: int = 1
    #: Rows that padding has repeated so far.
    repeated: int = 0
    #: How often unread rows have changed hands.
    redistributions: int = 0
    #: With `steps_per_epoch`: how many of those epochs are over, and the steps taken in the current one.
    fixed_epoch: int = 0
    fixed_step: int = 0
    #: The `num_streams` of the latest steps, or 0.
    streams: int = 0
    #: At most so many rows were given before the latest change, with which the history begins anew.
    rows_before: int = 0


def _no_ranks() -> RankTexts:
    return ()


@dataclass(frozen=True)
class Progress:
    """How far a loader has come in its epoch.

    `ranks` gives their positions where steps are agreed. It may have to ask the job's store, so it is a function.
    """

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
    def is_fresh(self) -> bool:
        """Whether the epoch is yet to be laid out, for whichever topology begins it."""
        return not self.history and not self.details.course

    @property
    def has_begun(self) -> bool:
        """Whether the epoch has had batches."""
        return bool(self.history or self.details.rows_before)

    @property
    def steps_taken(self) -> int:
        """The steps that rank 0 has taken in this epoch, on all of its topologies."""
        return sum(stage.steps_of(0) for stage in self.history)

    @property
    def rows_delivered(self) -> int:
        """The rows that all ranks have delivered, at most: a short batch counts as a whole one."""
        rows = (stage.topology.batch_size * stage.topology.world_size * stage.most_steps for stage in self.history)
        return self.details.rows_before + sum(rows)

    def stored(self) -> State:
        details = {name: n for name, n in self.details._asdict().items() if n != Details._field_defaults[name]}
        if (course := details.pop("course", None)) and course.rules != STATE_VERSION:
            details["rules"] = course.rules
        return {
            "epoch": self.epoch,
            "finished": self.finished,
            "history": [to_words({**stage.topology._asdict(), "steps": stage.steps}) for stage in self.history],
            "details": to_words(details),
            "ranks": list(self.ranks()),
        }

    @classmethod
    def restored(cls, state: State) -> Progress:
        """The progress in a state of today's form, with no `course`."""
        with reading_a_state():
            counts = {name: value for name, value in from_words(state["details"]).items() if name != "rules"}
            details, ranks = Details(**counts), tuple(state["ranks"])
            if details.course or not all(map(_is_count, [state["epoch"], *counts.values()])):
                raise ValueError
            if not 1 <= details.shuffled_for <= MOST_CONSUMERS or not all(
                isinstance(text, str | None) for text in ranks
            ):
                raise ValueError
            history = tuple(_stage(from_words(text)) for text in state["history"])
            return cls(state["epoch"], state["finished"], history, details, KnownRanks(ranks))


@dataclass(frozen=True)
class KnownRanks:
    texts: RankTexts

    def __call__(self) -> RankTexts:
        return self.texts


def to_words(values: State) -> str:
    """The values as one line, such as "world_size=4 remainder=pad steps=[3,5]"."""
    compact = (",", ":")
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=compact)}"
        for name, value in values.items()
    )


def from_words(text: str) -> State:
    pairs = (word.split("=") for word in text.split())
    return {name: value if name == "remainder" else json.loads(value) for name, value in pairs}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < END


def _stage(fields: State) -> Stage:
    steps, topology = fields.pop("steps"), Topology(**fields)
    counts: Sequence[int] = [steps] if isinstance(steps, int) else steps
    sizes = topology.world_size, topology.num_workers, topology.batch_size
    if not all(map(_is_count, [*sizes, *counts])) or 0 in sizes or topology.remainder not in get_args(Remainder):
        raise ValueError(fields)
    if (consumers := topology.world_size * topology.num_workers) > MOST_CONSUMERS:
        raise damaged_state(f"it claims {consumers:,} workers in all, and the limit is {MOST_CONSUMERS:,}")
    if counts is steps and len(counts) != topology.world_size:
        raise ValueError(fields)
    return Stage(topology, steps if isinstance(steps, int) else tuple(steps))
