"""Taking a stock streaming dataset apart into shards that can be read on their own.

A stock dataset is a tree of private "examples iterables", here called steps. Besides `compat.py`, only this module
knows their names. A step that it does not know is read whole, which is slow but gives the right rows.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import datasets
import fsspec.asyn
import numpy as np
from datasets.utils.sharding import _split_gen_kwargs

from hf_shardsafe import compat
from hf_shardsafe.distributed.job import UNSPLIT, RankInfo
from hf_shardsafe.errors import ShardSafeError, redact
from hf_shardsafe.pipeline.streaming import Row
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.shard import Shard

StockStep = Any

_SOURCES = ("", "Arrow", "ShuffledDataSources", "ShuffledDataSourcesArrow")
_ROW_BY_ROW = ("Mapped", "Filtered", "Formatted", "SelectColumns", "RebatchedArrow")
_CONCATENATION = "VerticallyConcatenatedMultiSources"
_KEEPS_ALL_ROWS = (*_SOURCES, _CONCATENATION, "InterleavedShards", "BufferShuffled")
_METHODS = {
    "Take": "take()",
    "Skip": "skip()",
    "Repeat": "repeat()",
    "BufferShuffled": "shuffle()",
    "CyclingMultiSources": "interleave_datasets()",
    "RandomlyCyclingMultiSources": "interleave_datasets()",
    "HorizontallyConcatenatedMultiSources": "concatenate_datasets(axis=1)",
}
#: The attributes of steps that decide which rows they give.
_SETTINGS = ("n", "num_times", "probabilities", "stopping_strategy", "step", "offset")
_LARGEST_BUFFER_IN_A_SHARD = 1000

if not hasattr(fsspec.asyn, "reset_after_fork") and hasattr(os, "register_at_fork"):
    # In a worker, older releases wait for ever for the parent's event loop.
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _kind(step: StockStep) -> str:
    if not type(step).__module__.startswith("datasets."):
        return type(step).__qualname__
    return type(step).__name__.removesuffix("Iterable").removesuffix("Examples")


def _inputs(step: StockStep) -> list[StockStep]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def _walk(step: StockStep) -> Iterator[StockStep]:
    yield step
    for below in _inputs(step):
        yield from _walk(below)


def _changed(step: StockStep, **attributes: Any) -> StockStep:
    step = copy(step)
    step.__dict__.update(attributes)
    return step


def _with_inputs(step: StockStep, inputs: list[StockStep]) -> StockStep:
    if hasattr(step, "ex_iterable"):
        return _changed(step, ex_iterable=inputs[0])
    return _changed(step, ex_iterables=inputs) if inputs else copy(step)


def _copied(step: StockStep) -> StockStep:
    """Steps keep their position in themselves, so each reader needs its own."""
    return _with_inputs(step, list(map(_copied, _inputs(step))))


def _is_endless(step: StockStep) -> bool:
    if _kind(step) == "Take":
        return False
    if _kind(step) == "Repeat" and step.num_times is None:
        return True
    ends_with_first = getattr(step, "stopping_strategy", None) == "first_exhausted"
    return (all if ends_with_first else any)(map(_is_endless, _inputs(step)))


def _is_seeded(generator: np.random.Generator) -> bool:
    """Without a seed, NumPy takes 128 bits from the system. Before version 2, a copy forgets its seed."""
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", 0) if np.__version__ >= "2" else 0
    return not (isinstance(entropy, int) and entropy >> 64)


def _divides(step: StockStep) -> bool:
    """Whether a step gives the same rows if it sees one shard at a time."""
    if _kind(step) not in _ROW_BY_ROW:
        return False
    takes_all_rows = getattr(step, "batched", False) and (step.batch_size or 0) <= 0
    return not (takes_all_rows or getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False))


def _method_of(step: StockStep) -> str:
    if _kind(step) not in _ROW_BY_ROW:
        return _METHODS.get(_kind(step), type(step).__name__)
    return "with_indices, add_column(), drop_last_batch or batch_size=None"


def _obstacle_in(top: StockStep) -> str:
    """The first method, here or below, whose rows depend on all shards together. Empty if there is none."""
    steps = (step for step in _walk(top) if not (_divides(step) or _kind(step) in (*_KEEPS_ALL_ROWS, "Repeat")))
    return next(map(_method_of, steps), "")


# Names of shards. They must be the same on every rank and in every run.


def _described(value: Any, *, tells_shards_apart: bool) -> object:
    """A value from a source's keyword arguments, as JSON. The hash of an object may vary, so it is a last resort."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_described(item, tells_shards_apart=tells_shards_apart) for item in value]
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return redact(str(value))
    if isinstance(value, datasets.Dataset):
        ends = value.with_format("arrow")[[0, len(value) - 1]].to_pylist() if len(value) else []
        return len(value), repr(ends)
    return compat.hash_value(value) if tells_shards_apart else type(value).__name__


