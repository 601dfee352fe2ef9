"""A tar record as a row."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.base import Decode, as_lists, converter
from hf_shardsafe.decode.conform import MisfitError, has_unknown_keys
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.members import DECODERS, PLAIN_DECODERS, Decoder, content_type, load_json, member_decoder
from hf_shardsafe.decode.tables import Row, misfit
from hf_shardsafe.errors import ShardError
from hf_shardsafe.formats.base import Record

_MOST_LAYOUTS = 1024


def column_of(name: str, fields: tuple[str, ...] = ()) -> str:
    """datasets 3 lower-cases field names. Two that would then collide keep their case."""
    lower = name.lower()
    return lower if compat.LOWER_CASE_FIELDS and sum(other.lower() == lower for other in fields) <= 1 else name


@dataclass(frozen=True)
class _Wanted:
    columns: frozenset[str] | None
    unread: frozenset[str] = frozenset()

    def __call__(self, name: str) -> bool:
        if self.columns is not None and name not in self.columns and column_of(name) not in self.columns:
            return False
        return content_type(name)[0] not in self.unread


class _Step(NamedTuple):
    """How one member becomes one column. Media is wrapped with its path between `load` and `finish`."""

    member: int
    column: str
    load: Decoder
    media: bool = False
    finish: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class DecodeTar(Decode):
    decoders: Mapping[str, Decoder] = field(default_factory=lambda: DECODERS)

    def _media_type(self, name: str) -> Any:
        extension = content_type(name)[0]
        return None if name in self.decoders or extension in self.decoders else compat.MEDIA_BY_EXTENSION.get(extension)

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        columns = frozenset(self.features) if self.selection == "chosen" or (self.selection and not sampling) else None
        if sampling:
            return _Wanted(columns, frozenset(compat.MEDIA_BY_EXTENSION.keys() - self.decoders.keys()))
        return None if columns is None else _Wanted(columns)

    def shapes(self, record: Record) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, data in zip(record.fields, record.payloads, strict=True):
            column = column_of(name, record.fields)
            shapes[column] = None
            if media := self._media_type(name):
                shapes[column] = media()
            elif data is not None:
                decode = member_decoder(name, self.decoders, self.limits, True) or bytes
                try:
                    shapes[column] = shape_of(decode(data))
                except ImportError:
                    raise
                except Exception:  # whoever reads this record reports it
                    continue
        return {**shapes, "__key__": "string", "__url__": "string"}

    def _step(self, index: int, name: str, column: str, by_content: bool) -> _Step:
        feature, decoders = self.features.get(column), self.decoders
        if feature is None and (media := self._media_type(name)):
            feature = media(decode=self.decode_media)
        decoder = decoders.get(name) or decoders.get(content_type(name)[0])
        if column in self.declared and isinstance(feature, datasets.Value):
            if "binary" in feature.dtype:
                decoders, decoder = {}, None
            elif "string" in feature.dtype and decoder is load_json:
                decoders = {name: bytes.decode}
        load = member_decoder(name, decoders, self.limits, by_content) or bytes
        decoding = self.target != "arrow"
        if isinstance(feature, compat.MEDIA) and decoder is None:
            check = _checked_image if isinstance(feature, datasets.Image) else None
            finish = self._media_decoder(feature) if decoding else check
            return _Step(index, column, load, True, finish if feature.decode else None)
        finishes = [converter(feature, self.token_per_repo_id, decode=decoding)] if column in self.declared else []
        if self.selection == "card" and not isinstance(feature, datasets.Value):
            finishes.insert(0, partial(self._mention_unknown_keys, column, feature))
        if self.target == "python" and decoder and decoder not in PLAIN_DECODERS and not hasattr(feature, "shape"):
            finishes.append(as_lists)
        return _Step(index, column, _chained(load, finishes))

    def _mention_unknown_keys(self, column: str, feature: Any, value: Any) -> Any:
        if has_unknown_keys(value, feature):
            cause = f"Some keys inside '{column}' are not in the dataset card's features, so they are left out."
            self.once.warn(("keys", column), f"{cause} See features=.")
        return value

    def _media_decoder(self, feature: Any) -> Callable[[Any], Any]:
        return lambda value: feature.decode_example(value, token_per_repo_id=self.token_per_repo_id)

    def _steps(self, record: Record, by_content: bool = False) -> list[_Step]:
        steps = []
        for index, name in enumerate(record.fields):
            column = name if name in self.features else column_of(name, record.fields)
            if column in ("__key__", "__url__"):
                continue
            if column not in self.features:
                self.mention_late(column, record)
            if column in self.features or not self.selection:
                steps.append(self._step(index, name, column, by_content))
        return steps

    def row_maker(self) -> Callable[[Record], Row]:
        blank = dict.fromkeys(self.features).copy
        with_key, with_url = "__key__" in self.features, "__url__" in self.features
        plans: dict[tuple[str, ...], tuple[list[tuple[int, str, Decoder]], list[tuple[Any, ...]]]] = {}
        current: tuple[str, ...] | None = None
        values: list[tuple[int, str, Decoder]] = []
        media: list[tuple[Any, ...]] = []

        def make(record: Record) -> Row:
            nonlocal current, values, media
            key, fields, payloads, _, shard = record
            if fields != current:
                if fields not in plans:
                    if len(plans) > _MOST_LAYOUTS:
                        plans.clear()
                    steps = self._steps(record)
                    plans[fields] = (
                        [(step.member, step.column, step.load) for step in steps if not step.media],
                        [(s.member, s.column, s.load, f".{s.column}", s.finish) for s in steps if s.media],
                    )
                current, (values, media) = fields, plans[fields]
            row = blank()
            if with_key:
                row["__key__"] = key
            if with_url:
                row["__url__"] = shard.url
            try:
                for index, column, load in values:
                    row[column] = load(payloads[index])
                for index, column, load, suffix, finish in media:
                    value = {"bytes": load(payloads[index]), "path": key + suffix}
                    row[column] = finish(value) if finish else value
            except Exception:
                self._carefully(record, row)
            return row

        return make

    def _carefully(self, record: Record, row: Row) -> None:
        """A second try that looks for compression by content, and otherwise says which member is at fault."""
        key, fields, payloads, offset, shard = record
        for index, column, load, media, finish in self._steps(record, by_content=True):
            try:
                value = load(payloads[index])
                value = {"bytes": value, "path": f"{key}.{column}"} if media else value
                row[column] = finish(value) if finish else value
            except (ImportError, MemoryError):
                raise
            except MisfitError as error:
                raise misfit({"__key__": key}, column, error, shard.url) from None
            except Exception as error:
                cause = error.cause if isinstance(error, ShardError) else f"{type(error).__name__}: {str(error)[:200]}."
                raise ShardError(
                    f"cannot decode the member '{key[:200]}.{fields[index][:100]}': {cause} "
                    'Repair it, leave the field out with columns=, or pass on_error="skip".',
                    shard=shard.url,
                    key=key,
                    offset=offset,
                ) from error


def _checked_image(value: dict[str, Any]) -> dict[str, Any]:
    """An image in a table is decoded much later, when its shard can no longer be named."""
    if not value["bytes"].startswith((b"\xff\xd8\xff", b"\x89PNG")):
        from PIL import Image

        Image.open(io.BytesIO(value["bytes"]))
    return value


def _chained(load: Decoder, finishes: list[Callable[[Any], Any]]) -> Decoder:
    def run(data: bytes) -> Any:
        value = load(data)
        for finish in finishes:
            value = finish(value)
        return value

    return run if finishes else load
