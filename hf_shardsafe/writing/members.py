"""A row as the members of a tar record, such that reading them gives the row's values back."""

from __future__ import annotations

import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION
from hf_shardsafe.decode.members import DECODERS, content_type, guarded
from hf_shardsafe.decode.tar_rows import column_of
from hf_shardsafe.errors import Once, SchemaError, ShardSafeError, printable
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tar.names import is_note, split_name
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.tables.values import common_shape, feature_of, holds_json_text
from hf_shardsafe.writing.media import extension_of, is_media, media_file

#: In a file name, a dot would end the key, and stock `datasets` passes over what starts with two underscores.
_UNSAFE_IN_KEY = re.compile(r"\.|^_(?=_)")
_LIMITS = Limits()


def _json_form(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=_json_form).encode("utf-8", "backslashreplace")


def _integer(value: Any) -> bytes:
    return b"%d" % operator.index(value)


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):  # a torch tensor, perhaps on a GPU or of a type that numpy lacks
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    return np.asarray(value)


def _npy(value: object) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, _array(value), allow_pickle=False)
    return buffer.getvalue()


def _npz(value: Mapping[str, object]) -> bytes:
    arrays = {name: _array(item) for name, item in value.items()}
    if any(array.dtype.hasobject for array in arrays.values()):
        raise TypeError("npz holds only plain arrays")
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _msgpack(value: object) -> Any:
    import msgpack

    return msgpack.packb(value)


def _cbor(value: object) -> bytes:
    import cbor2

    return cbor2.dumps(value)


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys(("txt", "text", "transcript"), str.encode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _integer),
    **dict.fromkeys(("json", "jsn"), _json),
    **dict.fromkeys(("mp", "msg"), _msgpack),
    "npy": _npy,
    "npz": _npz,
    "cbor": _cbor,
}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gz": partial(gzip.compress, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def _holds_arrays(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if hasattr(value, "__array__"):
            return True
    return bool(getattr(value, "ndim", 0))


def _number_type(feature: Any) -> str | None:
    """The dtype of a feature that is a list or an array of numbers."""
    if getattr(feature, "shape", None):
        return str(feature.dtype)
    element = compat.element_of(feature)
    numeric = isinstance(element, datasets.Value) and element.dtype.startswith(("int", "uint", "float"))
    return element.dtype if numeric else None


def _fits(field: str, value: object) -> bool:
    """Whether a member of this name would give the value back."""
    extension, compressed = content_type(field)
    if compressed and extension_of(field) not in _COMPRESSORS:
        return False
    if isinstance(value, bytes):
        return True
    try:
        _ENCODERS[extension](value)
    except (KeyError, TypeError, ValueError, AttributeError):
        return False
    return True


def _extension_for(value: object, feature: object) -> str:
    if isinstance(value, bytes):
        return "bin"
    if isinstance(value, str) and not (compat.Json and isinstance(feature, compat.Json)):
        return "txt"
    if isinstance(feature, datasets.ClassLabel):
        return "cls"
    return "npy" if _holds_arrays(value) else "json"


