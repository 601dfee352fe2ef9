"""The builder that both formats share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from hf_shardsafe.errors import JobError, SchemaError, ShardSafeError, warn
from hf_shardsafe.formats.base import Format, ParseOptions, Record
from hf_shardsafe.formats.tar.layout import Finding, LayoutSurvey
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.builder.features import settle, unmatched_features
from hf_shardsafe.hf.builder.options import ShardConfig, cache_folder, check_option_names
from hf_shardsafe.hf.builder.resolver import SourceResolver
from hf_shardsafe.hf.builder.selection import Selection, repeated_shards
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.hf.ranks import BorrowedFeatures, announce_features, pooled
from hf_shardsafe.index.catalog import Catalog
from hf_shardsafe.index.discovery import IndexInfo
from hf_shardsafe.limits import Limits
from hf_shardsafe.plan.runs import END, WHOLE
from hf_shardsafe.plan.schedule import Schedule, Topology
from hf_shardsafe.reader.context import reading
from hf_shardsafe.sources.indexed_shards import IndexedShards
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

#: Part of the cache key of prepared datasets. Raise it when the same files would give other rows.
ROWS_VERSION = 2
_TABLE_BYTES = 16 << 20
_TABLE_ROWS = 1000
_FIRST_TABLE_ROWS = 8

Splits = Mapping[str, Sequence[Shard]]


class ShardBuilder(compat.Builder):
    """Lists the shards, settles their features, and streams them or builds an Arrow dataset of them.

    A subclass gives `FORMAT` and `decoder`. It may set `DATA_FILES`, for callers that give no `data_files`.
    """

    BUILDER_CONFIG_CLASS = ShardConfig
    DATA_FILES: ClassVar[Any] = None
    FORMAT: ClassVar[Format]

    def __init__(
        self,
        cache_dir: str | None = None,
        *,
        download_config: datasets.DownloadConfig | None = None,
        whole_folder: bool = False,
        **options: Any,
    ) -> None:
        """`whole_folder` says that neither the caller nor a card chose the files."""
        given = {name for name, value in options.items() if value is not None}
        check_option_names([name for name in options if name in given or not self.BUILDER_CONFIGS], type(self))
        storage = _storage_config(cache_dir, download_config, options)
        self._lister = Lister(storage)
        self._selection = Selection(self.FORMAT, self._lister, storage)
        self._whole_folder = whole_folder
        self._listed: dict[str, list[Shard]] | None = None
        self._decode: Decode | None = None
        #: What was warned of so far: files left out, features that match nothing, and so on.
        self.findings: list[Finding] = []

        files = options["data_files"] if "data_files" in given else self.DATA_FILES
        pool = bool(options.get("pool_ranks"))
        if files is not None and (pool or not isinstance(files, compat.DataFilesDict)):
            self._listed = self._list(files, options.get("base_path") or "", pool, storage.limits)
            options["data_files"] = _as_data_files(self._listed)
        self._given_features = compat.normalized(options.get("features"))
        self._card_features = None if "features" in given else (options.get("info") or self._info()).features
        options["storage_options"] = {  # a copy two levels deep, because the stock builder writes its token there
            name: dict(value) if isinstance(value, dict) else value for name, value in storage.storage_options.items()
        }
        super().__init__(cache_dir, **options)

        self.config.check(given)
        storage.shard_cache_bytes = self.config.shard_cache_bytes
        self.resolver = self._make_resolver(storage, self.config.index_place(given, self.base_path))
        self.extend_cache_key(ROWS_VERSION, type(self).__qualname__, self.cache_key())

    def decoder(self, **settings: Any) -> Decode:
        """The step that makes rows of this format's records. `settings` are fields of `Decode`."""
        raise NotImplementedError

    def cache_key(self) -> object:
        """Whatever shapes the rows, besides the files and the options."""
        return None

    def field_names(self, record: Record) -> Iterable[str]:
        """The names that `features=` can use for this record's values."""
        return record.fields

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

    def _make_resolver(self, storage: StorageConfig, index: str) -> SourceResolver:
        config = self.config
        skips = config.on_error == "skip"
        decode = self.decoder(
            limits=storage.limits,
            skips=skips,
            max_error_rate=config.max_error_rate,
            decode_size=config.decode_size,
            token_per_repo_id={self.repo_id: storage.token} if self.repo_id else {},
        )
        if (chosen := config.columns or self._given_features) is not None:
            decode = replace(decode, features=dict.fromkeys(chosen), selection="chosen")
        parsing = ParseOptions(storage.limits, skips, config.ignore_zeros, key_split=config.key_split or "first")
        return SourceResolver(self.FORMAT, storage, self._lister, parsing, decode, index, config.key_split is not None)

    # Which shards each split has

    def _list(self, files: Any, base: str, pool: bool, limits: Limits) -> dict[str, list[Shard]]:
        """The shards that a `data_files` argument names."""
        if isinstance(files, os.PathLike):
            files = os.fspath(files)
        if isinstance(files, Mapping):
            files = {split: list(names) if isinstance(names, list | tuple) else names for split, names in files.items()}
        listed = {
            split: self._selection.from_patterns(self._lister.resolve(patterns, base))
            for split, patterns in compat.sanitize_patterns(files or []).items()
        }
        if not pool:
            return listed
        urls = {split: [file.url for shard in shards for file in shard.files] for split, shards in listed.items()}
        return {split: self._lister.describe(united) for split, united in pooled(urls, limits).items()}

    def _split_generators(self, dl_manager: object) -> list[datasets.SplitGenerator]:
        """An override gives each split's paths, URLs or patterns as `gen_kwargs={"shards": [...]}`."""
        files = self.config.data_files
        if not files:
            raise ShardSafeError("No data files were given. Pass data_files= or data_dir=.")
        if self._listed is None:
            self._listed = self._selection.from_folder(files, whole_folder=self._whole_folder)
        return [datasets.SplitGenerator(split, {"shards": shards}) for split, shards in self._listed.items()]

    def _resolved(self, shards: str | Sequence[Shard] | Sequence[str]) -> list[Shard]:
        names = [shards] if isinstance(shards, str) else shards
        described = [shard for shard in names if isinstance(shard, Shard)]
        if len(described) == len(names):
            return described
        return self._lister.resolve(
            [name.url if isinstance(name, Shard) else name for name in names], self.base_path or ""
        )

    def splits(self) -> dict[str, list[Shard]]:
        splits = {str(one.name): self._resolved(one.gen_kwargs["shards"]) for one in self.split_generators()}
        self._report(self._selection.findings)
        self._report(repeated_shards(split, shards) for split, shards in splits.items())
        return splits

    # Features, and whether the records look as they were meant

    def settled(self, splits: Splits) -> Decode:
        """The decoding step, with the features that all splits share."""
        if self._decode is None:
            records = [] if self._given_features else self.resolver.sampled(list(splits.values()))
            self._decode = self._settle(records)
        return self._decode

    def _settle(self, records: Iterable[Record]) -> Decode:
        return settle(self.resolver.decode, records, self._given_features, self._card_features, self.config.columns)

    def _check_samples(self, loaded: Iterable[Sequence[Shard]], splits: Splits) -> None:
        """Warn of what the samples of the `loaded` lists of shards show, or refuse them if it is clearly wrong."""
        decode = self.settled(splits)
        if self.config.key_split:  # whoever chose a rule has thought about the dots
            decode.once.first("dots")
        fields: set[str] = set()
        for shards in loaded:
            catalog, sample = self.resolver.open(shards)
            survey = LayoutSurvey(catalog.parsing.key_split)
            for record in sample.records:
                survey.add(record)
            records = _about_how_many_records(catalog)
            if not self._dots_are_meant(survey.fields) and (dots := survey.clear_dots(records)):
                raise ShardSafeError(f'{dots} If they belong to the fields, pass key_split="first".')
            for finding in survey.findings(records):
                if finding.kind != "dots" or decode.once.first("dots"):
                    self._report([finding])
            if decode.declared:
                fields |= self._sampled_fields(shards)
        if fields and unmatched_features(decode, fields, complete=False):  # a test split may well lack the labels
            fields.update(*map(self._sampled_fields, splits.values()))
            if unmatched := unmatched_features(decode, fields, complete=False):
                decode.once.first("dots")  # or every record would seem a stray one, for lacking the declared fields
                self._report([unmatched])

    def _dots_are_meant(self, fields: Iterable[str]) -> bool:
        """Whether the user or the card has chosen where keys end, or has named one of these fields."""
        named = self.config.columns or self._given_features or self._card_features or ()
        return bool(self.config.key_split) or any(name in named for name in fields if "." in name)

    def _sampled_fields(self, shards: Sequence[Shard]) -> set[str]:
        catalog, sample = self.resolver.open(shards)
        fields = {name for record in sample.records for name in self.field_names(record)}
        if any(record.key for record in sample.records):  # an index knows a tar's members, but no Example's features
            fields.update(*(entry.coverage for entry in catalog.known.entries.values()))
        return fields

    def _report(self, findings: Iterable[Finding | None]) -> None:
        for finding in findings:
            if finding and finding not in self.findings:
                self.findings.append(finding)
                warn(str(finding))

    def _borrow(self, splits: Splits, split: object, features: datasets.Features | None) -> BorrowedFeatures | None:
        """Offer this rank's features to the others. If it has none, give the means to fetch theirs."""
        load = announce_features(split, features)
        rank, world_size = job.live()
        if world_size > 1 and not any(splits.values()) and not self.config.pool_ranks:
            warn(
                f"Rank {rank} has no files, so it yields nothing while the others take their steps. Pass "
                "pool_ranks=True to unite the ranks' lists, or give all ranks the same data_files and split by record."
            )
        return None if features else BorrowedFeatures(load, self.resolver.storage.limits.features_seconds)

    # Streaming

    def as_streaming_dataset(self, split: str | None = None, base_path: str | None = None) -> Any:
        """One split, several joined with "+", or with no `split` a dict of them all."""
        combine.install()
        splits = self.splits()
        names = list(splits) if str(split) in ("None", "all") else [name.strip() for name in str(split).split("+")]
        if not splits.keys() >= set(names):
            raise ShardSafeError(f"Bad split: {split}. Available splits: {list(splits)}")
        loaded = splits if split is None else {str(split): [shard for name in names for shard in splits[name]]}
        decode = self.settled(splits)
        self.info.features = decode.features or None
        borrowed = self._borrow(splits, split, self.info.features)
        self._check_samples(loaded.values(), splits)
        streamed = {name: self._streamed(name, shards, decode, borrowed) for name, shards in loaded.items()}
        return datasets.IterableDatasetDict(streamed) if split is None else streamed[str(split)]

    def _streamed(
        self, split: str, shards: Sequence[Shard], decode: Decode, borrowed: BorrowedFeatures | None
    ) -> StreamingDataset:
        spec = DatasetSpec(
            self.resolver.node(shards, decode),
            decode.features or None,
            borrowed,
            token_per_repo_id=decode.token_per_repo_id,
            asked_remainder=self.config.remainder,
            batch_size=self.config.batch_size,
            share_scan=self.config.index == "build",
        )
        if self.config.pool_ranks:
            spec = spec.split_again(*job.live())
        return StreamingDataset(spec, self.info, split)

    # Building an Arrow dataset

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """Reads the shards where they lie. If the sample missed a field or a type, all records are looked at."""
        if self.config.decode_size:
            warn("decode_size has no effect here: a built dataset keeps its images encoded. Pass streaming=True.")
        splits = self.splits()
        decode = self.settled(splits)
        self._check_samples(splits.values(), splits)
        key_splits = [self.resolver.open(shards)[0].parsing.key_split for shards in splits.values()]
        self.extend_cache_key(self._versions(splits), key_splits)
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

    def _versions(self, splits: Splits) -> list[str]:
        """Tells apart the contents that the shards have had. A list of links has to be asked for them."""
        shards = [shard for listed in splits.values() for shard in listed]
        unversioned = [shard for shard in shards if shard.size is None]
        with Session() as session:
            probed = session.each(lambda shard: session.probe(shard, self.resolver.storage), unversioned, parallel=True)
            return [_version(shard) for shard in (*shards, *probed)]

    def _generate_tables(self, shards: Sequence[Shard] | Sequence[str]) -> Iterator[tuple[object, pa.Table]]:
        """Tables of about `_TABLE_BYTES` each. With `num_proc`, `shards` is a part of one split."""
        splits, listed = self.splits(), self._resolved(shards)
        decode = replace(self.settled(splits), target="arrow", decode_size=None)
        if not decode.selection:
            decode.once.first("late")  # here a late field leads to a second build, not to a warning
        whole_split = next((split for split in splits.values() if listed and listed[0] in split), listed)
        parsing = replace(self.resolver.open(whole_split)[0].parsing, wanted=decode.wanted())
        catalog = Catalog(listed, self.FORMAT, self.resolver.storage, parsing, IndexInfo("offsets"))
        encoder = Encoder(decode.features)
        with reading() as context:
            records = IndexedShards(catalog, parsing).open(context, WHOLE, 0, END)
            rows = filter(None, decode(context, records, 0))
            size = _FIRST_TABLE_ROWS
            for number in count():
                chunk = list(islice(rows, size))
                # The writer needs one table, even an empty one, to learn that there are no columns.
                if not chunk and (number or decode.features):
                    return
                table = encoder.table(chunk)
                yield compat.table_key(0, number), table
                rows_that_fit = _TABLE_BYTES * len(chunk) // max(table.nbytes, 1)
                size = max(1, min(_TABLE_ROWS, 4 * size, rows_that_fit))

    def as_dataset(self, split: Any = None, *args: Any, **kwargs: Any) -> Any:
        if borrowed := self._borrow(self.splits(), split, self.info.features):
            with suppress(JobError):  # under main_process_first, the others may be waiting for this rank
                self.info.features = borrowed.fetch() or self.info.features
        return super().as_dataset(split, *args, **kwargs)

    def finish_split(self, dataset: datasets.Dataset | None, split: str) -> datasets.Dataset:
        if dataset is None:
            return datasets.Dataset(self.info.features.arrow_schema.empty_table(), info=self.info.copy(), split=split)
        rank, world_size = job.live()
        if not self.config.pool_ranks or world_size == 1:
            return dataset
        schedule = Schedule(len(dataset), Topology(world_size, remainder=self.config.remainder or "pad"))
        rows = [row for read in schedule.reads(rank, 0) for row in range(read.start, read.stop)]
        return dataset.select(rows, keep_in_memory=True)


