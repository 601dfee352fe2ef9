"""The streaming dataset's methods that work on rows and columns. Each has the signature of its stock namesake."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature, Features
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.convert import is_json
from hf_shardsafe.decode.tables import features_of
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.hf.dataset.iteration import Iteration
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.stock_iterable import StockExamplesIterable
from hf_shardsafe.hf.transforms.batched import FilterBatches, MapBatches, in_chunks
from hf_shardsafe.hf.transforms.call import Call, seeds_for_map
from hf_shardsafe.hf.transforms.cast import Cast
from hf_shardsafe.hf.transforms.columns import Add, Remove, Rename, Select
from hf_shardsafe.hf.transforms.decoders import codec_of, decoders_in, is_untouched, with_decoders, with_threads
from hf_shardsafe.hf.transforms.functions import KeepRow, MapRows
from hf_shardsafe.hf.transforms.late_decoding import decoding_late
from hf_shardsafe.pipeline.filter import Filter
from hf_shardsafe.pipeline.indexed import numbering_of
from hf_shardsafe.pipeline.map import LoneReaderOnly, RowOp, mapped
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.source import shard_count
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.token_blocks import TokenBlocks

if TYPE_CHECKING:
    from typing_extensions import Self

_ROWS_FOR_FEATURES = 5
Names = str | Sequence[str]


def column_list(names: Names | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)


def _identity(example: Any, *_: Any) -> Any:
    return example


def _everything(example: Any, *_: Any) -> bool:
    return True


def _rows_per_call(batched: bool, batch_size: int | None) -> int | None:
    """How many rows a function is given at a time, or None for all of them."""
    if not batched:
        return 1
    return batch_size if batch_size and batch_size > 0 else None


def _max_error_rate(node: Node) -> float | None:
    rates = [decoder.max_error_rate for decoder in decoders_in(node)]
    rates += [step.max_error_rate for step in node.walk() if isinstance(step, TokenBlocks)]
    return min((rate for rate in rates if rate is not None), default=None)


class RowMethods(Iteration):
    """The part of `StreamingDataset` that changes rows, columns and features, or exports them."""

    def _with_op(self, op: RowOp, edit_features: Callable[[Features], Features]) -> Self:
        return self.derived(self._spec.edit_features(edit_features), mapped(self._spec.node, op))

    def _for_function(self, with_indices: bool) -> DatasetSpec:
        """The spec to add a function to. With indices the split comes first: as in stock, they count a rank's rows."""
        return self._spec.bound() if with_indices else self._spec

    def with_format(self, type: str | None = None) -> Self:
        """Rows as tensors, arrays or tables, for the consumer and for the functions of later steps.

        Args:
            type: "torch", "numpy", "arrow", "pandas" or another format of `datasets`. None gives Python objects.

        Example:
            >>> tensors = ds.with_format("torch")
        """
        name = compat.format_name(type)
        compat.get_formatter(name)  # raises for a format that is unknown or not installed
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
        features: Features = None,
        fn_kwargs: dict[str, Any] | None = None,
        *,
        seed: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Self:
        """Update each row with the dict that a function returns. Values are decoded as the function reads them.

        Args:
            function: Takes a row, or with `batched`, a dict of lists. It may be async.
            with_indices: Also pass the row's index, or the list of them.
            input_columns: Pass these columns as positional arguments, in place of the row.
            batched: Call the function on many rows at once. It may then return any number of rows.
            batch_size: Rows in a batch. None means all.
            drop_last_batch: Leave out a last batch that is short.
            remove_columns: Columns to drop, unless the function returns them anew.
            features: The features of the result, which are otherwise unknown.
            fn_kwargs: Keyword arguments for the function.
            seed: Seed the global generators of Python, NumPy and torch for each call, from this, the epoch, the
                lap of a repeat and the record. They are put back afterwards.
            on_error: "skip" drops a record on which the function raises, up to the dataset's `max_error_rate`.
                With "raise", the error keeps its type, and names the shard and the key.

        Example:
            >>> ds = ds.map(lambda row: {"jpg": random_crop(row["jpg"])}, seed=0, on_error="skip")
        """
        if on_error not in ("raise", "skip"):
            raise ShardSafeError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        output_format = self._spec.output_format
        spec = self._for_function(with_indices).for_step(output_format)
        call = Call(
            function or _identity,
            with_indices,
            column_list(input_columns),
            fn_kwargs or {},
            output_format,
            remove_columns=column_list(remove_columns) or (),
            seeds=seeds_for_map(seed, spec.node),
            skips=on_error == "skip",
            max_error_rate=_max_error_rate(spec.node),
        )
        if batched or output_format.is_table:
            size, drop_last = _rows_per_call(batched, batch_size), drop_last_batch and batched
            node = in_chunks(spec.node, MapBatches(call, size, batched, drop_last, typed=bool(features)))
        else:
            node = mapped(spec.node, MapRows.of(call))
        return self.derived(spec.with_features(compat.normalized(features)), node)

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: dict[str, Any] | None = None,
    ) -> Self:
        """Keep the rows for which a function is true. Of the others, only what it reads is decoded.

        Args:
            function: Takes a row, or with `batched`, a dict of lists and returns a list. It may be async.
            with_indices: Also pass the row's index, or the list of them.
            input_columns: Pass these columns as positional arguments, in place of the row.
            batched: Call the function on many rows at once.
            batch_size: Rows in a batch. None means all.
            fn_kwargs: Keyword arguments for the function.

        Example:
            >>> large = ds.filter(lambda row: row["json"]["width"] >= 512)
        """
        output_format = self._spec.output_format
        spec = self._for_function(with_indices).for_inspection()
        call = Call(function or _everything, with_indices, column_list(input_columns), fn_kwargs or {}, output_format)
        if function and (batched or output_format.is_table or call.is_async):
            judge = FilterBatches(call, _rows_per_call(batched, batch_size), batched)
            return self.derived(spec, in_chunks(spec.node, judge))
        return self.derived(spec, Filter(spec.node, KeepRow(call), numbering_of(spec.node, with_indices)))

    def add_column(self, name: str, column: Sequence[Any]) -> Self:
        """Add values by position. To add them by key, see `hf_shardsafe.join`.

        Args:
            name: The new column.
            column: One value for each row, in the rows' order.

        Example:
            >>> ds = ds.add_column("weight", [1.0] * len(ds))
        """
        spec = self._spec.bound().for_inspection()
        node = spec.node if spec.is_counted else LoneReaderOnly(spec.node)
        return self.derived(spec.with_features(), mapped(node, Add(name, column)))

    def rename_column(self, original_column_name: str, new_column_name: str) -> Self:
        """Give one column another name.

        Args:
            original_column_name: Its present name.
            new_column_name: Its new name.

        Example:
            >>> ds = ds.rename_column("jpg", "image")
        """
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: dict[str, str]) -> Self:
        """Give several columns other names.

        Args:
            column_mapping: The new name for each present one.

        Example:
            >>> ds = ds.rename_columns({"jpg": "image", "cls": "label"})
        """
        new_names = dict(column_mapping)

        def renamed(features: Features) -> Features:
            return datasets.Features({new_names.get(name, name): feature for name, feature in features.items()})

        return self._with_op(Rename(new_names), renamed)

    def remove_columns(self, column_names: Names) -> Self:
        """Drop columns. They are not decoded, nor even read unless an earlier function may look at them.

        Args:
            column_names: One name or several.

        Example:
            >>> captions = ds.remove_columns("jpg")
        """
        removed = frozenset(column_list(column_names) or ())

        def remaining(features: Features) -> Features:
            return datasets.Features({name: feature for name, feature in features.items() if name not in removed})

        return self._with_op(Remove(removed), remaining)

    def select_columns(self, column_names: Names) -> Self:
        """Keep only these columns. The others are not decoded, nor even read unless an earlier function may look.

        Args:
            column_names: One name or several.

        Example:
            >>> labels = ds.select_columns(["__key__", "cls"])
        """
        names, known = column_list(column_names) or [], self._spec.features
        if known and (missing := [name for name in names if name not in known]):
            raise ShardSafeError(f"Column name {missing} not in the dataset. Columns in the dataset: {list(known)}.")

        def selected(features: Features) -> Features:
            return datasets.Features({name: features[name] for name in names})

        if is_untouched(self._spec.node):
            return self._retyped(selected, selects=True)
        return self._with_op(Select(tuple(names)), selected)

    def cast_column(self, column: str, feature: Feature) -> Self:
        """Give one column another feature. A value that it cannot hold is an error, and is never rounded or cut.

        Args:
            column: Its name.
            feature: The new feature. Straight after loading, this also chooses how the member is decoded.

        Example:
            >>> gray = ds.cast_column("jpg", datasets.Image(mode="L"))
            >>> as_bytes = ds.cast_column("jpg", datasets.Value("binary"))
        """
        return self._retyped(lambda old: datasets.Features({**old, column: compat.normalized(feature)}), selects=False)

    def cast(self, features: Features) -> Self:
        """Give all columns these features, as `cast_column` does for one.

        Args:
            features: Columns that it does not name are dropped.

        Example:
            >>> ds = ds.cast(datasets.Features({"jpg": datasets.Image(), "cls": datasets.Value("int32")}))
        """
        return self._retyped(lambda _: datasets.Features(compat.normalized(features)), selects=True)

    def decode(self, enable: bool = True, num_threads: int | None = None) -> Self:
        """Switch the decoding of images, audio and video on or off.

        Args:
            enable: If False, media comes as `{"bytes": ..., "path": ...}`.
            num_threads: Decode this many records at a time. It is used only where the shards are counted.

        Example:
            >>> encoded = ds.decode(False)
        """
        if self._spec.features is None and not self._spec.borrowed:
            raise ShardSafeError("decode() needs known features. Give them with cast(features) first.")

        def switch(feature: Feature) -> None:
            # Json marks values of mixed type here, and they stay values.
            if hasattr(feature, "decode") and not is_json(feature):
                feature.decode = enable

        def switched(features: Features) -> Features:
            features = features.copy()
            compat.visit_features(features, switch)
            return datasets.Features(dict(features))

        spec = self._retyped(switched, selects=False, decode_media=enable)._spec
        threads = max(num_threads or 0, 0) if enable else 0
        return self.derived(spec, with_threads(spec.node, threads))

    def _retyped(
        self, edit_features: Callable[[Features], Features], *, selects: bool, **decoder_settings: Any
    ) -> Self:
        """The dataset with edited features. The decoder gives them, or a `Cast` if a step has handled the rows."""
        spec = self._spec
        if spec.borrowed:
            return self.derived(spec.edit_features(edit_features))
        old = spec.features or {}
        new = edit_features(datasets.Features(deepcopy(dict(old))))
        changed = {name: feature for name, feature in new.items() if name not in old or old[name] != feature}

        def retype(decoder: Decode) -> Decode:
            selection = "chosen" if selects else decoder.selection
            declared = decoder.declared.union(changed)
            return replace(decoder, features=new, declared=declared, selection=selection, **decoder_settings)

        if is_untouched(spec.node):
            return self.derived(spec.with_features(new), with_decoders(spec.node, retype))
        if spec.output_format.is_table:
            spec = spec.for_step(spec.output_format)
        most_lenient = max(decoders_in(spec.node), key=lambda decoder: decoder.skips, default=None)
        cast = Cast(changed, tuple(new) if selects else None, codec_of(spec.node, spec.token_per_repo_id), most_lenient)
        return self.derived(spec.with_features(new if old or selects else None), mapped(spec.node, cast))

    def with_known_features(self) -> Self:
        """The same dataset, with features inferred from its first rows if a `map` has left them unknown."""
        if self.features is not None:
            return self
        with reading() as context:
            rows = decoding_late(self._spec.node).streamer.read_all(context).rows
            features = features_of(list(islice(rows, _ROWS_FOR_FEATURES)))
        return self.derived(self._spec.with_features(features))

    def to_stock(self, parts: int | None = None) -> Any:
        """The same rows in a stock dataset. A split that is still pending becomes the stock one."""
        spec = self._spec
        stock = self.as_stock(StockExamplesIterable(replace(spec, split=UNSPLIT, features=self.features), parts or 64))
        return stock if spec.split == UNSPLIT else compat.STOCK["split"](stock, *spec.split)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        spec = self.with_known_features()._spec.bound()
        files = max(1, shard_count(spec.node))
        return RowMethods(spec, self.info, self.split).to_stock(files).push_to_hub(*args, **kwargs)
