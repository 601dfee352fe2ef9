"""WebDataset shards: adjacent tar members that share a key form a record."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator

from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import Batch, CorruptRecord, Format, ParseOptions, Record, RecordRun
from hf_shardsafe.formats.tar.boundary import next_boundary
from hf_shardsafe.formats.tar.bulk import parse_run
from hf_shardsafe.formats.tar.headers import BLOCK, MAGIC, is_header
from hf_shardsafe.formats.tar.reader import SpanReader
from hf_shardsafe.storage.shard import File


class Tar(Format):
    name = "tar"
    suffix = ".tar"
    trailer = bytes(2 * BLOCK)
    parses_joined = True
    file_names = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd|lz4))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)

    def recognises(self, head: bytes) -> bool:
        return is_header(head)

    def encode(self, record: Record) -> Iterator[bytes]:
        for field, data in zip(record.fields, record.payloads, strict=True):
            header = tarfile.TarInfo(f"{record.key}.{field}")
            header.size = len(data)
            yield header.tobuf(tarfile.PAX_FORMAT, "utf-8")
            yield data
            yield bytes(-len(data) % BLOCK)

    def parse_joined(self, data: memoryview, parsing: ParseOptions) -> RecordRun | None:
        return parse_run(data, True, parsing)

    def nests(self, record: Record) -> bool:
        extensions = (field.rpartition(".")[2] for field in record.fields)
        if any(self.file_names.match(f".{extension}") for extension in extensions):
            return True
        return any(payload and payload[MAGIC] == b"ustar" for payload in record.payloads)

    def read(self, file: File, start: int, stop: int | None, parsing: ParseOptions, chunk: int) -> Iterator[Batch]:
        impostor = None if start or self.recognises(file.read(0, BLOCK)) else self.foreign_start(file)
        if impostor is None:
            return SpanReader(file, start, stop, parsing).batches(chunk)
        error = ShardError(impostor, shard=file.shard.url)
        if parsing.skip:
            return iter([[CorruptRecord(0, error)]])
        file.check()
        raise error

    def boundary(self, file: File, offset: int, parsing: ParseOptions) -> int | None:
        return next_boundary(file, offset, parsing)
