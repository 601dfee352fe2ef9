"""The builder behind `hf_shardsafe.load_dataset("json", ..., streaming=True)`."""

from __future__ import annotations

import re
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import datasets
import orjson
import pyarrow as pa
import pyarrow.json

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode
from hf_shardsafe.decode.json_rows import DecodeJson, object_in
from hf_shardsafe.errors import ShardError, ShardSafeError, printable, redact
from hf_shardsafe.formats.base import CHUNK_BYTES, AlikeRecords, Batch, Record
from hf_shardsafe.formats.json_lines import JsonLines
from hf_shardsafe.hf.builder import base as builder
from hf_shardsafe.hf.builder.data_files import DataFileConfig, DataFileSelection, LeftToStock, without_stock_options
from hf_shardsafe.hf.builder.selection import ChoosesShards
from hf_shardsafe.hf.builder.streaming import Splits
from hf_shardsafe.reader.line_numbers import LineNumbers
from hf_shardsafe.storage.session import Session
from hf_shardsafe.storage.shard import Shard, StorageConfig

_HEAD_BYTES = 16 << 10
_LONG_INTEGER = re.compile(rb"[:,\[] ?(-?\d{19,}) ?(?=[,\]}])")
_FILES_LOOKED_AT = 4
_LOCAL_FILES_LOOKED_AT = 256
#: `datasets` infers the features from this much of the first file. Every rank fetches it, so of remote files we take
#: no more than a small part of their size.
_STOCK_SAMPLE_BYTES = 10 << 20
_REMOTE_SAMPLE_PART = 512
_SMALLEST_SAMPLE_BYTES = 48 << 10


