"""The builder behind `load_dataset("webdataset", ...)`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from hf_shardsafe import compat
from hf_shardsafe.decode import members
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.hf.builder import base as builder


class WebDataset(builder.ShardBuilder):
    """Tar shards in which adjacent members with one key form a record.

    A subclass may set `DATA_FILES`, and extend `DECODERS`, which maps a field name or a lower-case
    extension to a function of the member's bytes.
    """

    FORMAT = Tar()
    DECODERS: ClassVar[Mapping[str, Callable[[bytes], Any]]] = dict(members.DECODERS)

    def decoder(self, **settings: Any) -> Decode:
        return DecodeTar(decoders=dict(self.DECODERS), **settings)

    def cache_key(self) -> object:
        added = {name: decode for name, decode in self.DECODERS.items() if members.DECODERS.get(name) is not decode}
        return compat.hash_value(added), sorted(self.DECODERS)
