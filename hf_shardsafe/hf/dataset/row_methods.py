"""The streaming dataset's methods that work on rows and columns. Each has the signature of its stock namesake."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tables import features_of
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.decoders import is_untouched, with_decoders, with_threads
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
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.pipeline.chunks import Chunks
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.map import LoneReaderOnly, mapped
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.row_op import RowOp
from hf_shardsafe.reader.context import reading

if TYPE_CHECKING:
    from hf_shardsafe.hf.dataset.streaming import StreamingDataset

_ROWS_FOR_FEATURES = 5
Names = str | Sequence[str]


def column_list(names: Names | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _identity(example: Any, *_: Any) -> Any:
    return example


def _everything(example: Any, *_: Any) -> bool:
    return True


class RowMethods(Iteration):
    def derived(self, spec: DatasetSpec, node: Node | None = None) -> StreamingDataset:
        raise NotImplementedError

    def _apply(self, op: RowOp, edit: Callable[[Any], Any]) -> StreamingDataset:
        return self.derived(self._spec.edit_features(edit), mapped(self._spec.node, op))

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
        removed = column_list(remove_columns) or ()
        call = Call(function or _identity, with_indices, column_list(input_columns), fn_kwargs or {}, shown, removed)
        if batched or shown.is_table:
            drop_last = drop_last_batch and batched
            node = _chunked(spec.node, call, batched, batch_size, drop_last=drop_last, typed=bool(features))
        else:
            node = mapped(spec.node, Map(call, with_indices, call.is_async))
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
        call = Call(function or _everything, with_indices, column_list(input_columns), fn_kwargs or {}, shown)
        if function and (batched or shown.is_table or call.is_async):
            return self.derived(spec, _chunked(spec.node, call, batched, batch_size, filters=True))
        return self.derived(spec, Filter(spec.node, Keep(call), with_indices))

    def add_column(self, name: str, column: Any) -> StreamingDataset:
        spec = self._spec.bound().for_inspection()
        node = spec.node if spec.is_counted else LoneReaderOnly(spec.node)
        return self.derived(spec.with_features(), mapped(node, Add(name, column)))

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
        gone = frozenset(column_list(column_names) or ())
        return self._apply(Remove(gone), lambda old: datasets.Features({k: v for k, v in old.items() if k not in gone}))

    def select_columns(self, column_names: Names) -> StreamingDataset:
        names = column_list(column_names) or []
        self._require(names)

        def edit(old: Any) -> Any:
            return datasets.Features({name: old[name] for name in names})

        return self._retyped(edit, True) if is_untouched(self._spec.node) else self._apply(Select(tuple(names)), edit)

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

        if is_untouched(spec.node):
            return self.derived(spec.with_features(new), with_decoders(spec.node, retype))
        spec = spec.decoded_for(spec.output_format) if spec.output_format.is_table else spec
        node = mapped(spec.node, Cast(changed, tuple(new) if selects else None, spec.token_per_repo_id))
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
        return switched.derived(
            switched._spec, with_threads(switched._spec.node, max(num_threads or 0, 0) if enable else 0)
        )

    def with_known_features(self) -> StreamingDataset:
        if self.features is not None:
            return self
        with reading() as context:
            rows = list(islice(self._spec.node.streamer.read_all(context).rows, _ROWS_FOR_FEATURES))
        return self.derived(self._spec.with_features(features_of(rows)))


def _chunked(node: Node, call: Call, batched: bool, batch_size: int | None, **how: bool) -> Node:
    size = 1 if not batched else batch_size if batch_size and batch_size > 0 else None
    together = (AWAITED_BATCHES if batched else AWAITED_ROWS) if call.is_async else 1
    convert = Batched(call, size, as_lists=batched, **how)
    return Chunks(
        node, size and size * together, convert, call.with_indices, convert.filters, drops_short_chunk=convert.drop_last
    )
