"""How far an epoch has come, and its stored form."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from hf_shardsafe.errors import StateError
from hf_shardsafe.plan.schedule import Topology

FIELDS = ("epoch", "finished", "history", "ranks")


class RankProgress(NamedTuple):
    """Each worker's position, whose batch is next, and how many batches were repeats."""

    positions: tuple[Any, ...] = ()
    turn: int = 0
    padded: int = 0


@dataclass(frozen=True)
class Progress:
    """`history` holds the steps taken on each topology. `ranks` is only kept where counts are unknown."""

    epoch: int = 0
    finished: bool = False
    history: tuple[tuple[Topology, int], ...] = ()
    ranks: tuple[RankProgress | None, ...] = ()

    def on(self, topology: Topology) -> tuple[tuple[tuple[Topology, int], ...], int]:
        """The history before `topology` took over, and the steps that it has taken since."""
        if self.history and self.history[-1][0] == topology:
            return self.history[:-1], self.history[-1][1]
        return self.history, 0

    def stepped(self, topology: Topology, **changes: Any) -> Progress:
        before, done = self.on(topology)
        return replace(self, history=(*before, (topology, done + 1)), **changes)

    def stored(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "finished": self.finished,
            "history": [{**asdict(topology), "steps": steps} for topology, steps in self.history],
            "ranks": [rank and [deepcopy(list(rank.positions)), rank.turn, rank.padded] for rank in self.ranks],
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Progress:
        try:
            history = []
            for entry in map(dict, state["history"]):
                steps, topology = entry.pop("steps"), Topology(**entry)
                if min(steps + 1, topology.world_size, topology.num_workers, topology.batch_size) < 1:
                    raise ValueError(entry)
                history.append((topology, int(steps)))
            ranks = [rank and RankProgress(tuple(deepcopy(rank[0])), *rank[1:]) for rank in state["ranks"]]
            return cls(int(state["epoch"]), bool(state["finished"]), tuple(history), tuple(ranks))
        except (KeyError, TypeError, ValueError, IndexError):
            raise StateError("Cannot resume: the state is damaged. Pass it on as state_dict() returned it.") from None
