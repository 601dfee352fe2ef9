"""What happens when a rank runs out of batches: it takes over unread rows, pads, or ends the epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from hf_shardsafe.checkpoint.progress import RankProgress
from hf_shardsafe.loading.barrier import Decision, StepReport, Verdict
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Position
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context

#: Padding up to this part of the rows so far is cheaper than making every worker open new ranges.
PADDING_TOLERATED = 0.005


def deal_out(
    node: Node, context: Context, positions: Iterable[Position | None], ranks: int, workers: int, busy: int
) -> list[RankProgress]:
    """All unread rows, divided among the first `busy` of the `workers` of each of so many ranks."""
    parts = node.streamer.divide(context, positions, ranks * busy)
    return [RankProgress((*parts[rank::ranks], *[None] * (workers - busy))) for rank in range(ranks)]


def _rows_must_stay(reports: Mapping[int, StepReport]) -> bool:
    return any(report.progress.rows_must_stay for report in reports.values())


@dataclass(frozen=True)
class Referee:
    """Decides a round in which a rank has no batch. It uses only the reports, so every rank would decide alike.

    At first, all unread rows are divided among all ranks. If some still have no batch, the rows are divided among just
    those, for as long as that helps. So a rank only pads, or ends the epoch, once nothing left could make a batch.
    """

    node: Node
    context: Context
    topology: Topology
    may_move: bool
    present: int
    #: How many rows padding may repeat before a new cut is worth its cost.
    rows_to_spare: float
    #: How many ranks had no batch in each earlier round of this step.
    earlier_rounds: Sequence[int]

    def decide(self, exhausted: int, get_reports: Callable[[], Mapping[int, StepReport]]) -> Decision:
        all_exhausted = exhausted == self.present
        may_try = self.may_move and (len(self.earlier_rounds) < 2 or exhausted < self.earlier_rounds[-1])
        ends = all_exhausted or self.topology.remainder == "drop"
        if not ends and (not may_try or self._padding_is_cheap(exhausted)):
            return Decision(Verdict("step", exhausted))
        reports = get_reports()
        if may_try and (moved := self._rebalanced(reports)):
            return Decision(Verdict("again", exhausted), moved)
        return Decision(self._ending(reports, exhausted) if ends else Verdict("step", exhausted))

    def _padding_is_cheap(self, exhausted: int) -> bool:
        return self.topology.remainder == "pad" and exhausted * self.topology.batch_size <= self.rows_to_spare

    def _rebalanced(self, reports: Mapping[int, StepReport]) -> dict[int, RankProgress] | None:
        positions = [position for report in reports.values() for position in report.progress.positions]
        if not any(positions) or _rows_must_stay(reports):
            return None
        # Where there are too few rows for all, the first takers get them.
        takers = [rank for rank, report in reports.items() if report.exhausted]
        workers, busy = min(len(report.progress.positions) for report in reports.values()), 1
        if not self.earlier_rounds:
            takers += [rank for rank, report in reports.items() if not report.exhausted]
            batches = self.node.streamer.total_unread(self.context, positions) / self.topology.batch_size
            busy = int(max(1, min(workers, batches / len(takers))))  # every busy worker ends with a short batch
        shares = deal_out(self.node, self.context, positions, len(takers), workers, busy)
        if not any(any(share.positions) for share in shares):
            return None
        share_of = dict(zip(takers, shares, strict=True))
        lent = next(filter(None, (report.progress.pads_from for report in reports.values())), "")
        moved = {}
        for rank, report in reports.items():
            given = share_of[rank].positions if rank in share_of else ()
            idle = [None] * (len(report.progress.positions) - len(given))  # ranks may differ in their workers
            moved[rank] = RankProgress((*given, *idle), pads_from=report.progress.pads_from or lent)
        return moved

    def _ending(self, reports: Mapping[int, StepReport], exhausted: int) -> Verdict:
        dropped = sum(report.rows + report.left_out for report in reports.values())
        unread = 0.0
        if not self.may_move or _rows_must_stay(reports):
            positions = [
                one for report in reports.values() if not report.exhausted for one in report.progress.positions
            ]
            unread = self.node.streamer.total_unread(self.context, positions)
        return Verdict("end", exhausted, dropped, 0 if unread == inf else round(unread))