def _storage_config(
    cache_dir: str | None, download_config: datasets.DownloadConfig | None, options: Mapping[str, Any]
) -> StorageConfig:
    """The builder's own keywords overrule its `download_config`."""
    token = options.get("token")
    if token is None:
        token = getattr(download_config, "token", None)
    storage_options = {**getattr(download_config, "storage_options", {}), **(options.get("storage_options") or {})}
    limits = Limits.from_option(options.get("limits"))
    return StorageConfig(token, storage_options, datasets.config.HF_ENDPOINT, limits, cache_folder(cache_dir))


def _version(shard: Shard) -> str:
    """A build is only reused if its rows would name the shard alike."""
    return f"{shard.size} {shard.version}{shard.alias or ''}"


def _as_data_files(splits: Splits) -> Any:
    """The listing as the stock builder wants it, which keeps it from listing again."""
    data_files = compat.DataFilesDict()
    for split, shards in splits.items():
        files = [file for shard in shards for file in shard.files]
        data_files[split] = compat.DataFilesList([file.url for file in files], [(_version(file),) for file in files])
    return data_files


def _about_how_many_records(catalog: Catalog) -> int:
    """Going by the size of the first records. 0 if the sample does not tell."""
    return catalog.typical_size * len(catalog.shards) // catalog.record_bytes if catalog.record_bytes else 0
