"""Every private name of `datasets` that the plugin touches, and every difference between its versions."""

from __future__ import annotations

import importlib
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import datasets
import fsspec
from packaging.version import Version

from hf_shardsafe.errors import ShardSafeError

_VERSION = Version(datasets.__version__).release[:2]


def _unsupported(why: str) -> ImportError:
    return ImportError(
        f"hf_shardsafe cannot work with datasets {datasets.__version__}: {why}. "
        "It is tested with 3.6, 4.8 and 5.2; install one of those, or a newer hf_shardsafe."
    )


def _find(module: str, *names: str) -> Any:
    """The first of `names` that the module has."""
    try:
        home = importlib.import_module(f"datasets.{module}")
        return getattr(home, next(name for name in names if hasattr(home, name)))
    except (ImportError, StopIteration):
        raise _unsupported(f"datasets.{module}.{names[0]} is missing") from None


if _VERSION < (3, 6):
    raise _unsupported("it is too old")

DataFilesDict = _find("data_files", "DataFilesDict")
DataFilesList = _find("data_files", "DataFilesList")
DataFilesPatternsDict = _find("data_files", "DataFilesPatternsDict")
DatasetModule = _find("load", "DatasetModule")
sanitize_patterns = _find("data_files", "sanitize_patterns")
get_formatter = _find("formatting", "get_formatter")
format_name = _find("formatting", "get_format_type_from_alias")
TableFormatter = _find("formatting", "TableFormatter")
TensorFormatter = _find("formatting", "TensorFormatter")
hash_value = _find("fingerprint", "Hasher").hash
require_decoding = _find("features.features", "require_decoding")
plain_objects = _find("features.features", "cast_to_python_objects")
visit_features = _find("features.features", "_visit")
_FormattingConfig = _find("iterable_dataset", "FormattingConfig")
_ExamplesIterable = _find("iterable_dataset", "_BaseExamplesIterable")
_StockWebDataset = _find("packaged_modules.webdataset.webdataset", "WebDataset")
_GenerationError = _find("exceptions", "DatasetGenerationError")
cast_array = _find("table", "cast_array_to_feature")
ParquetConfig = _find("packaged_modules.parquet.parquet", "ParquetConfig")
JsonConfig = _find("packaged_modules.json.json", "JsonConfig")
_StockJson = _find("packaged_modules.json.json", "Json")
_json_module = importlib.import_module(_StockJson.__module__)
#: The features of a log that the stock builder converts, in the versions that do.
AGENT_TRACES = getattr(_json_module, "AGENT_TRACES_FEATURES", object())
marks_agent_traces = getattr(_json_module, "has_agent_traces_markers", lambda features: False)
#: The names of files that describe a dataset, and that patterns pass over.
NOT_DATA = _find("data_files", "FILES_TO_IGNORE")
_Key = getattr(datasets.builder, "Key", None)

Json = getattr(datasets, "Json", None)
LOWER_CASE_FIELDS = _VERSION < (4, 0)
MEDIA_BY_EXTENSION = {
    extension: getattr(datasets, kind)
    for kind in ("Image", "Audio", "Video", "Mesh")
    for extension in getattr(_StockWebDataset, f"{kind.upper()}_EXTENSIONS", ())
}
MEDIA = tuple(getattr(datasets, kind) for kind in ("Image", "Audio", "Video", "Mesh", "Pdf") if hasattr(datasets, kind))


_script_lock_guard = threading.RLock()


@contextmanager
def _without_script_lock() -> Iterator[None]:
    """datasets 3 takes any outside builder for a script, and writes a lock beside its package, writable or not."""
    if not hasattr(datasets.streaming, "lock_importable_file"):
        yield
        return

    def lock_scripts_only(path: str) -> Any:
        return nullcontext() if path.startswith(os.path.dirname(__file__) + os.sep) else stock(path)

    with _script_lock_guard:
        stock = datasets.streaming.lock_importable_file
        datasets.streaming.lock_importable_file = lock_scripts_only
        try:
            yield
        finally:
            datasets.streaming.lock_importable_file = stock


