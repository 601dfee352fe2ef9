"""What happens when a rank runs out of batches: it takes over unread rows, pads, or ends the epoch."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from hf_shardsafe.checkpoint.progress import RankProgress, streams_in_turn
from hf_shardsafe.loading.barrier import Decision, StepReport, Verdict
from hf_shardsafe.pipeline.mix import Mix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.streaming import Position
from hf_shardsafe.plan.schedule import Topology
from hf_shardsafe.reader.context import Context

#: Padding up to this part of the rows so far is cheaper than making workers open new ranges.
PADDING_TOLERATED = 0.005
#: A stream with less than this part of an even share is given more.
_POOR = 0.5
#: A filter is taken to keep at least this part, whatever one short batch suggests.
_LOWEST_YIELD = 1 / 8

#: A rank, and one of its streams.
StreamId = tuple[int, int]
Reports = Mapping[int, StepReport]


def _rows_must_stay(reports: Reports) -> bool:
    return any(report.progress.rows_must_stay for report in reports.values())


def _by_stream(ranks: Mapping[int, RankProgress]) -> dict[StreamId, Position | None]:
    return {(rank, n): position for rank, one in ranks.items() for n, position in enumerate(one.positions)}


def _moved(ranks: Mapping[int, RankProgress], given: Mapping[StreamId, Position | None]) -> dict[int, RankProgress]:
    """The ranks' progress with some new positions. A rank that has had no batch yet borrows a place to pad from."""
    lent = next(filter(None, (one.pads_from for one in ranks.values())), "")
    return {
        rank: RankProgress(
            tuple(given.get((rank, n), position) for n, position in enumerate(one.positions)),
            one.turn,
            pads_from=one.pads_from or lent,
        )
        for rank, one in ranks.items()
    }


def _divides_in_part(node: Node) -> bool:
    """Whether some consumers' rows can be divided without the others'. A mix and an endless repeat need all."""
    return not any(step.is_endless or (isinstance(step, Mix) and not step.is_indexed) for step in node.walk())


@dataclass(frozen=True)
class Referee:
    """Decides a round in which a rank has no batch. It uses only the reports, so every rank would decide alike.

    At first, the unread rows are evened out among all ranks. If some still have no batch, they are divided among just
    those, for as long as that helps. So a rank only pads, or ends the epoch, once nothing left could make a batch.
    """

    node: Node
    context: Context
    topology: Topology
    may_move: bool
    present: int
    #: How many rows padding may repeat before a new cut is worth its cost.
    rows_to_spare: float
    #: The verdicts of this step so far.
    earlier: Sequence[Verdict]

    def decide(self, exhausted: int, get_reports: Callable[[], Reports]) -> Decision:
        may_try = self.may_move and (len(self.earlier) < 2 or exhausted < self.earlier[-1].exhausted)
        ends = exhausted == self.present or self.topology.remainder == "drop"
        if not ends and (not may_try or self._padding_is_cheap(exhausted)):
            return Decision(Verdict("step", exhausted))
        reports = get_reports()
        if may_try and (moved := self._rebalanced(reports)):
            return Decision(Verdict("again", exhausted), moved)
        return Decision(self._ending(reports, exhausted) if ends else Verdict("step", exhausted))

    def _padding_is_cheap(self, exhausted: int) -> bool:
        return self.topology.remainder == "pad" and exhausted * self.topology.batch_size <= self.rows_to_spare

    def _unread(self, positions: Iterable[Position | None]) -> float:
        return self.node.streamer.total_unread(self.context, positions)

    def _rebalanced(self, reports: Reports) -> dict[int, RankProgress] | None:
        ranks = {rank: report.progress for rank, report in reports.items()}
        positions = _by_stream(ranks)
        if not any(positions.values()) or _rows_must_stay(reports):
            return None
        dry = [rank for rank, report in reports.items() if report.exhausted]
        if self.earlier:
            given = self._divided(positions, [(rank, 0) for rank in dry])
        else:
            takers = dry + [rank for rank, report in reports.items() if not report.exhausted]
            batches = self._unread(positions.values()) / self.topology.batch_size
            streams = min(len(one.positions) for one in ranks.values())  # ranks may differ in their workers
            busy = int(max(1, min(streams, batches / len(takers))))  # every busy stream ends with a short batch
            given = self._evened_out(positions, [(rank, n) for n in range(busy) for rank in takers], set(dry))
        return _moved(ranks, given) if any({**positions, **given}.values()) else None

    def _divided(
        self, positions: Mapping[StreamId, Position | None], takers: Sequence[StreamId]
    ) -> dict[StreamId, Position | None]:
        """New positions for all those streams, of which only `takers` get rows. Of too few, the first get them."""
        parts = self.node.streamer.divide(self.context, positions.values(), len(takers))
        return {**dict.fromkeys(positions), **dict(zip(takers, parts, strict=True))}

    def _evened_out(
        self, positions: Mapping[StreamId, Position | None], takers: Sequence[StreamId], dry: set[object]
    ) -> dict[StreamId, Position | None]:
        """Like `_divided`, but each poor stream only shares with one rich one, and the others stay as they are.

        A rich stream keeps the first part of its rows, which is the one that it has buffered. `dry` holds the ranks or
        streams that have no batch, whatever they seem to have left.
        """
        if len(takers) < len(positions) or not _divides_in_part(self.node):
            return self._divided(positions, takers)
        unread = {stream: self._unread([position]) for stream, position in positions.items()}
        least = _POOR * sum(unread.values()) / len(takers)
        poor = {stream: None for stream in takers if unread[stream] < least or {stream, stream[0]} & dry}
        # The best to share with comes first: the one whose group would have the most for each, with one more in it.
        groups = [(-unread[one] / 2, turn, unread[one], [one]) for turn, one in enumerate(takers) if one not in poor]
        if not groups:
            return self._divided(positions, takers)
        heapq.heapify(groups)
        for stream in poor:
            _, turn, rows, members = groups[0]
            members.append(stream)
            rows += unread[stream]
            heapq.heapreplace(groups, (-rows / (len(members) + 1), turn, rows, members))
        given: dict[StreamId, Position | None] = {}
        for *_, members in groups:
            if len(members) > 1:
                given |= self._divided({member: positions[member] for member in members}, members)
        return given

    def _ending(self, reports: Reports, exhausted: int) -> Verdict:
        dropped = sum(report.rows + report.left_out for report in reports.values())
        unread = 0.0
        if not self.may_move or _rows_must_stay(reports):
            unread = sum(self._unread(one.progress.positions) for one in reports.values() if not one.exhausted)
        return Verdict("end", exhausted, dropped, 0 if unread == inf else round(unread))


