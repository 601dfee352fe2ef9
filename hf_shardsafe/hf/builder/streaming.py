"""What the builders of all formats share: options, the listing, and streaming."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.distributed import job
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.formats.tar.layout import Finding
from hf_shardsafe.hf import combine
from hf_shardsafe.hf.builder.options import ShardConfig, cache_folder, check_option_names
from hf_shardsafe.hf.builder.selection import ChoosesShards, repeated_shards
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.dataset.streaming import StreamingDataset
from hf_shardsafe.hf.ranks import BorrowedFeatures, announce_features, pooled
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.shard import Shard, StorageConfig

Splits = Mapping[str, Sequence[Shard]]


class StreamingBuilder(compat.Builder):
    """Checks the options, lists the shards of each split, and streams them.

    A subclass gives `selection`, `settled` and `node`. It may set `DATA_FILES`, for callers that give no `data_files`.
    """

    BUILDER_CONFIG_CLASS = ShardConfig
    DATA_FILES: ClassVar[Any] = None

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
        self.storage = storage = _storage_config(cache_dir, download_config, options)
        self._lister = Lister(storage)
        self._selection = self.selection()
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
        self._index = self.config.index_place(given, self.base_path)

    def selection(self) -> ChoosesShards:
        """What tells this format's shards from the other files of a listing."""
        raise NotImplementedError

    def settled(self, splits: Splits) -> Decode:
        """The decoding step, with the features that all splits share."""
        raise NotImplementedError

    def node(self, shards: Sequence[Shard], decode: Decode) -> Node:
        """The pipeline that gives the rows of these shards."""
        raise NotImplementedError

    def check_samples(self, loaded: Iterable[Sequence[Shard]], splits: Splits) -> None:
        """Warn of what a look at the `loaded` lists of shards shows, or refuse them if it is clearly wrong."""

    def decoder_settings(self) -> dict[str, Any]:
        """The fields of `Decode` that the options set."""
        config = self.config
        return {
            "limits": self.storage.limits,
            "skips": config.on_error == "skip",
            "max_error_rate": config.max_error_rate,
            "decode_size": config.decode_size,
            "token_per_repo_id": {self.repo_id: self.storage.token} if self.repo_id else {},
        }

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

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
        return None if features else BorrowedFeatures(load, self.storage.limits.features_seconds)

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
        self.check_samples(loaded.values(), splits)
        streamed = {name: self._streamed(name, shards, decode, borrowed) for name, shards in loaded.items()}
        return datasets.IterableDatasetDict(streamed) if split is None else streamed[str(split)]

    def _streamed(
        self, split: str, shards: Sequence[Shard], decode: Decode, borrowed: BorrowedFeatures | None
    ) -> StreamingDataset:
        spec = DatasetSpec(
            self.node(shards, decode),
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


def version_of(shard: Shard) -> str:
    """Tells apart the contents of a shard. A build is only reused if its rows would name the shard alike."""
    return f"{shard.size} {shard.version}{shard.alias or ''}"


def _as_data_files(splits: Splits) -> Any:
    """The listing as the stock builder wants it, which keeps it from listing again."""
    data_files = compat.DataFilesDict()
    for split, shards in splits.items():
        files = [file for shard in shards for file in shard.files]
        data_files[split] = compat.DataFilesList([file.url for file in files], [(version_of(file),) for file in files])
    return data_files
