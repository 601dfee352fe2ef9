"""The builder behind `load_dataset("tfrecord", ...)`."""

from __future__ import annotations

from typing import Any

from hf_shardsafe.adapter import builder
from hf_shardsafe.adapter.decode import Decode
from hf_shardsafe.adapter.example_rows import DecodeExample
from hf_shardsafe.formats.tfrecord import TFRecords


class TFRecord(builder.ShardBuilder):
    """Plain, gzip or zlib files of `Example` or `SequenceExample` records."""

    FORMAT = TFRecords()

    def decoder(self, **settings: Any) -> Decode:
        return DecodeExample(**settings)
