"""The builder behind `load_dataset("tfrecord", ...)`."""

from __future__ import annotations

from typing import Any

from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.example_rows import DecodeExample
from hf_shardsafe.formats.tfrecord.format import TFRecords
from hf_shardsafe.hf.builder import base as builder


class TFRecord(builder.ShardBuilder):
    """Plain, gzip or zlib files of `Example` or `SequenceExample` records."""

    FORMAT = TFRecords()

    def decoder(self, **settings: Any) -> Decode:
        return DecodeExample(**settings)
