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
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import datasets
import numpy as np

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.decode.base import ORIGIN_COLUMNS
from hf_shardsafe.decode.inference import Shape, merge, shape_of
from hf_shardsafe.decode.members import DECODERS, content_type, guarded
from hf_shardsafe.decode.tar_rows import column_of
from hf_shardsafe.errors import Once, SchemaError, ShardSafeError, printable, raise_if_machine_fault, warn
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.compression import detect
from hf_shardsafe.formats.tar.names import is_note, split_name
from hf_shardsafe.limits import Limits
from hf_shardsafe.storage.shard import Shard
from hf_shardsafe.tables.values import common_shape, feature_of, holds_json_text
from hf_shardsafe.writing.media import (
    FORMAT_OF,
    extension_of,
    is_media,
    kind_of,
    media_file,
    same_format,
    usual_spelling,
)

#: A dot in a file's name would end the key. Readers pass over names and top folders that begin with two underscores.
_UNSAFE_IN_KEY = re.compile(r"\.(?=[^/]*\Z)|(?<![^/])_(?=_[^/]*\Z)|\A_(?=_[^/]*__/)")
_ONE_KIND = "Give the column values of one kind, or end its name with an extension that holds them all, such as .json."
_LONG_NUMBER = re.compile(r"\d{19}")
_LIMITS = Limits()


def _json_form(value: Any) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def _check_integer(digits: str) -> None:
    if not -(2**63) <= int(digits) < 2**64:
        raise OverflowError(f"{digits[:50]} has more than 64 bits, so `datasets` could not load the output")


def _json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, default=_json_form)
    if _LONG_NUMBER.search(text):
        json.loads(text, parse_int=_check_integer)
    return text.encode("utf-8", "backslashreplace")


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


def _fits(column: str, value: object) -> bool:
    """Whether a member of the column's own name would give the value back."""
    if content_type(column)[1] and extension_of(column) not in _COMPRESSORS:
        return False
    try:
        _encoded(value, column)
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


def _encoded(value: object, name: str) -> bytes:
    if isinstance(value, bytes):
        return value
    encode = _ENCODERS.get(content_type(name)[0])
    if encode is None:
        raise TypeError(f"it has a value of type {type(value).__name__}")
    return encode(value)


def _compressed(name: str, data: bytes) -> bytes:
    """The bytes as the member `name` stores them. A file that is compressed already stays as it is."""
    is_due = content_type(name)[1] and detect(data) in (None, "zlib")  # plain text may begin as zlib does
    return _COMPRESSORS[extension_of(name)](data) if is_due else data


def _is_file(name: str, feature: Feature) -> bool:
    return isinstance(feature, compat.MEDIA) or extension_of(name) in FORMAT_OF


def leaves_the_folder(key: str) -> bool:
    """Whether a program that unpacks the record's members could put them outside the folder that it was given."""
    return key.startswith("/") or ".." in key.split("/")[:-1]


