"""SPDL as a reader of records. It stands apart from the other peers, whose imports take minutes under valgrind."""

from collections.abc import Iterator

import orjson
import spdl.io

ENCODED = {"cls": int, "json": orjson.loads, "txt": bytes.decode, "jpg": bytes}


def read(files, decoders: dict | None = ENCODED) -> Iterator[dict]:
    """SPDL's C++ parser under a bare grouping loop. Without `decoders`, every member stays bytes."""
    for path in files:
        with open(path, "rb") as file:
            row = {"__key__": None}
            for name, data in spdl.io.iter_tarfile(file):
                key, _, field = name.partition(".")
                if key != row["__key__"]:
                    if len(row) > 1:
                        yield row
                    row = {"__key__": key}
                row[field] = decoders[field](data) if decoders else data
            yield row
