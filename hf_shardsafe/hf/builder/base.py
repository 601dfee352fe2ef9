"""The builder that both formats share."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any, ClassVar

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tables import Encoder
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import JobError, MissingFileError, SchemaError, ShardSafeError, redact, warn
from hf_shardsafe.formats.base import Format, ParseOptions
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.builder.options import ShardConfig, cache_folder
from hf_shardsafe.hf.builder.resolver import SourceResolver
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.hf.ranks import BorrowedFeatures, announce_features, pooled
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.index.sidecars import is_sidecar
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.indexed_shards import IndexedShards
from hf_shardsafe.pipeline.node import END, WHOLE
from hf_shardsafe.plan.schedule import Schedule, Topology
from hf_shardsafe.reader.context import reading
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

#: Part of the cache key of prepared datasets. Raise it when the same files would give other rows.
ROWS_VERSION = 1
_TABLE_BYTES = 16 << 20
_TABLE_ROWS = 1000


def _without_sidecars(shards: list[Shard]) -> list[Shard]:
    kept = [shard for shard in shards if not is_sidecar(shard.url)]
    if shards and not kept:
        raise MissingFileError(f"data_files names no shard, only files such as '{redact(shards[0].url)}'.")
    return kept


class ShardBuilder(compat.Builder):
    """A subclass may set `DATA_FILES`, which is used where the caller gives no `data_files`."""

    BUILDER_CONFIG_CLASS = ShardConfig
    DATA_FILES: ClassVar[Any] = None
    FORMAT: ClassVar[Format]

    def __init__(self, cache_dir: Any = None, *, download_config: Any = None, **options: Any) -> None:
        given = {name for name, value in options.items() if value is not None}
        limits = Limits.from_option(options.get("limits"))
        token = options.get("token") if "token" in given else getattr(download_config, "token", None)
        stored = {**getattr(download_config, "storage_options", {}), **(options.get("storage_options") or {})}
        storage = StorageConfig(token, stored, datasets.config.HF_ENDPOINT, limits, cache_folder(cache_dir))
        self._lister = Lister(storage)
        self._listed: dict[str, list[Shard]] = {}
        files = options["data_files"] if "data_files" in given else self.DATA_FILES
        if files is not None and (not isinstance(files, compat.DataFilesDict) or options.get("pool_ranks")):
            options["data_files"] = self._list(files, options.get("base_path") or "", options.get("pool_ranks"), limits)
        self._given_features = compat.normalized(options.get("features"))
        self._card_features = (options.get("info") or self._info()).features if "features" not in given else None
        super().__init__(cache_dir, **{**options, "storage_options": dict(stored)})  # it writes the token into these
        config = self.config
        config.check(given)
        storage.shard_cache_bytes = config.shard_cache_bytes
        skips = config.on_error == "skip"
        decode = self.decoder(
            limits=limits,
            skips=skips,
            max_error_rate=config.max_error_rate,
            token_per_repo_id={self.repo_id: token} if self.repo_id else {},
        )
        if (chosen := config.columns or self._given_features) is not None:
            decode = replace(decode, features=dict.fromkeys(chosen), selection="chosen")
        parsing = ParseOptions(limits, skips, config.ignore_zeros)
        index = config.index_place(given, self.base_path)
        self.resolver = SourceResolver(self.FORMAT, storage, self._lister, parsing, decode, index)
        self._decode: Decode | None = None
        self.extend_cache_key(ROWS_VERSION, type(self).__qualname__, self.cache_key())

    def decoder(self, **settings: Any) -> Decode:
        raise NotImplementedError

    def cache_key(self) -> object:
        """Whatever else shapes the rows."""
        return None

    def _list(self, files: Any, base: str, pool: bool | None, limits: Limits) -> Any:
        if isinstance(files, os.PathLike):
            files = os.fspath(files)
        if isinstance(files, Mapping):
            files = {split: list(names) if isinstance(names, list | tuple) else names for split, names in files.items()}
        listed: dict[str, list[Shard]] = {
            split: _without_sidecars(self._lister.resolve(patterns, base))
            for split, patterns in compat.sanitize_patterns(files or []).items()
        }
        if pool:
            united = pooled({split: [shard.url for shard in shards] for split, shards in listed.items()}, limits)
            listed = {split: self._lister.describe(urls) for split, urls in united.items()}
        self._listed = listed
        return compat.DataFilesDict(
            {
                split: compat.DataFilesList([s.url for s in shards], [(f"{s.size} {s.version}",) for s in shards])
                for split, shards in listed.items()
            }
        )

    def _info(self) -> Any:
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager: Any) -> list[Any]:
        """An override gives each split's paths, URLs or patterns as `gen_kwargs={"shards": [...]}`."""
        if not self.config.data_files:
            raise ShardSafeError("No data files were given. Pass data_files= or data_dir=.")
        for split, urls in self.config.data_files.items():
            if split not in self._listed:  # a folder's or a card's files, of which only some are shards
                named = [url for url in urls if self.FORMAT.file_names.search(url) or url.endswith(".zip")]
                self._listed[split] = _without_sidecars(self._lister.describe(named or urls))
        return [datasets.SplitGenerator(split, {"shards": shards}) for split, shards in self._listed.items()]

    def _resolved(self, shards: Sequence[Any]) -> list[Shard]:
        if all(isinstance(shard, Shard) for shard in shards):
            return list(shards)
        return self._lister.resolve([shards] if isinstance(shards, str) else shards, self.base_path or "")

    def splits(self) -> dict[str, list[Shard]]:
        return {str(one.name): self._resolved(one.gen_kwargs["shards"]) for one in self.split_generators()}

    def _settle(self, records: Any) -> Decode:
        return self.resolver.settle(records, self._given_features, self._card_features, self.config.columns)

    def settled(self, splits: Mapping[str, Sequence[Shard]]) -> Decode:
        if self._decode is None:
            self._decode = self._settle([] if self._given_features else self.resolver.sampled(list(splits.values())))
        return self._decode

    def _borrow(self, splits: Mapping[str, Sequence[Shard]], split: object, features: Any) -> BorrowedFeatures | None:
        load = announce_features(split, features)
        rank, world_size = job.live()
        if world_size > 1 and not any(splits.values()) and not self.config.pool_ranks:
            warn(
                f"Rank {rank} has no files, so it yields nothing while the others take their steps. Pass "
                "pool_ranks=True to unite the ranks' lists, or give all ranks the same data_files and split by record."
            )
        return None if features else BorrowedFeatures(load, self.resolver.storage.limits.features_seconds)

    def as_streaming_dataset(self, split: Any = None, base_path: str | None = None) -> Any:
        combine.install()
        config, splits = self.config, self.splits()
        names = list(splits) if str(split) in ("None", "all") else [name.strip() for name in str(split).split("+")]
        if not splits.keys() >= set(names):
            raise ShardSafeError(f"Bad split: {split}. Available splits: {list(splits)}")
        decode = self.settled(splits)
        self.info.features = features = decode.features or None
        borrowed = self._borrow(splits, split, features)

        def streamed(shards: Sequence[Shard], name: Any) -> StreamingDataset:
            spec = DatasetSpec(
                self.resolver.node(shards, decode), features, borrowed, token_per_repo_id=decode.token_per_repo_id
            )
            shared = config.index == "build"
            spec = replace(spec, asked_remainder=config.remainder, batch_size=config.batch_size, share_scan=shared)
            return StreamingDataset(spec.split_again(*job.live()) if config.pool_ranks else spec, self.info, name)

        if split is None:
            return datasets.IterableDatasetDict({name: streamed(splits[name], name) for name in names})
        return streamed([shard for name in names for shard in splits[name]], str(split))

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """Reads the shards where they lie. If the sample missed a field or a type, all records are looked at."""
        splits = self.splits()
        with Session() as session:
            shards = [shard for listed in splits.values() for shard in listed]
            unversioned = [shard for shard in shards if shard.size is None]
            probed = session.each(lambda shard: session.probe(shard, self.resolver.storage), unversioned, parallel=True)
            self.extend_cache_key([f"{shard.size} {shard.version}" for shard in (*shards, *probed)])
        decode = self.settled(splits)
        try:
            self.info.features = decode.features or datasets.Features()
            super().download_and_prepare(*args, **kwargs)
        except SchemaError:
            if decode.declared:
                raise
            self._card_features = None
            self._decode = self._settle(self.resolver.everything(list(splits.values())))
            self.info.features = self._decode.features
            super().download_and_prepare(*args, **kwargs)

    def _generate_tables(self, shards: Sequence[Any]) -> Iterator[tuple[Any, pa.Table]]:
        splits = self.splits()
        decode = replace(self.settled(splits), target="arrow")
        shards, encoder = self._resolved(list(shards)), Encoder(decode.features)
        owner = next((listed for listed in splits.values() if shards and shards[0] in listed), shards)
        parsing = replace(self.resolver.open(owner)[0].parsing, wanted=decode.wanted())
        source = IndexedShards(
            Catalog(shards, self.FORMAT, self.resolver.storage, parsing, IndexInfo("offsets")), parsing
        )
        if not decode.selection:
            decode.once.first("late")  # here a late field leads to a second build, not to a warning
        with reading() as context:
            rows, size = filter(None, decode(context, source.open(context, WHOLE, 0, END), 0)), 8
            for number in count():
                # The writer needs one table, even an empty one, to learn that there are no columns.
                if not (chunk := list(islice(rows, size))) and (number or decode.features):
                    return
                yield compat.table_key(0, number), (table := encoder.table(chunk))
                size = max(1, min(_TABLE_ROWS, 4 * size, _TABLE_BYTES * len(chunk) // max(table.nbytes, 1)))

    def as_dataset(self, split: Any = None, *args: Any, **kwargs: Any) -> Any:
        if borrowed := self._borrow(self.splits(), split, self.info.features):
            with suppress(JobError):  # under main_process_first, the others may be waiting for this rank
                self.info.features = borrowed.fetch() or self.info.features
        return super().as_dataset(split, *args, **kwargs)

    def finish_split(self, dataset: Any, split: str) -> Any:
        if dataset is None:
            return datasets.Dataset(self.info.features.arrow_schema.empty_table(), info=self.info.copy(), split=split)
        rank, world_size = job.live()
        if not self.config.pool_ranks or world_size == 1:
            return dataset
        reads = Schedule(len(dataset), Topology(world_size, remainder=self.config.remainder or "pad")).reads(rank, 0)
        return dataset.select([row for read in reads for row in range(read.start, read.stop)], keep_in_memory=True)