def list_of(feature: Any, *, batch: bool = False) -> Any:
    """The feature of a list of `feature`. Stock spells that of a `batch` column in its own way before 4.0."""
    if _VERSION >= (4, 0):
        return datasets.List(feature)
    return [feature] if batch or isinstance(feature, dict | list) else datasets.Sequence(feature)


def element_of(feature: Any) -> Any:
    """The feature of a list's items, or None if `feature` is no list."""
    if isinstance(feature, list | tuple):
        return feature[0]
    inner = getattr(feature, "feature", None)
    # Before 4.0, a Sequence of a dict stood for a dict of lists.
    return None if _VERSION < (4, 0) and isinstance(inner, dict) and isinstance(feature, datasets.Sequence) else inner


def normalized(features: Any) -> Any:
    """Features in today's spelling, as `load_dataset` passes them to a builder."""
    mend = getattr(datasets.features.features, "_fix_for_backward_compatible_features", None)
    return features if features is None or mend is None else mend(features)


def features_of_json_lines(data: bytes) -> Any:
    """The features that the stock builder infers from these lines. None if it cannot read them."""
    verbosity = (logger := logging.getLogger(_StockJson.__module__)).level
    path = f"memory://hf_shardsafe-{uuid.uuid4().hex}.jsonl"
    memory = fsspec.filesystem("memory")
    memory.pipe_file(path, data)
    logger.setLevel(logging.CRITICAL)
    try:
        dataset = _StockJson(data_files=DataFilesDict(train=DataFilesList([path], [()]))).as_streaming_dataset("train")
        if dataset.features is not None:
            return AGENT_TRACES if dataset.features == AGENT_TRACES else dataset.features
        return datasets.Features.from_arrow_schema(next(iter(dataset.with_format("arrow"))).schema)
    except Exception:
        return None
    finally:
        logger.setLevel(verbosity)
        memory.rm_file(path)


def table_key(shard: int, batch: int) -> Any:
    """The key that `_generate_tables` yields with a table."""
    return _Key(shard, batch) if _Key else f"{shard}_{batch}"


def select_extensions(patterns: Any, extensions: list[str] | None) -> None:
    """Set which files a card's patterns may match. None admits all."""
    patterns.allowed_extensions = [extensions] * len(patterns)


class ExamplesIterable(_ExamplesIterable):  # type: ignore[misc,valid-type]
    """The private protocol of a stock dataset's source, in terms of public methods."""

    _sleep_on_threads_shutdown = False

    def rows(self, position: str) -> Iterator[tuple[Any, str]]:
        """Rows from `position` on, each with the position after it."""
        raise NotImplementedError

    def reshard_data_sources(self) -> ExamplesIterable:
        return self

    def _init_state_dict(self) -> dict[str, str]:
        self._state_dict = {"position": "", "type": "hf_shardsafe"}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        state = self._state_dict or {"position": ""}
        for row, position in self.rows(state["position"]):
            state["position"] = position
            yield position, row


class IterableDataset(datasets.IterableDataset):  # type: ignore[misc]
    """A stock dataset to the outside, whose iteration is left to the subclass."""

    def __init__(
        self, source: ExamplesIterable, info: Any, split: Any, format_type: str | None, token_per_repo_id: Any
    ) -> None:
        formatting = _FormattingConfig(format_type) if format_type else None
        super().__init__(source, info=info, split=split, formatting=formatting, token_per_repo_id=token_per_repo_id)

    def _prepare_ex_iterable_for_iteration(self, *_: Any, **__: Any) -> Any:
        return self._ex_iterable

    def __getstate__(self) -> dict[str, Any]:
        """Without the Hub's file listings, which stock datasets carry to their workers: 350 bytes a file, unused."""
        return {name: value for name, value in self.__dict__.items() if name != "_IterableDataset__hffs_cache"}

    def stored_info(self) -> Any:
        return self._info

    def as_stock(self, source: ExamplesIterable) -> Any:
        kept = {"split": self._split, "formatting": self._formatting, "token_per_repo_id": self._token_per_repo_id}
        return datasets.IterableDataset(source, info=self.info, **kept)

    def with_known_features(self) -> Any:
        raise NotImplementedError

    def _resolve_features(self) -> Any:
        return self.with_known_features()


