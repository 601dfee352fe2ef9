"""The builder behind `load_dataset("webdataset", ...)`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from hf_shardsafe import compat
from hf_shardsafe.decode import members
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.tar.format import Tar

# datasets takes the first builder class that it finds in this module, so the base class is not imported by name.
from hf_shardsafe.hf.builder import base as builder


class WebDataset(builder.ShardBuilder):
    """A `datasets` builder for tar shards, in which adjacent members with one key form a record.

    It works without `register()`. A subclass may set `DATA_FILES`, and extend `DECODERS`, which maps a field
    name or a lower-case extension to a function of the member's bytes.

    Args:
        data_files: Paths, URLs or patterns: one, a list, or a dict of them by split.
        features: The fields to read, and their types. Without it, they are inferred from a sample.
        key_split: "first" or "last": the dot of a member's file name at which its key ends.
        **options: Any keyword of `datasets.DatasetBuilder`, and the options of `hf_shardsafe.load_dataset`.

    Example:
        >>> class Tagged(hf_shardsafe.WebDataset):
        ...     DECODERS = {**hf_shardsafe.WebDataset.DECODERS, "tags": lambda data: data.decode().split()}
        >>> dataset = Tagged(data_files="data/train-{000..127}.tar").as_streaming_dataset("train")
    """

    FORMAT = Tar()
    DECODERS: ClassVar[Mapping[str, Callable[[bytes], Any]]] = dict(members.DECODERS)

    def decoder(self, **settings: Any) -> Decode:
        if not self.config.parse:
            raise ShardSafeError(
                "parse=False is for TFRecord files. For the bytes of a tar member, give its field the type "
                'Value("binary") in features=.'
            )
        return DecodeTar(decoders=dict(self.DECODERS), **settings)

    def cache_key(self) -> object:
        added = {name: decode for name, decode in self.DECODERS.items() if members.DECODERS.get(name) is not decode}
        return compat.hash_value(added), sorted(self.DECODERS)