@dataclass(frozen=True)
class PinnedReferee(Referee):
    """With `num_streams`, every stream must have a whole batch at its turn, since no other rank could give it.

    At the first that has none, later batches of the step are taken back, and unread rows are divided again. All that
    decides how is the streams' positions in the order of their turns, which is the same on any world size. While the
    stream stays short, the rows go to ever fewer streams. Once it has them all, its short batch is the epoch's last.
    """

    #: The ranks below this one have their batch for the step from the pass before.
    first_rank: int
    #: Whether the next pass fills up the last step.
    is_followed: bool

    def decide(self, exhausted: int, get_reports: Callable[[], Reports]) -> Decision:
        reports = get_reports()
        if all(report.stream is None for report in reports.values()):  # the streams no longer keep their turns
            return super().decide(exhausted, lambda: reports)
        if _rows_must_stay(reports):
            moved = {rank: one.taken_back()._replace(rows_must_stay=True) for rank, one in reports.items()}
            return Decision(Verdict("again", exhausted), moved)
        first = min(rank for rank, report in reports.items() if report.exhausted)
        short = reports[first].left_out
        # A stream that has found no row at all need not search that part again.
        stay = first + (not short)
        ranks = {rank: one.progress if rank < stay else one.taken_back() for rank, one in reports.items()}
        by_stream = _by_stream(ranks)
        positions = {stream: by_stream[stream] for stream in streams_in_turn(ranks, first)}
        attempt = sum(verdict.rank == first for verdict in self.earlier)
        own, *others = positions.values()
        if not any(others) and (attempt or not own or not self.may_move):
            return Decision(self._last(reports, first))
        given = self._refilled(positions, short, attempt) if self.may_move else self._handed_over(positions)
        return Decision(Verdict("again", exhausted, rank=first), _moved(ranks, given))

    def _refilled(
        self, positions: Mapping[StreamId, Position | None], short: int, attempt: int
    ) -> dict[StreamId, Position | None]:
        """New positions with which the first stream, which only has `short` rows, probably has a batch."""
        streams = list(positions)
        kept = min(max(short / max(self._unread([positions[streams[0]]]), 1), _LOWEST_YIELD), 1) if short else 1
        batches = self._unread(positions.values()) * kept / self.topology.batch_size
        takers = streams[: int(max(1, min(batches, len(streams) >> max(attempt - 1, 0))))]
        return self._divided(positions, takers) if attempt else self._evened_out(positions, takers, {streams[0]})

    def _handed_over(self, positions: Mapping[StreamId, Position | None]) -> dict[StreamId, Position | None]:
        """Where rows cannot be divided, the first stream takes over the whole position of the richest."""
        first, *others = positions
        richest = max((one for one in others if positions[one]), key=lambda one: self._unread([positions[one]]))
        return {first: positions[richest], richest: None}

    def _last(self, reports: Reports, first: int) -> Verdict:
        short = reports[first].left_out
        dropped = short if self.topology.drop_last else 0
        filled = first + (short > dropped)
        without = sum(rank >= filled for rank in reports)
        is_dropped = without and self.topology.remainder == "drop" and not self.is_followed
        if is_dropped or filled == max(self.first_rank, min(reports)):
            return Verdict("end", without, short + sum(report.rows for report in reports.values()))
        return Verdict("last", without, dropped, rank=filled)