def _file_in(value: Any) -> str | None:
    """The first path or URL in a value."""
    value = getattr(value, "args", value)  # a builder's list of the files in an archive or a folder
    if isinstance(value, list | tuple):
        return next(filter(None, map(_file_in, value)), None)
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(path) if isinstance(path, str) and (re.match(r"\w+://", path) or os.path.isfile(path)) else None


def _generator_of(source: StockStep) -> Any:
    """The user's function, if the source is from `from_generator`."""
    builder = getattr(getattr(source, "generate_examples_fn", None), "__self__", None)
    return getattr(getattr(builder, "config", None), "generator", None)


def _shard_of(source: StockStep, arguments: dict[str, Any]) -> Shard:
    """A shard is called after its file, or else after the arguments that it is read with."""
    own = [value for value in arguments.values() if isinstance(value, list)]
    shared = [value for value in arguments.values() if not isinstance(value, list)]
    generator = _generator_of(source)
    if path := _file_in(own or shared):
        options = [value for value in shared if generator and not _file_in(value)]
        suffix = f"+{digest(_described(options, tells_shards_apart=False))}" if options else ""
        return Shard(redact(path) + suffix, os.path.getsize(path) if os.path.isfile(path) else None)
    mark = digest(_described(own, tells_shards_apart=True), _described(shared, tells_shards_apart=False))
    return Shard(f"{getattr(generator, '__name__', 'rows')}-{mark}")


def _shards_of(source: StockStep) -> Iterator[tuple[Shard, dict[str, Any]]]:
    for arguments in _split_gen_kwargs(source.kwargs, source.num_shards):
        yield _shard_of(source, arguments), arguments


def _whole_shard(step: StockStep) -> Shard:
    """One name for all that a step reads, and for the settings that choose its rows."""
    facts: list[object] = []
    for one in _walk(step):
        facts += [repr(getattr(one, name)) for name in _SETTINGS if hasattr(one, name)]
        if hasattr(one, "generator"):
            facts.append(int(deepcopy(one.generator).integers(1 << 53)))
        if _kind(one) in _SOURCES:
            facts += [(shard.name, shard.size) for shard, _ in _shards_of(one)]
    return Shard(f"{_kind(step).lower()}-{digest(facts)}")


@dataclass(frozen=True)
class Settings:
    """All of a stock dataset but its steps. `plain` has no format, split or epoch, and `encoded` decodes no media."""

    plain: Any
    encoded: Any


