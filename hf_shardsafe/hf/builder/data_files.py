"""What the builders of Parquet and JSON Lines share: they stream what they can, and leave the rest to `datasets`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import datasets

from hf_shardsafe import compat
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.tar.layout import Finding
from hf_shardsafe.hf.builder.options import ShardConfig
from hf_shardsafe.hf.builder.selection import is_never_a_shard, is_zip, some_of
from hf_shardsafe.storage.listing import Lister
from hf_shardsafe.storage.shard import Shard

_ONLY_FOR_OTHER_FORMATS = {"ignore_zeros": False, "key_split": None, "parse": True}
_NEVER_DATA = re.compile(r"(README|LICEN[CS]E)(\.\w+)?|_SUCCESS|_(common_)?metadata|.*\.crc", re.IGNORECASE)


class LeftToStock(ShardSafeError):
    """These files or options are for the builder of `datasets` itself. The message says why."""


def _only_in_stock(stock_config: type, our_config: type) -> dict[str, Any]:
    """The options that only the stock builder has, with their defaults."""
    ours = {"features", *(option.name for option in fields(our_config))}
    return {option.name: option.default for option in fields(stock_config) if option.name not in ours}


def lacking_options(given: Mapping[str, Any], stock_config: type, our_config: type) -> list[str]:
    """The options of the stock builder that are set to something that ours cannot do."""
    defaults = _only_in_stock(stock_config, our_config)
    return [name for name, default in defaults.items() if given.get(name) is not None and given[name] != default]


@dataclass(eq=False)
class DataFileConfig(ShardConfig):
    #: Options of the stock builder that the card sets, and we lack.
    lacking: Sequence[str] = ()

    @classmethod
    def like(cls, stock: datasets.BuilderConfig) -> DataFileConfig:
        """The config that `datasets` made of a folder or a card, as one of ours."""
        known = {option.name for option in fields(cls)} - {"batch_size"}  # stock's only sizes its reads
        shared = {name: value for name, value in vars(stock).items() if name in known}
        return cls(**shared, lacking=lacking_options(vars(stock), type(stock), cls))

    def check(self, given: Any) -> None:
        refuse_lacking(self.lacking)
        super().check(given)
        for name, default in _ONLY_FOR_OTHER_FORMATS.items():
            if getattr(self, name) != default:
                raise ShardSafeError(f"{name}= is for tar or TFRecord shards, not for Parquet or JSON Lines.")


def refuse_lacking(names: Sequence[str]) -> None:
    if names:
        raise LeftToStock(f"hf_shardsafe lacks the option {names[0]}=")


def without_stock_options(options: Mapping[str, Any], stock_config: type, our_config: type) -> dict[str, Any]:
    """Raises LeftToStock unless the options that only the stock builder has are at their defaults."""
    refuse_lacking(lacking_options(options, stock_config, our_config))
    only_stock = _only_in_stock(stock_config, our_config)
    return {name: value for name, value in options.items() if name not in only_stock}


def accompanies_data(name: str) -> bool:
    return bool(_NEVER_DATA.fullmatch(name)) or name in compat.NOT_DATA


@dataclass
class DataFileSelection:
    """Takes every listed file, as `datasets` does, but those that accompany data and never hold any."""

    file_names: re.Pattern[str]
    lister: Lister
    findings: list[Finding] = field(default_factory=list)

    def from_patterns(self, files: list[Shard]) -> list[Shard]:
        if any(is_zip(file.url) for file in files):
            raise LeftToStock("hf_shardsafe does not read zip archives")
        if len(files) > 1:
            files = [file for file in files if not accompanies_data(file.name)]
        if not any(self.file_names.search(file.name) for file in files):
            return files
        others = {file.url for file in files if not self.file_names.search(file.name) and is_never_a_shard(file.url)}
        if others:
            message = f"Left out {some_of(sorted(others))}: the names are those of another format."
            self.findings.append(Finding("left_out", message))
        return [file for file in files if file.url not in others]

    def from_folder(self, splits: Mapping[str, Sequence[str]], *, whole_folder: bool) -> dict[str, list[Shard]]:
        return {split: self.from_patterns(self.lister.describe(urls)) for split, urls in splits.items()}