@dataclass
class Layout:
    """The members that rows have been written as. Each dict is by field, such as `caption.txt`."""

    columns: dict[str, str] = field(default_factory=dict)
    #: What the values of each field but media hold.
    shapes: dict[str, Shape] = field(default_factory=dict)
    #: The features that values do not show: those of media and of class labels.
    declared: dict[str, Feature] = field(default_factory=dict)

    def fields_of(self, column: str) -> list[str]:
        return [name for name, its_column in self.columns.items() if its_column == column]

    def add(self, name: str, column: str, feature: Feature) -> None:
        """Note that a column is written as the field `name`. Only media in several formats may have several fields."""
        if name not in self.columns:
            if not isinstance(column, str) or not column or "/" in column:
                raise SchemaError("its name is no part of a file name, so rename it")
            for sibling in self.fields_of(column):
                if not (_is_file(name, feature) and _is_file(sibling, self.declared.get(sibling))):
                    raise SchemaError(f"it is written as '{sibling}'")
            # Other readers put the names of fields in lower case.
            if namesake := next((other for other in self.columns if other.lower() == name.lower()), None):
                raise SchemaError(f"another column is written as '{namesake}', so rename one")
        if self.columns.setdefault(name, column) != column:
            raise SchemaError(f"another column is written as '{name}', so rename one")
        if feature is not None and self.declared.setdefault(name, feature) != feature:
            raise SchemaError(f"it is both {self.declared[name]} and {feature}, so cast it to one")

    def update(self, other: Layout) -> None:
        """Take in what another rank or split has written."""
        self.shapes = merge(self.shapes, other.shapes)
        for name, column in other.columns.items():
            try:
                self.add(name, column, other.declared.get(name))
            except SchemaError as error:
                cause = f"One rank or split writes the column '{column}' as '{name}', but in another {error}."
                raise SchemaError(printable(f"{cause} {_ONE_KIND}")) from None

    def to_json(self) -> dict[str, Any]:
        return {"columns": self.columns, "shapes": self.shapes, "declared": datasets.Features(self.declared).to_dict()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Layout:
        return cls(saved["columns"], saved["shapes"], dict(datasets.Features.from_dict(saved["declared"])))

    def mention_formats(self) -> None:
        """Warn of each column of media that will not be read back as one column of the expected name."""
        for column in dict.fromkeys(self.columns.values()):
            names = self.fields_of(column)
            if len(names) > 1 or not names[0].lower().startswith(column.lower()):
                warn(f"The column '{column}' is read back as {names}, since each file is named for its format.")

    def features(self) -> datasets.Features | None:
        """Features that hold every written row. None if values are of mixed types, and `datasets` has no `Json`."""
        if not compat.Json and any(map(holds_json_text, self.shapes.values())):
            return None
        features = {name: self.declared.get(name) or feature_of(self.shapes[name]) for name in self.columns}
        return datasets.Features({**features, **dict.fromkeys(ORIGIN_COLUMNS, datasets.Value("string"))})


def _flattened(column: str, value: Any, feature: Feature) -> Iterator[tuple[str, Any, Feature]]:
    """A list or a dict that holds media gives a column for each item, such as `images.0` or `pair.left`."""
    if isinstance(value, list) and (holds_media(feature) or any(map(is_media, value[:1]))):
        for place, item in enumerate(value):
            yield from _flattened(f"{column}.{place}", item, compat.element_of(feature))
    elif isinstance(value, dict) and not isinstance(feature, compat.MEDIA) and holds_media(feature):
        for key, item in value.items():
            # Before datasets 4, a Sequence of a dict gave a dict of lists.
            inner = feature.get(key) if isinstance(feature, dict) else compat.list_of(feature.feature.get(key))
            yield from _flattened(f"{column}.{key}", item, inner)
    elif value is not None:
        yield column, value, feature


def holds_media(feature: Feature) -> bool:
    if isinstance(feature, dict):
        return any(map(holds_media, feature.values()))
    inner = compat.element_of(feature) or getattr(feature, "feature", None)
    return isinstance(feature, compat.MEDIA) if inner is None else holds_media(inner)


def _media_field(column: str, extension: str) -> str:
    """For a PNG, the columns `png` and `jpg` give `png`, and `image` gives `image.png`."""
    own, compressed = content_type(column)
    if same_format(own, extension) and (not compressed or extension_of(column) in _COMPRESSORS):
        return column
    stem = column[: -len(own)] if own in FORMAT_OF and not compressed else f"{column}."
    return stem + usual_spelling(extension)


def _fix(error: Exception) -> str:
    """What to do about a value that cannot be written."""
    if isinstance(error, OverflowError):
        return "Give such numbers as text."
    if isinstance(error, UnicodeError):
        return "Save the text as UTF-8."
    return "Mend it, or leave it out." if isinstance(error, json.JSONDecodeError | RuntimeError) else _ONE_KIND


class RowEncoder:
    """A column keeps its name if that says how to read it (`jpg`, `left.png`, `json`), and else gets an extension.

    The column's first value decides: `caption` becomes `caption.txt`, and `embedding` becomes `embedding.npy`.
    Only media goes by each value, since a file must have the extension of its format.
    """

    def __init__(self, features: datasets.Features | None) -> None:
        self._features: dict[str, Feature] = dict(features or {})
        self._once = Once()
        self._first_fields: dict[str, str] = {}
        self.layout = Layout()

    def record(self, row: Mapping[str, Any], key: str) -> Record:
        members = {}
        for name, whole in row.items():
            if name in ORIGIN_COLUMNS:
                continue
            for column, value, feature in _flattened(name, whole, self._features.get(name)):
                try:
                    member, data = self._member(column, value, feature)
                except (TypeError, ValueError, AttributeError, KeyError, RuntimeError, OverflowError) as error:
                    raise_if_machine_fault(error)
                    known = self._first_fields.get(column, column)
                    place = f"the column '{column}'" + f" as '{known}'" * (known != column)
                    cause = f"Record '{key}': cannot write {place} ({error}). {_fix(error)}"
                    raise SchemaError(printable(cause)) from error
                members[member] = _compressed(member, data)
        if not members:
            raise ShardSafeError(printable(f"Record '{key}' has no value, and a tar cannot hold that. Filter it out."))
        fields = tuple(members)
        return Record(self._safe_key(key, fields), fields, list(members.values()), 0, Shard(""))

    def _safe_key(self, key: str, fields: tuple[str, ...]) -> str:
        if leaves_the_folder(key):
            raise ShardSafeError(
                printable(
                    f"The key '{key}' begins with / or holds ../, so its files would be unpacked outside the folder. "
                    "Give the row a __key__ that is a plain relative path."
                )
            )
        safe = _UNSAFE_IN_KEY.sub(lambda match: f"%{ord(match[0]):02X}", key)
        if safe != key:
            self._once.warn("key", f"A tar cannot hold keys such as '{key}', so it is '{safe}'. `join` takes both.")
        if "\0" in safe or is_note(safe, fields) or split_name(f"{safe}.{fields[0]}") != (safe, fields[0]):
            raise ShardSafeError(printable(f"Readers would pass over the key {key!r}. Give the row another __key__."))
        return safe

    def _member(self, column: str, value: Any, feature: Feature) -> tuple[str, bytes]:
        """The field that holds the value, and its bytes. They are only compressed if they were given so."""
        name = self._first_fields.get(column)
        extension = content_type(name or column)[0]
        is_json = extension in ("json", "jsn")
        if not is_json and (file := media_file(value, feature, extension)):
            name, data = _media_field(column, file.extension), file.data
            # Stored bytes are written as they are, so the card must repeat a `mode` or a `sampling_rate`.
            declared = replace(feature, decode=True) if isinstance(feature, compat.MEDIA) else file.kind and file.kind()
        elif extension in FORMAT_OF:
            raise TypeError(
                f"a value of type {type(value).__name__} is no such file. Give its bytes, a PIL image, "
                '{"array": ..., "sampling_rate": ...} or {"path": ..., "bytes": None}'
            )
        else:
            if isinstance(value, list) and not is_json and (dtype := _number_type(feature)):
                if None in value:
                    raise ValueError("an array cannot hold None")
                value = np.asarray(value, dtype)
            name = name or (column if _fits(column, value) else f"{column}.{_extension_for(value, feature)}")
            data = _encoded(value, name)
            kind = kind_of(content_type(name)[0]) if content_type(name)[0] != "raw" else None  # seldom sound
            declared = feature if isinstance(feature, datasets.ClassLabel) else kind and kind()
        name = column_of(name)
        self.layout.add(name, column, declared)
        self._first_fields.setdefault(column, name)
        if not isinstance(declared, compat.MEDIA):
            self._note_shape(name, data)
        return name, data

    def _note_shape(self, name: str, data: bytes) -> None:
        """Reads the member back, which also checks bytes that the caller has encoded."""
        extension, shapes = content_type(name)[0], self.layout.shapes
        shape = shape_of(guarded(DECODERS.get(extension), extension, _LIMITS, by_content=content_type(name)[1])(data))
        if name not in shapes or shape != shapes[name]:
            shapes[name] = common_shape([shapes.get(name), shape])
