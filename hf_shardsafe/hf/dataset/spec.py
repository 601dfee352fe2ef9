"""Everything that defines a streaming dataset, as one immutable value."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, Once, ShardSafeError
from hf_shardsafe.hf.dataset.functions import Unpack
from hf_shardsafe.hf.ranks import BorrowedFeatures, confirm_same_data
from hf_shardsafe.pipeline import compose
from hf_shardsafe.pipeline.byte_range_shards import ByteRangeShards
from hf_shardsafe.pipeline.flows import Chunked, Filter, Groups, Windows
from hf_shardsafe.pipeline.indexed_shards import IndexedShards, catalogs
from hf_shardsafe.pipeline.node import IndexedNode, Node, RowOp
from hf_shardsafe.pipeline.rows import Batches, Rows
from hf_shardsafe.pipeline.token_blocks import TokenBlocks
from hf_shardsafe.plan.schedule import Remainder, quota
from hf_shardsafe.storage.session import Session

logger = logging.getLogger("hf_shardsafe")

RankInfo = tuple[int, int]
UNSPLIT: RankInfo = (0, 1)


def checked_split(rank: int, world_size: int) -> RankInfo:
    if not 0 <= rank < world_size:
        raise ShardSafeError(f"The rank or index must be from 0 to {world_size} - 1, not {rank}.")
    return int(rank), int(world_size)


def nested(outer: RankInfo, inner: RankInfo) -> RankInfo:
    return outer[0] * inner[1] + inner[0], outer[1] * inner[1]


@dataclass(frozen=True)
class DatasetSpec:
    """`split` is applied last, after the epoch's order. `built_in` is a split that a later step fixed in `node`."""

    node: Node
    features: Any = None
    borrowed: BorrowedFeatures | None = None
    format: str | None = None
    split: RankInfo = UNSPLIT
    built_in: RankInfo = UNSPLIT
    asked_remainder: Remainder | None = None
    batch_size: int | None = None
    share_scan: bool = False
    #: Whether steps were added under a table format, and so give rows whose media is still encoded.
    media_encoded: bool = False
    token_per_repo_id: Any = field(default=None, repr=False)
    once: Once = field(default_factory=Once)

    @property
    def remainder(self) -> Remainder:
        return self.asked_remainder or "pad"

    @property
    def whole_split(self) -> RankInfo:
        return nested(self.built_in, self.split)

    @property
    def line(self) -> IndexedNode | None:
        """The node, if its rows can be counted ahead."""
        return self.node if isinstance(self.node, IndexedNode) and self.node.is_dense else None

    def edit_features(self, edit: Callable[[Any], Any]) -> DatasetSpec:
        if self.borrowed:
            return replace(self, borrowed=replace(self.borrowed, edits=(*self.borrowed.edits, edit)))
        return replace(self, features=self.features and edit(self.features))

    def with_features(self, features: Any = None) -> DatasetSpec:
        return replace(self, features=features, borrowed=None)

    def bound(self) -> DatasetSpec:
        """Make the split a step, for what counts rows and so must come after it."""
        if self.split == UNSPLIT:
            return self
        node = compose.bound(self.node, *self.split, self.remainder)
        return replace(self, node=node, split=UNSPLIT, built_in=self.whole_split)

    def split_again(self, rank: int, world_size: int) -> DatasetSpec:
        spec = replace(self, split=nested(self.split, checked_split(rank, world_size)))
        parts, ranks = spec.whole_split[1], job.live()[1]
        if world_size > 1 and self.whole_split != UNSPLIT and parts > ranks > 1:
            raise JobError(
                f"This dataset is already split {self.whole_split[1]} ways. Splitting it {world_size} ways again makes "
                f"{parts} parts for {ranks} ranks, so most records would never be read. Split once: Accelerate, "
                "Trainer and hf_shardsafe.DataLoader do it themselves, and so does pool_ranks=True."
            )
        if parts == ranks > 1:
            confirm_same_data(self.node, None)
        if self.share_scan and world_size > 1:
            spec.prepare()
        return spec

    def prepare(self) -> None:
        """Learn now what every worker would otherwise find out for itself."""
        with Session() as session:
            for node in self.node.walk():
                if isinstance(node, IndexedShards):
                    seconds = node.catalog.storage.limits.wait_seconds
                    node.catalog.counts(session, job.SharedWork.of_this_job(seconds) if self.share_scan else None)
                elif isinstance(node, ByteRangeShards):
                    node.sizes(session, probe=True)

    def length(self) -> int | None:
        if not any(catalog.shards for catalog in catalogs(self.node)):
            return 0
        if self.line is None:
            return None
        with Session() as session:
            total = self.line.length(session)
        self.log_remainder(total, *self.split)
        return quota(total, self.split[1], self.split[0], self.remainder)

    def log_remainder(self, total: int, rank: int, world_size: int) -> None:
        if (extra := total % world_size) and not rank and self.once.first(("remainder", total, world_size)):
            effect = {
                "pad": f"repeats {world_size - extra}",
                "drop": f"leaves out {extra}",
                "keep": f"gives {extra} of the ranks one more",
            }[self.remainder]
            message = '%d records do not divide among %d ranks: remainder="%s" %s in each epoch.'
            logger.warning(message, total, world_size, self.remainder, effect)

    def _steps_on_rows(self) -> Iterator[object]:
        for node in self.node.walk():
            if step := _step_on_rows(node):
                yield step

    @property
    def untouched(self) -> bool:
        """Whether rows are still just as they were decoded, so that a change of features can go to the decoder."""
        return all(isinstance(step, Decode) for step in self._steps_on_rows())

    @property
    def selects(self) -> bool:
        """Whether some stored fields are left out on purpose."""
        return any(isinstance(step, Decode) and step.selection for step in self._steps_on_rows())

    def redecoded(self, change: Callable[[Decode], Decode]) -> DatasetSpec:
        def swap(node: Any) -> Any:
            if not isinstance(op := getattr(node, "op", None), Decode):
                return node
            wanted = (op := change(op)).wanted()

            def select(below: Any) -> Any:
                reads = isinstance(below, IndexedShards | ByteRangeShards) and below.parsing.wanted != wanted
                return replace(below, parsing=replace(below.parsing, wanted=wanted)) if reads else below

            return replace(node, op=op, child=node.child.map_tree(select))

        return replace(self, node=self.node.map_tree(swap))

    @property
    def output_format(self) -> OutputFormat:
        return OutputFormat(self.format, self.features)

    def decoded_for(self, output_format: OutputFormat) -> DatasetSpec:
        """Spare the decoder what the format would only undo. Encoding an image again would change it."""
        if output_format.is_table:
            return replace(self, node=_retargeted(self.node, "arrow"), media_encoded=True)
        node = _retargeted(self.node, "tensors") if output_format.is_tensor else self.node
        if self.media_encoded and self.features:
            node = compose.mapped(node, Unpack(self.features, self.token_per_repo_id))
        return replace(self, node=node, media_encoded=False)

    def for_inspection(self) -> DatasetSpec:
        """For a step that looks at rows, and then passes them on as they are."""
        return self.decoded_for(self.output_format if self.output_format.is_table else OutputFormat())

    def threaded(self, threads: int) -> DatasetSpec:
        def change(node: Any) -> Any:
            decodes = isinstance(node, Rows) and isinstance(node.op, Decode)
            return replace(node, op=replace(node.op, threads=threads)) if decodes else node

        return replace(self, node=self.node.map_tree(change))


def _step_on_rows(node: Node) -> object | None:
    """What handles rows at this node, unless it only chooses or orders positions."""
    if isinstance(node, Filter | Chunked | Groups | Batches | TokenBlocks) and not isinstance(node, Windows):
        return node
    return getattr(node, "op", None)


def _retargeted(node: Any, target: Literal["arrow", "tensors"]) -> Any:
    """The decoders that no step above them depends on, set for a table or for tensors."""
    step = _step_on_rows(node)
    if isinstance(step, Decode):
        return replace(node, op=replace(step, target=target))
    if step and not (step.ignores_values if isinstance(step, RowOp) else compose.collates(node)):
        return node
    return node.with_inputs(*(_retargeted(child, target) for child in node.inputs))
