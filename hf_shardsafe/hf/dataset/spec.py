"""Everything that defines a streaming dataset, as one immutable value."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import UNSPLIT, RankInfo, checked_split
from hf_shardsafe.errors import JobError, Once
from hf_shardsafe.hf.dataset import preparing
from hf_shardsafe.hf.dataset.gaps import counted_past_gaps, with_settled_cuts
from hf_shardsafe.hf.ranks import BorrowedFeatures, send_pending
from hf_shardsafe.hf.transforms.cast import Unpack
from hf_shardsafe.hf.transforms.decoders import codec_of, retargeted
from hf_shardsafe.hf.transforms.late_decoding import decoding_late
from hf_shardsafe.loading.consistency import confirm_same_data
from hf_shardsafe.loading.planned import log_remainder
from hf_shardsafe.loading.workload import Channel, Workload
from hf_shardsafe.pipeline.indexed import by_index, is_counted
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.node import Node, ShuffleOptions
from hf_shardsafe.pipeline.rank_split import split_below_maps
from hf_shardsafe.pipeline.slice.rules import selecting_seeds
from hf_shardsafe.pipeline.source import shard_count
from hf_shardsafe.plan.schedule import Remainder, quota
from hf_shardsafe.storage.session import Session


def seeded(seed: Any, generator: Any, buffer_size: int) -> ShuffleOptions:
    """The options of a shuffle. With no seed, all ranks of a job get the same one, so that a later take() agrees."""
    if generator is None and seed is None:
        return ShuffleOptions(
            job.next_ordinal("seed") if job.live().world_size > 1 else secrets.randbits(53), buffer_size, False
        )
    if generator is None and isinstance(seed, int | np.integer):
        return ShuffleOptions(int(seed), buffer_size)
    source = np.random.default_rng(deepcopy(seed if generator is None else generator))
    return ShuffleOptions(int(source.bit_generator.random_raw()) >> 11, buffer_size)


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset's pipeline, features, format and split among the ranks."""

    node: Node
    features: Any = None
    #: On a rank with no files, the features that it will fetch from another rank.
    borrowed: BorrowedFeatures | None = None
    format: str | None = None
    #: The split that is still to be made. It is applied last, after the epoch's order.
    split: RankInfo = UNSPLIT
    #: The split that `bound` has made a step of `node`.
    built_in: RankInfo = UNSPLIT
    asked_remainder: Remainder | None = None
    batch_size: int | None = None
    #: Whether the ranks divide the scan of the shards among them.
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
        return self.built_in.nest(self.split)

    @property
    def is_counted(self) -> bool:
        """Whether its rows can be counted ahead."""
        return is_counted(self.node)

    def edit_features(self, edit: Callable[[Any], Any]) -> DatasetSpec:
        if self.borrowed:
            return replace(self, borrowed=replace(self.borrowed, edits=(*self.borrowed.edits, edit)))
        return replace(self, features=self.features and edit(self.features))

    def with_features(self, features: Any = None) -> DatasetSpec:
        return replace(self, features=features, borrowed=None)

    def with_seeds(self, seeds: Sequence[int]) -> DatasetSpec:
        return replace(self, node=self.node.with_seeds(seeds))

    def fixed_seeds(self) -> list[int]:
        """The seeds, with 0 for each that was left open. Those that decide what a `take` selects stay."""
        must_stay = bool(selecting_seeds(self.node))
        return [shuffle.seed if shuffle.seed_is_explicit or must_stay else 0 for shuffle in self.node.shuffles()]

    def alike_on_any_cluster(self) -> DatasetSpec:
        """The spec for `num_streams`, with the same seeds and cuts in a lone process as on the ranks of a job."""
        node = self.node.with_seeds(self.fixed_seeds())
        return replace(self, node=preparing.with_landmarks(node, counted_past_gaps(node), even_alone=True))

    def bound(self) -> DatasetSpec:
        """The spec with its pending split as a step of the pipeline, so that a next step counts one rank's rows."""
        if self.split == UNSPLIT:
            return self
        node = split_below_maps(self.node, *self.split, self.remainder)
        return replace(self, node=node, split=UNSPLIT, built_in=self.whole_split)

    def split_again(self, rank: int, world_size: int) -> DatasetSpec:
        spec = replace(self, split=self.split.nest(checked_split(rank, world_size)))
        parts, ranks = spec.whole_split.world_size, job.live().world_size
        if world_size > 1 and self.whole_split != UNSPLIT and parts > ranks > 1:
            raise JobError(
                f"This dataset is already split {self.whole_split.world_size} ways. Splitting it {world_size} ways "
                f"again makes {parts} parts for {ranks} ranks, so most records would never be read. Split once: "
                "Accelerate, Trainer and hf_shardsafe.DataLoader do it themselves, and so does pool_ranks=True."
            )
        if parts == ranks > 1:
            send_pending()
            confirm_same_data(self.node)
        if world_size == 1:
            return spec
        if self.share_scan:
            spec.prepare()
        return replace(spec, node=preparing.with_landmarks(spec.node, counted_past_gaps(spec.node)))

    def prepare(self) -> None:
        """Count and measure the shards now, so that each worker need not."""
        preparing.learn_counts_and_sizes(self.node, share_scan=self.share_scan)

    def length(self) -> int | None:
        """This rank's rows, if they can be counted ahead."""
        if not shard_count(self.node):
            return 0
        if not self.is_counted:
            return None
        with Session() as session:
            preparing.share_stated_counts(self.node, session)
            total = by_index(self.node).length(session)
        if not self.split.rank:
            log_remainder(self.once, total, self.split.world_size, self.remainder)
        return quota(total, self.split.world_size, self.split.rank, self.remainder)

    @property
    def output_format(self) -> OutputFormat:
        return OutputFormat(self.format, self.features)

    def decoded_for(self, output_format: OutputFormat) -> DatasetSpec:
        """The spec ready to be read, decoding only the values that are used. No further step may be added to it."""
        spec = self.for_step(output_format)
        return replace(spec, node=decoding_late(spec.node))

    def node_to_read(self, output_format: OutputFormat) -> Node:
        """The tree for a consumer. Unlike `decoded_for`, this may read rows, to see where a `take` or `skip` cuts."""
        return replace(self, node=counted_past_gaps(self.node)).decoded_for(output_format).node

    def workload(self, channel: Channel | None) -> Workload:
        """What `hf_shardsafe.DataLoader` reads."""
        return Workload(
            self.node, with_settled_cuts, self._for_reading, self.split, self.built_in, self.remainder, channel
        )

    def _for_reading(self, node: Node) -> Node:
        return replace(self, node=node).node_to_read(self.output_format)

    def for_step(self, output_format: OutputFormat) -> DatasetSpec:
        """The spec with its decoder set to suit `output_format`. For a table, media stays in its stored bytes."""
        if output_format.is_table:
            return replace(self, node=retargeted(self.node, "arrow"), media_encoded=True)
        node = retargeted(self.node, "tensors") if output_format.is_tensor else self.node
        if self.media_encoded and self.features:
            node = mapped(node, Unpack(self.features, codec_of(node, self.token_per_repo_id)))
        return replace(self, node=node, media_encoded=False)

    def for_inspection(self) -> DatasetSpec:
        """The spec to add a step to that looks at rows and passes them on unchanged, as a filter does."""
        return self.for_step(self.output_format if self.output_format.is_table else OutputFormat())
