"""Steps and positions as they were under version 2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hf_shardsafe.checkpoint.legacy.rules_1 import UnreadMix1
from hf_shardsafe.pipeline.bucket_batches import Stretch, UnreadBuckets
from hf_shardsafe.pipeline.checksum import content_checksum, is_text_or_tokens
from hf_shardsafe.pipeline.chunks import ChunkOrigin, Chunks, OpenChunk, UnreadChunks
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.mix import UnreadMix
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.pipeline.slice.by_row import RowSlice
from hf_shardsafe.pipeline.slice.cut import Cut
from hf_shardsafe.pipeline.streaming import Element, Position, Row, load_position, storable

_ROWS_SAMPLED = 4


def with_steps_of_version_2(node: Node) -> Node:
    return node.map_tree(_old_step)


def _old_step(node: Node) -> Node:
    if isinstance(node, Filter | Chunks) and node.numbering == "dataset":
        return replace(node, numbering="reader")
    if isinstance(node, Cut) and node.uncut:  # it counted skipped records too
        return replace(node, uncut=None, found=None) if isinstance(node, RowSlice) else replace(node, uncut=None)
    return node


def _record_key(row: Element, by_origin: bool) -> str | None:
    if not isinstance(row, dict):
        return None
    if by_origin and (origin := origin_of(row)) and origin.part is None and origin.key:
        return origin.key
    key = dict.get(row, "__key__")
    return key if isinstance(key, str) else None


def _sampled_fingerprint(inputs: Sequence[Element], outputs: Sequence[Element], by_origin: bool) -> int:
    is_new = len(inputs) != len(outputs)

    def identity(row: Element) -> object:
        try:
            values = {name: value for name, value in dict.items(row) if is_new or is_text_or_tokens(value)}
            return _record_key(row, by_origin) or content_checksum(values)
        except (TypeError, ValueError, RuntimeError):
            return None

    rows = outputs if is_new or _record_key(outputs[0], by_origin) else inputs
    sample = [rows[(len(rows) - 1) * part // (_ROWS_SAMPLED - 1)] for part in range(_ROWS_SAMPLED)]
    return content_checksum([len(rows), *map(identity, sample)])


@storable
class SampledChunk(OpenChunk):
    """An open chunk whose fingerprint covers four of its rows."""

    def is_same_as(self, again: OpenChunk, inputs: list[Row], outputs: list[Row]) -> bool:
        if again.total != self.total:
            return False
        # Rows know their records in more pipelines than they did.
        return any(_sampled_fingerprint(inputs, outputs, by_origin) == self.fingerprint for by_origin in (True, False))


def _mix(*, has_given: tuple[bool, ...] = (), **fields: Any) -> Position:
    return UnreadMix1(UnreadMix(**fields), has_given) if has_given else UnreadMix(**fields)


def upgraded_position(text: str, *, has_moved: bool) -> Position | None:
    """A dumped position in today's classes.

    Rows in flight were stored without the end of their input. Unless rows `has_moved` to another reader in this epoch,
    that end is where the reader went on.
    """

    def chunks(*, open: tuple[OpenChunk, ...] = (), next: ChunkOrigin | None = None, given: int = 0) -> Position:
        if open and not has_moved:
            open = (*open[:-1], open[-1]._replace(end=next and next.input))
        return UnreadChunks(open, next, given)

    def buckets(*, stretches: tuple[Stretch, ...] = (), input: Position | None = None) -> Position:
        if stretches and not has_moved:
            ends = [*(stretch.input for stretch in stretches[1:]), input]
            stretches = tuple(stretch._replace(end=end) for stretch, end in zip(stretches, ends, strict=True))
        return UnreadBuckets(stretches, input)

    old_types = {"OpenChunk": SampledChunk, "UnreadMix": _mix, "UnreadChunks": chunks, "UnreadBuckets": buckets}
    return load_position(text, old_types)
