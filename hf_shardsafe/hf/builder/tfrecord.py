"""The builder behind `load_dataset("tfrecord", ...)`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.example_rows import DecodeExample
from hf_shardsafe.errors import ShardSafeError
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tfrecord.format import TFRecords

# datasets takes the first builder class that it finds in this module, so the base class is not imported by name.
from hf_shardsafe.hf.builder import base as builder


class TFRecord(builder.ShardBuilder):
    """A `datasets` builder for plain, gzip or zlib TFRecord files. It needs no TensorFlow, and no `register()`.

    Args:
        data_files: Paths, URLs or patterns: one, a list, or a dict of them by split.
        features: The columns to read, and their types. Without it, each feature of an `Example` or
            `SequenceExample` is a list.
        parse: False gives each record as `{"record": bytes}`, for files that hold other messages.
        **options: Any keyword of `datasets.DatasetBuilder`, and the options of `hf_shardsafe.load_dataset`.

    Example:
        >>> builder = hf_shardsafe.TFRecord(data_files="data/train-*.tfrecord")
        >>> dataset = builder.as_streaming_dataset("train")
    """

    FORMAT = TFRecords()

    def decoder(self, **settings: Any) -> Decode:
        if self.config.key_split == "last":
            raise ShardSafeError("key_split is for tar shards. TFRecord records have no keys.")
        return DecodeExample(parse=self.config.parse, **settings)

    def field_names(self, record: Record) -> Iterable[str]:
        return self.resolver.decode.shapes(record, set())