@dataclass(frozen=True)
class Part:
    """One shard, as `bottom` with the steps `above` it from the top down."""

    shard: Shard
    bottom: StockStep
    above: tuple[StockStep, ...]
    settings: Settings
    #: Set where `bottom` is a step that had to see all of its input.
    is_whole: bool = False

    def _top(self) -> StockStep:
        step = _copied(self.bottom)
        for upper in reversed(self.above):
            step = _with_inputs(upper, [step])
        return step

    @property
    def may_vary(self) -> bool:
        return any(_kind(step) == "Filtered" or _generator_of(step) for step in (*self.above, *_walk(self.bottom)))

    @property
    def is_endless(self) -> bool:
        return _is_endless(self.bottom)

    def rows(self) -> Iterator[Row]:
        """Media stays encoded, unless a step has decoded it. `iter` would divide the shard among the workers again."""
        top = self._top()
        dataset = object.__new__(datasets.IterableDataset)  # the constructor takes longer than a small shard
        settings = self.settings.plain if top.is_typed else self.settings.encoded
        vars(dataset).update(vars(settings), _ex_iterable=top)
        return (row for _, row in dataset._prepare_ex_iterable_for_iteration())


class StockShuffle(NamedTuple):
    """The arguments of a stock dataset's `shuffle()`. `generator` is None where no seed was given."""

    generator: np.random.Generator | None
    buffer_size: int


class StockRepeat(NamedTuple):
    times: int | None


class TakenApart(NamedTuple):
    parts: list[Part]
    #: Steps that were taken out, from the bottom up, for our own to replace.
    lifted: list[StockShuffle | StockRepeat]
    #: The methods that keep several shards from being read one by one.
    obstacles: list[str]
    format: str | None
    split: RankInfo
    token_per_repo_id: Any


def _shuffle_of(step: StockStep) -> StockShuffle:
    return StockShuffle(step.generator if _is_seeded(step.generator) else None, step.buffer_size)


class _Divider:
    """Walks down the tree for as long as its steps can be applied to each shard."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.lifted: list[StockShuffle | StockRepeat] = []

    @property
    def is_shuffled(self) -> bool:
        return any(isinstance(one, StockShuffle) for one in self.lifted)

    def parts(self, step: StockStep, above: tuple[StockStep, ...] = ()) -> list[Part]:
        kind = _kind(step)
        covers_all = not any(hasattr(upper, "ex_iterables") for upper in above)
        if kind in _SOURCES:
            sources = ((shard, _changed(step, kwargs=arguments)) for shard, arguments in _shards_of(step))
            return [Part(shard, source, above, self._settings) for shard, source in sources]
        if kind == "InterleavedShards" and not _obstacle_in(step):  # it shards its input, which changes some steps
            return self.parts(step.ex_iterable, above)
        if kind == _CONCATENATION or _divides(step):
            return [part for below in _inputs(step) for part in self.parts(below, (*above, step))]
        if kind == "Repeat" and covers_all:
            self.lifted.insert(0, StockRepeat(step.num_times))
            return self.parts(step.ex_iterable, above)
        if kind == "BufferShuffled" and (covers_all or self.is_shuffled):
            if not self.is_shuffled:
                self.lifted.insert(0, _shuffle_of(step))
            return self.parts(step.ex_iterable, above + _kept_for_batches(step, above))
        return [Part(_whole_shard(step), step, above, self._settings, is_whole=True)]


def _kept_for_batches(shuffle: StockStep, above: Sequence[StockStep]) -> tuple[StockStep, ...]:
    """Our shuffle comes after all stock steps. A batched map must still not get rows in their stored order."""
    if not any(_kind(upper) == "Mapped" and upper.batched for upper in above):
        return ()
    size = min(shuffle.buffer_size, _LARGEST_BUFFER_IN_A_SHARD)
    return (_changed(shuffle, generator=np.random.default_rng(0), buffer_size=size),)


def _check(dataset: Any) -> None:
    if type(dataset).__iter__ is not datasets.IterableDataset.__iter__:
        raise ShardSafeError(
            f"{type(dataset).__name__} has an __iter__ of its own, so its shards cannot be found. "
            "Make it with IterableDataset.from_generator, and a list of shards in gen_kwargs."
        )
    if dataset._starting_state_dict:
        raise ShardSafeError(
            "This stock dataset has a loaded state, which hf_shardsafe cannot continue. Finish that epoch with a "
            "torch DataLoader, or start it again. From then on, save the state_dict() of hf_shardsafe's loader."
        )
    for step in _walk(dataset._ex_iterable):
        if not getattr(step, "split_when_sharding", True):
            raise ShardSafeError(
                f"{_method_of(step)} after split_dataset_by_node counts each rank's own rows of a stock dataset, "
                "which no other rank could take over. Leave out the split, which hf_shardsafe.DataLoader does itself."
            )


def _settings_of(dataset: Any) -> Settings:
    def switch_off(feature: Any) -> None:
        if isinstance(feature, compat.MEDIA):
            feature.decode = False

    def with_features(features: Any) -> Any:
        info, tokens = datasets.DatasetInfo(features=features), dataset._token_per_repo_id
        empty = datasets.iterable_dataset.ExamplesIterable(iter, {})
        return datasets.IterableDataset(empty, info=info, token_per_repo_id=tokens)

    encoded = deepcopy(dict(dataset.features or {}))
    compat.visit_features(encoded, switch_off)
    return Settings(with_features(dataset.features), with_features(datasets.Features(encoded) or None))


def _with_filters_named(part: Part) -> Part:
    """A filter changes the numbers of a shard's rows, so with one more it is another shard."""
    filters = sum(_kind(step) == "Filtered" for step in (*part.above, *_walk(part.bottom)))
    return replace(part, shard=part.shard._replace(url=part.shard.url + "+filter" * filters)) if filters else part