class RowEncoder:
    """A column keeps its name if that says how to read it (`jpg`, `left.png`, `json`), and else gets an extension.

    The column's first value decides: `caption` becomes `caption.txt`, and `embedding` becomes `embedding.npy`.
    """

    def __init__(self, features: datasets.Features | None) -> None:
        self._features: dict[str, Any] = dict(features or {})
        self._once = Once()
        #: The field that each column is written as.
        self.fields: dict[str, str] = {}
        #: What each field but media holds, over all rows so far.
        self.shapes: dict[str, Shape] = {}

    def _columns(self, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """A list of pictures or sounds gives a column for each: `images.0`, `images.1` and so on."""
        for column, value in row.items():
            element = compat.element_of(self._features.get(column)) if isinstance(value, list) else None
            if isinstance(value, list) and (isinstance(element, compat.MEDIA) or any(map(is_media, value[:1]))):
                for place, item in enumerate(value):
                    self._features.setdefault(f"{column}.{place}", element)
                    yield f"{column}.{place}", item
            else:
                yield column, value

    def record(self, row: Mapping[str, Any], key: str) -> Record:
        members = {}
        for column, value in self._columns(row):
            if column in ORIGIN_COLUMNS or value is None:
                continue
            try:
                data = self._encode(column, value)
                self._note_shape(self.fields[column], data)
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                member = f" as '{self.fields[column]}'" if column in self.fields else ""
                raise SchemaError(
                    printable(
                        f"Record '{key}': cannot write the column '{column}'{member} ({error}). Give the column values "
                        "of one kind, or end its name with an extension that holds them all, such as .json."
                    )
                ) from error
            members[self.fields[column]] = data
        if not members:
            raise ShardSafeError(printable(f"Record '{key}' has no value, and a tar cannot hold that. Filter it out."))
        fields = tuple(members)
        return Record(self._safe_key(key, fields), fields, list(members.values()), 0, Shard(""))

    def _safe_key(self, key: str, fields: tuple[str, ...]) -> str:
        folder, slash, name = key.rpartition("/")
        safe = folder + slash + _UNSAFE_IN_KEY.sub(lambda match: f"%{ord(match[0]):02X}", name)
        if safe != key:
            self._once.warn("key", f"A tar cannot hold keys such as '{key}', so it is '{safe}'. `join` takes both.")
        if "\0" in safe or is_note(safe, fields) or split_name(f"{safe}.{fields[0]}") != (safe, fields[0]):
            raise ShardSafeError(printable(f"Readers would pass over the key {key!r}. Give the row another __key__."))
        return safe

    def _name(self, column: str, field: str) -> None:
        if not isinstance(column, str) or not column or "/" in column:
            raise ShardSafeError("its name is no part of a file name, so rename it")
        field = column_of(field)
        if field in self.fields.values():
            raise ShardSafeError(f"another column is written as '{field}', so rename one")
        self.fields[column] = field

    def _encode(self, column: str, value: Any) -> bytes:
        feature = self._features.get(column)
        extension, compressed = content_type(self.fields.get(column, column))
        file = None if extension in ("json", "jsn") else media_file(value, feature, extension)
        if file:
            if column not in self.fields:
                named = extension in MEDIA_BY_EXTENSION and _fits(column, file.data)
                self._name(column, column if named else f"{column}.{file.extension}")
            value = file.data
        elif (dtype := _number_type(feature)) and extension not in ("json", "jsn"):
            if isinstance(value, list) and None in value:
                raise ValueError("an array cannot hold None")
            value = np.asarray(value, dtype) if isinstance(value, list) else value
        if column not in self.fields:
            self._name(column, column if _fits(column, value) else f"{column}.{_extension_for(value, feature)}")
        field = self.fields[column]
        extension, compressed = content_type(field)
        if not isinstance(value, bytes):
            if extension not in _ENCODERS:
                raise TypeError(f"it has a value of type {type(value).__name__}")
            value = _ENCODERS[extension](value)
        return _COMPRESSORS[extension_of(field)](value) if compressed else bytes(value)

    def _note_shape(self, field: str, data: bytes) -> None:
        """Reads the member back, which also checks bytes that the caller has encoded."""
        if content_type(field)[0] not in MEDIA_BY_EXTENSION:
            decode = guarded(DECODERS.get(content_type(field)[0]), field, _LIMITS, by_content=False)
            shape = shape_of(decode(data))
            if field not in self.shapes or shape != self.shapes[field]:
                self.shapes[field] = common_shape([self.shapes.get(field), shape])


def card_features(
    fields: Mapping[str, str], shapes: Mapping[str, Shape], given: datasets.Features | None
) -> datasets.Features | None:
    """Features that hold every written row. None if values are of mixed types, and `datasets` has no `Json`."""
    if not compat.Json and any(map(holds_json_text, shapes.values())):
        return None
    features = {}
    for column, field in fields.items():
        feature = (given or {}).get(column)
        if content_type(field)[0] == "raw" and not isinstance(feature, compat.MEDIA):
            features[field] = datasets.Value("binary")  # `datasets` would take it for sound
        elif field not in shapes:
            kind = MEDIA_BY_EXTENSION[content_type(field)[0]]
            # Stored bytes are written as they are, so a `mode` or a `sampling_rate` has to be applied again.
            features[field] = replace(feature, decode=True) if feature and type(feature) is kind else kind()
        else:
            features[field] = feature if isinstance(feature, datasets.ClassLabel) else feature_of(shapes[field])
    return datasets.Features({**features, **dict.fromkeys(ORIGIN_COLUMNS, datasets.Value("string"))})