class Config(datasets.BuilderConfig):  # type: ignore[misc]
    """Lets a subclass act before and after a card's patterns are resolved."""

    def resolve_patterns(self, resolve: Callable[[], None], base_path: str | None) -> None:
        resolve()

    def _resolve_data_files(self, base_path: str | None, *args: Any, **kwargs: Any) -> None:
        self.resolve_patterns(partial(super()._resolve_data_files, base_path, *args, **kwargs), base_path)


class Builder(datasets.ArrowBasedBuilder):  # type: ignore[misc]
    """Gives the subclass's errors and empty splits a way out of the stock build."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _without_script_lock():
            super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _without_script_lock():
            super().__setstate__(state)

    def split_generators(self) -> Sequence[Any]:
        config = datasets.DownloadConfig(token=self.token, storage_options=self.storage_options)
        manager = datasets.StreamingDownloadManager(base_path=self.base_path, download_config=config)
        generators: Sequence[Any] = self._split_generators(manager)
        return generators

    def extend_cache_key(self, *parts: object) -> None:
        self.hash: str = hash_value([self.hash, *parts])
        self._legacy_relative_data_dir = None
        self._cache_dir = self._output_dir = self._build_cache_dir()

    def _use_legacy_cache_dir_if_possible(self, *_: Any, **__: Any) -> None:
        """A cache that the stock builder wrote may hold cast values."""

    def _prepare_split_single(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*args, **kwargs)
        except _GenerationError as error:
            if isinstance(error.__cause__, ShardSafeError | ImportError):
                raise error.__cause__ from None
            raise

    def finish_split(self, dataset: Any, split: str) -> Any:
        """Make the dataset that the caller gets for a split. `dataset` is None for a split with no rows."""
        raise NotImplementedError

    def _as_dataset(self, split: Any = "train", *args: Any, **kwargs: Any) -> Any:
        rows = {name: info.num_examples for name, info in self.info.splits.items()}
        if not any(rows.values()) or rows.get(str(split)) == 0:
            return self.finish_split(None, split)
        return self.finish_split(super()._as_dataset(split, *args, **kwargs), split)


_EXTENSIONS_NAME = (
    "ALL_ALLOWED_EXTENSIONS" if hasattr(datasets.load, "ALL_ALLOWED_EXTENSIONS") else "_ALL_ALLOWED_EXTENSIONS"
)
#: What registration replaces: for each purpose, the module and the name that is looked up there at call time.
HOOKS = {
    purpose: (importlib.import_module(f"datasets.{module}"), name)
    for purpose, module, name in [
        ("split", "distributed", "_split_by_node_iterable_dataset"),
        ("interleave", "combine", "_interleave_iterable_datasets"),
        ("concatenate", "combine", "_concatenate_iterable_datasets"),
        ("module", "load", "dataset_module_factory"),
        ("format", "load", "infer_module_for_data_files"),
        ("extensions", "load", _EXTENSIONS_NAME),
    ]
}
STOCK = {purpose: _find(module.__name__.partition(".")[2], name) for purpose, (module, name) in HOOKS.items()}
PACKAGED_MODULES: dict[str, tuple[str, str]] = _find("packaged_modules", "_PACKAGED_DATASETS_MODULES")
#: Tables that must have an entry for every packaged builder.
MODULE_TABLES: list[dict[str, list[str]]] = [
    getattr(datasets.packaged_modules, name)
    for name in ("_MODULE_TO_EXTENSIONS", "_MODULE_TO_METADATA_FILE_NAMES", "_MODULE_TO_METADATA_EXTENSIONS")
    if hasattr(datasets.packaged_modules, name)
]