class JsonLinesBuilder(builder.ShardBuilder):
    """Streams JSON Lines files. Building an Arrow dataset of them is left to `datasets`."""

    BUILDER_CONFIG_CLASS = DataFileConfig
    FORMAT = JsonLines()

    def __init__(self, cache_dir: str | None = None, **options: Any) -> None:
        super().__init__(cache_dir, **without_stock_options(options, compat.JsonConfig, DataFileConfig))

    def selection(self) -> ChoosesShards:
        return DataFileSelection(self.FORMAT.file_names, self._lister)

    def decoder(self, **settings: Any) -> Decode:
        return DecodeJson(line_number=LineNumbers(self.storage), **settings)

    def field_names(self, record: Record) -> Iterable[str]:
        return self.resolver.decode.shapes(record, set())

    def check_samples(self, loaded: Iterable[Sequence[Shard]], splits: Splits) -> None:
        """Lines have no members, so no layout can be wrong."""

    def settled(self, splits: Splits) -> Decode:
        if self._decode is None:
            heads = [head for shards in splits.values() for head in refuse_documents(self.storage, shards)]
            decode = cast(DecodeJson, self._with_features(splits))
            self._decode = replace(decode, has_long_integers=any(map(_has_long_integer, heads)))
        return self._decode

    def _with_features(self, splits: Splits) -> Decode:
        decode, given, card = self.resolver.decode, self._given_features, self._card_features
        inferred = datasets.Features() if given else self._inferred(splits)
        features = given or card or inferred
        if (columns := self.config.columns) is not None and features:
            if missing := [column for column in columns if column not in features]:
                cause = f"columns= names {missing}, but the fields found are {list(features)}."
                raise ShardSafeError(printable(f"{cause} For a field that comes late, give its type in features=."))
            features = datasets.Features({name: features[name] for name in columns})
        declared = frozenset(name for name in features if features[name] != inferred.get(name))
        decode = replace(decode, features=features, declared=declared)
        return replace(decode, selection="card") if card and card != inferred and not decode.selection else decode

    def _inferred(self, splits: Splits) -> datasets.Features:
        """The features that `datasets` would find, or where it fails on the sample, the narrowest that hold it."""
        records = self.resolver.sampled(list(splits.values()))
        if not records:
            return datasets.Features()
        listed_bytes = sum(shard.size or 0 for shards in splits.values() for shard in shards)
        remote_bytes = min(max(listed_bytes // _REMOTE_SAMPLE_PART, _SMALLEST_SAMPLE_BYTES), _STOCK_SAMPLE_BYTES)
        shard = records[0].shard
        leading = list(self._leading_batches(shard, _STOCK_SAMPLE_BYTES if shard.is_local else remote_bytes))
        lines = [line for batch in leading for line in cast(AlikeRecords, batch).columns[0]]
        if features := _plain_features(b"".join(lines)):
            return features
        features = compat.features_of_json_lines(b"".join(line for line in lines if self._is_object(line)))
        if features is compat.AGENT_TRACES:
            raise LeftToStock("datasets makes one row of each file of these agent traces")
        return features or self.resolver.decode.infer(chain(*leading, records))

    def _leading_batches(self, shard: Shard, size: int) -> Iterator[Batch]:
        """The records that begin within a file's first bytes, up to any damage, which is for their reader to report."""
        parsing = replace(self.resolver.parsing, skip=False)
        with Session() as session, self.FORMAT.opened(session.open(shard, self.storage)) as file, suppress(ShardError):
            for batch in self.FORMAT.read(file, 0, None, parsing, min(size // 4, CHUNK_BYTES)):
                if batch[-1].offset > size:
                    yield batch[: bisect_right(batch, size, key=lambda record: record.offset)]
                    return
                yield batch

    def _is_object(self, line: bytes) -> bool:
        try:
            return isinstance(orjson.loads(line), dict)
        except ValueError:
            with suppress(ShardError):
                return bool(object_in(line, self.storage.limits))
            return False


def _plain_features(data: bytes) -> datasets.Features | None:
    """A fast path for lines whose features `datasets` simply takes from Arrow: sound ones with no nested objects."""
    try:
        schema = pyarrow.json.read_json(pa.BufferReader(data), pyarrow.json.ReadOptions(False, len(data) + 1)).schema
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    features = datasets.Features.from_arrow_schema(schema)
    has_objects = any("struct<" in str(kind) for kind in schema.types)
    return None if has_objects or compat.marks_agent_traces(features) else features


def refuse_documents(storage: StorageConfig, shards: Sequence[Shard]) -> list[bytes]:
    """Looks at the start of some files, and returns what it saw. Raises LeftToStock for JSON that is not in lines."""
    is_local = all(shard.is_local for shard in shards)
    count = min(_LOCAL_FILES_LOOKED_AT if is_local else _FILES_LOOKED_AT, len(shards))
    chosen = [shards[turn * (len(shards) - 1) // max(count - 1, 1)] for turn in range(count)]
    with Session() as session:

        def look(shard: Shard) -> bytes:
            with JsonLines().opened(session.open(shard, storage, stop=_HEAD_BYTES)) as file:
                head = file.read(0, _HEAD_BYTES)
            if _is_document(head):
                raise LeftToStock(printable(f"{redact(shard.url)} does not hold one JSON object on each line"))
            return head

        return list(session.each(look, chosen, parallel=not is_local))


def _has_long_integer(head: bytes) -> bool:
    return any(len(digits) > 21 or not -(2**63) <= int(digits) < 2**64 for digits in _LONG_INTEGER.findall(head))


def _is_document(head: bytes) -> bool:
    """Whether a file that begins so is an array, or has objects that span lines or share one."""
    head = head.removeprefix(BOM_UTF8).lstrip()
    if not head.startswith((b"{", b"[")) or b"\0" in head[:2]:
        return False
    lines = head.split(b"\n")
    if len(lines) == 1:  # it is long, or the file is truncated, which is for its reader to report
        return head.startswith(b"[") or b"}\r{" in head
    if len(head) >= _HEAD_BYTES // 2:
        lines.pop()  # it is unfinished
    starts_rows = (line.startswith(b"{") and line.rstrip().endswith(b"}") and b"}\r{" not in line for line in lines)
    return head.startswith(b"[") or lines[0].strip() == b"{" or not any(starts_rows)
