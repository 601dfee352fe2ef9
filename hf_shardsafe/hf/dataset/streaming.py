"""The streaming dataset's transforms. Each has the signature and the rows of its stock namesake."""

from __future__ import annotations

import operator
import secrets
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tables import features_of
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.functions import (
    AWAITED_BATCHES,
    AWAITED_ROWS,
    Add,
    Batched,
    Call,
    Cast,
    Keep,
    Map,
    Remove,
    Rename,
    Select,
)
from hf_shardsafe.hf.dataset.iteration import Iteration
from hf_shardsafe.hf.dataset.spec import DatasetSpec, checked_split
from hf_shardsafe.pipeline import compose
from hf_shardsafe.pipeline.flows import Chunked, Filter, Groups, Numbered
from hf_shardsafe.pipeline.node import END, Consumer, IndexedNode, Node, RowOp, ShuffleOptions
from hf_shardsafe.reader.context import reading

_ROWS_FOR_FEATURES = 5
Names = str | Sequence[str]


def _names(names: Names | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _identity(example: Any, *_: Any) -> Any:
    return example


def _everything(example: Any, *_: Any) -> bool:
    return True


def seeded(seed: Any, generator: Any, buffer_size: int) -> ShuffleOptions:
    """In a job, an open seed is the same on every rank, so that replicas and a later take() agree."""
    if generator is None and seed is None:
        return ShuffleOptions(
            job.next_ordinal("seed") if job.live()[1] > 1 else secrets.randbits(53), buffer_size, False
        )
    if generator is None and isinstance(seed, int | np.integer):
        return ShuffleOptions(int(seed), buffer_size)
    source = np.random.default_rng(deepcopy(seed if generator is None else generator))
    return ShuffleOptions(int(source.bit_generator.random_raw()) >> 11, buffer_size)


def spec_of(dataset: Any, user: str) -> DatasetSpec:
    if not isinstance(dataset, StreamingDataset):
        hint = "Pick one split of it." if isinstance(dataset, dict) else "Load it with hf_shardsafe and streaming=True."
        raise TypeError(
            f"{user} needs a streaming dataset of tar or TFRecord shards, not {type(dataset).__name__}. {hint}"
        )
    return dataset._spec


class StreamingDataset(Iteration):
    def derived(self, spec: DatasetSpec, node: Node | None = None) -> StreamingDataset:
        dataset = StreamingDataset(replace(spec, node=node or spec.node), self.stored_info(), self.split)
        if self._epoch_was_set:
            dataset.set_epoch(self.epoch)
        return dataset

    def _apply(self, op: RowOp, edit: Callable[[Any], Any]) -> StreamingDataset:
        return self.derived(self._spec.edit_features(edit), compose.mapped(self._spec.node, op))

    def _calling(self, with_indices: bool) -> DatasetSpec:
        """As in datasets, indices count the rank's own rows."""
        return self._spec.bound() if with_indices else self._spec

    def with_format(self, type: str | None = None) -> StreamingDataset:
        name = compat.format_name(type)
        compat.get_formatter(name)
        return self.derived(replace(self._spec, format=name))

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        features: Any = None,
        fn_kwargs: dict[str, Any] | None = None,
    ) -> StreamingDataset:
        shown = self._spec.output_format
        spec = self._calling(with_indices).decoded_for(shown)
        removed = _names(remove_columns) or ()
        call = Call(function or _identity, with_indices, _names(input_columns), fn_kwargs or {}, shown, removed)
        if batched or shown.is_table:
            drop_last = drop_last_batch and batched
            node = _chunked(spec.node, call, batched, batch_size, drop_last=drop_last, typed=bool(features))
        else:
            node = compose.mapped(spec.node, Map(call, with_indices, call.is_async))
        return self.derived(spec.with_features(compat.normalized(features)), node)

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict[str, Any] | None = None,
    ) -> StreamingDataset:
        spec, shown = self._calling(with_indices).for_inspection(), self._spec.output_format
        call = Call(function or _everything, with_indices, _names(input_columns), fn_kwargs or {}, shown)
        if function and (batched or shown.is_table or call.is_async):
            return self.derived(spec, _chunked(spec.node, call, batched, batch_size, filters=True))
        return self.derived(spec, Filter(spec.node, Keep(call), with_indices))

    def shuffle(
        self, seed: Any = None, generator: Any = None, buffer_size: int = 1000, max_buffer_input_shards: int = 10
    ) -> StreamingDataset:
        """Mixes across all shards, so `max_buffer_input_shards` has nothing left to do."""
        if buffer_size < 1:
            raise ShardSafeError(f"buffer_size must be 1 or more, not {buffer_size}.")
        return self.derived(self._spec, compose.shuffled(self._spec.node, seeded(seed, generator, int(buffer_size))))

    def take(self, n: int) -> StreamingDataset:
        spec = self._spec.bound()
        return self.derived(spec, compose.sliced(spec.node, 0, min(max(operator.index(n), 0), END - 1)))

    def skip(self, n: int) -> StreamingDataset:
        spec = self._spec.bound()
        return self.derived(spec, compose.sliced(spec.node, min(max(operator.index(n), 0), END - 1), END))

    def repeat(self, num_times: int | None) -> StreamingDataset:
        spec = self._spec if num_times is None else self._spec.bound()
        return self.derived(spec, compose.repeated(spec.node, num_times))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> StreamingDataset:
        """Always a contiguous run of records. For the live job's world size and rank, this is the rank split."""
        if checked_split(index, num_shards) == job.live():
            return self.derived(self._spec.split_again(index, num_shards))
        spec = self._spec.bound()
        return self.derived(spec, compose.sharded(spec.node, int(num_shards), int(index)))

    def reshard(self) -> StreamingDataset:
        return self.derived(self._spec)

    def batch(
        self, batch_size: int | None = None, *args: Any, by_column: Names | None = None, drop_last_batch: bool = False
    ) -> StreamingDataset:
        for value in args:  # their order differs between versions of datasets
            by_column, drop_last_batch = (by_column, value) if isinstance(value, bool) else (value, drop_last_batch)
        spec = self._spec.bound()
        if columns := _names(by_column):
            spec = spec.for_inspection()
            node: Node = Groups(spec.node, tuple(columns))
        elif batch_size and batch_size > 0:
            node = compose.batched(spec.node, int(batch_size), drop_last_batch)
        else:
            raise ShardSafeError("batch() needs a positive batch_size, or by_column.")
        listed = spec.edit_features(
            lambda old: datasets.Features({k: compat.list_of(v, batch=True) for k, v in old.items()})
        )
        return self.derived(listed, node)

    def add_column(self, name: str, column: Any) -> StreamingDataset:
        spec = self._spec.bound().for_inspection()
        node = spec.node if isinstance(spec.node, IndexedNode) and spec.node.is_dense else Numbered(spec.node)
        return self.derived(spec.with_features(), compose.mapped(node, Add(name, column)))

    def _require(self, names: Sequence[str]) -> None:
        features = self._spec.features
        if features and (missing := [name for name in names if name not in features]):
            raise ShardSafeError(f"Column name {missing} not in the dataset. Columns in the dataset: {list(features)}.")

    def rename_column(self, original_column_name: str, new_column_name: str) -> StreamingDataset:
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: dict[str, str]) -> StreamingDataset:
        names = dict(column_mapping)
        return self._apply(Rename(names), lambda old: datasets.Features({names.get(k, k): v for k, v in old.items()}))

    def remove_columns(self, column_names: Names) -> StreamingDataset:
        gone = frozenset(_names(column_names) or ())
        return self._apply(Remove(gone), lambda old: datasets.Features({k: v for k, v in old.items() if k not in gone}))

    def select_columns(self, column_names: Names) -> StreamingDataset:
        names = _names(column_names) or []
        self._require(names)

        def edit(old: Any) -> Any:
            return datasets.Features({name: old[name] for name in names})

        return self._retyped(edit, True) if self._spec.untouched else self._apply(Select(tuple(names)), edit)

    def _retyped(self, edit: Callable[[Any], Any], selects: bool, **changes: Any) -> StreamingDataset:
        spec = self._spec
        if spec.borrowed:
            return self.derived(spec.edit_features(edit))
        old = spec.features or {}
        new = edit(datasets.Features(deepcopy(dict(old))))
        changed = {name: feature for name, feature in new.items() if name not in old or old[name] != feature}

        def retype(op: Decode) -> Decode:
            selection = "chosen" if selects else op.selection
            return replace(op, features=new, declared=op.declared.union(changed), selection=selection, **changes)

        if spec.untouched:
            return self.derived(spec.redecoded(retype).with_features(new))
        spec = spec.decoded_for(spec.output_format) if spec.output_format.is_table else spec
        node = compose.mapped(spec.node, Cast(changed, tuple(new) if selects else None, spec.token_per_repo_id))
        return self.derived(spec.with_features(new if old or selects else None), node)

    def cast_column(self, column: str, feature: Any) -> StreamingDataset:
        return self._retyped(lambda old: datasets.Features({**old, column: compat.normalized(feature)}), False)

    def cast(self, features: Any) -> StreamingDataset:
        return self._retyped(lambda _: datasets.Features(compat.normalized(features)), True)

    def decode(self, enable: bool = True, num_threads: int | None = None) -> StreamingDataset:
        """Threads are used only if `num_threads` asks for them, and the shards are counted."""
        if self._spec.features is None and not self._spec.borrowed:
            raise ShardSafeError("decode() needs known features. Give them with cast(features) first.")

        def switch(feature: Any) -> None:
            # Json marks values of mixed type here, and they stay values.
            if hasattr(feature, "decode") and not (compat.Json and isinstance(feature, compat.Json)):
                feature.decode = enable

        def edit(features: Any) -> Any:
            compat.visit_features(features := features.copy(), switch)
            return datasets.Features(dict(features))

        switched = self._retyped(edit, False, decode_media=enable)
        return switched.derived(switched._spec.threaded(max(num_threads or 0, 0) if enable else 0))

    def with_known_features(self) -> StreamingDataset:
        if self.features is not None:
            return self
        with reading() as context:
            rows = list(islice(self._spec.node.stream(context, Consumer(), None).rows, _ROWS_FOR_FEATURES))
        return self.derived(self._spec.with_features(features_of(rows)))


def _chunked(node: Node, call: Call, batched: bool, batch_size: int | None, **how: bool) -> Node:
    size = 1 if not batched else batch_size if batch_size and batch_size > 0 else None
    together = (AWAITED_BATCHES if batched else AWAITED_ROWS) if call.is_async else 1
    convert = Batched(call, size, as_lists=batched, **how)
    return Chunked(node, size and size * together, convert, call.with_indices, convert.filters)