def _sort_key(part: Part) -> tuple[str, str]:
    """After `reshard()`, each row group of a Parquet file is a shard."""
    return part.shard.url, repr(getattr(part.bottom, "kwargs", {}).get("row_groups_list"))


def _shards_below(top: StockStep) -> int:
    return sum(step.num_shards for step in _walk(top) if not _inputs(step))


def take_apart(dataset: Any) -> TakenApart:
    """The shards of a stock dataset. Raises where their rows could not be divided or resumed exactly."""
    _check(dataset)
    top = dataset._ex_iterable
    if shuffling := getattr(dataset, "_shuffling", None):  # datasets 3 shuffles the shards when an iteration begins
        top = top.shuffle_data_sources(deepcopy(shuffling.generator))
    divider = _Divider(_settings_of(dataset))
    parts = list(map(_with_filters_named, divider.parts(top)))
    if divider.is_shuffled:  # stock has put the shards in an order that may differ from rank to rank
        parts.sort(key=_sort_key)
    wholes = [part.bottom for part in parts if part.is_whole]
    names = [_obstacle_in(whole) or _method_of(whole) for whole in wholes]
    if len(set(map(_sort_key, parts))) < len(parts):
        names.append("shards that cannot be told apart")
    if names and not all(_is_seeded(step.generator) for step in _walk(top) if hasattr(step, "generator")):
        raise ShardSafeError(
            f"This stock dataset has {names[0]} and a shuffle or a mix without a seed, so its rows would "
            "differ from rank to rank and from run to run. Pass seed= to shuffle() and interleave_datasets()."
        )
    shuffles = [step for whole in wholes for step in _walk(whole) if _kind(step) == "BufferShuffled"]
    if shuffles and len(parts) == 1 and not divider.is_shuffled:  # or every epoch would have the same order
        divider.lifted.insert(0, _shuffle_of(shuffles[0]))
    obstacles = [name for name, whole in zip(names, wholes, strict=False) if _shards_below(whole) > 1]
    split = dataset._distributed and RankInfo(dataset._distributed.rank, dataset._distributed.world_size)
    format_name = dataset._formatting and dataset._formatting.format_type
    return TakenApart(parts, divider.lifted, obstacles, format_name, split or UNSPLIT, dataset._token_per_repo_id)


def share_epoch(stock: Any, ours: Any) -> None:
    """Make `set_epoch` on either dataset hold for both. With torch, an epoch is a tensor that is changed in place."""
    ours._epoch = stock._epoch
