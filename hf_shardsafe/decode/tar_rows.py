"""A tar record as a row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Convert, Feature, Row
from hf_shardsafe.decode.base import ORIGIN_COLUMNS, Decode, RowMaker
from hf_shardsafe.decode.clips import MemberFile, can_play_clips, clip_decoder
from hf_shardsafe.decode.conform import MisfitError, has_unknown_keys
from hf_shardsafe.decode.convert import SCALAR_DECODERS, as_lists, converter, decoder_for
from hf_shardsafe.decode.inference import Shape, shape_of
from hf_shardsafe.decode.lazy import LazyRow, Pending
from hf_shardsafe.decode.media import MEDIA_BY_EXTENSION, checked_for_table
from hf_shardsafe.decode.members import (
    DECODERS,
    NPY_START,
    PLAIN_DECODERS,
    Decoder,
    content_type,
    empty_like_npy,
    guarded,
    load_npy,
)
from hf_shardsafe.errors import ShardError, raise_if_machine_fault, warn
from hf_shardsafe.formats.base import AlikeRecords, Batch, BatchedRecords, Record
from hf_shardsafe.formats.deferred import Deferred
from hf_shardsafe.formats.tar.layout import stray_record
from hf_shardsafe.pipeline.origin import TracedRow, Visit
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.sizes import LONG_MEMBER_BYTES

_MOST_LAYOUTS = 1024
#: Text and JSON shorter than this cost less to decode than to put off.
_CHEAP_BYTES = 2048
_NPY_HEAD_BYTES = 1 << 14


def column_of(name: str, fields: tuple[str, ...] = ()) -> str:
    """datasets 3 lower-cases field names. Two that would then collide keep their case."""
    lower = name.lower()
    if compat.LOWER_CASE_FIELDS and sum(other.lower() == lower for other in fields) <= 1:
        return lower
    return name


@dataclass(frozen=True)
class _Wanted:
    """Says by its name whether a member must be read. `columns` is None where all are delivered."""

    columns: frozenset[str] | None
    unused: frozenset[str] = frozenset()
    unread_extensions: frozenset[str] = frozenset()

    def __call__(self, name: str) -> bool:
        if self.columns is not None and name not in self.columns and column_of(name) not in self.columns:
            return False
        return name not in self.unused and content_type(name)[0] not in self.unread_extensions


class _Step(NamedTuple):
    """How one member becomes one column. Media is wrapped with its path between `load` and `finish`."""

    member: int
    column: str
    load: Decoder
    #: The feature of a member that is media.
    media: Feature = None
    finish: Convert | None = None
    #: Whether a short member takes about a microsecond.
    is_cheap: bool = False

    def stored(self, key: str, data: bytes) -> Any:
        value = self.load(data)
        return {"bytes": value, "path": f"{key}.{self.column}"} if self.media else value

    def run(self, key: str, data: bytes) -> Any:
        value = self.stored(key, data)
        return self.finish(value) if self.finish else value


class _Layout(NamedTuple):
    """The steps for records with the same fields. `values` repeats the others as plain tuples, for the hot loop."""

    steps: list[_Step]
    values: list[tuple[int, str, Decoder]]
    media: list[tuple[int, str, Decoder, str, Convert | None]]


@dataclass(frozen=True)
class DecodeTar(Decode):
    """Gives a column for each member. `decoders` maps a field name or an extension to a function of the bytes."""

    reads_members = True
    decoders: Mapping[str, Decoder] = field(default_factory=lambda: DECODERS)

    def _decoder(self, name: str) -> Decoder | None:
        return self.decoders.get(name) or self.decoders.get(content_type(name)[0])

    def _media_type(self, name: str) -> type[Feature] | None:
        extension = content_type(name)[0]
        return None if name in self.decoders or extension in self.decoders else MEDIA_BY_EXTENSION.get(extension)

    def plays_clips(self, name: str) -> bool:
        """Whether the member's decoder can read from the shard as it plays."""
        extension, is_compressed = content_type(name)
        feature = self.features.get(name) or self.features.get(column_of(name))
        is_plain_media = not is_compressed and self._decoder(name) is None
        return is_plain_media and self.target != "arrow" and can_play_clips(feature, extension)

    def wanted(self, *, sampling: bool = False) -> Callable[[str], bool] | None:
        selects = self.selection == "chosen" or (self.selection == "card" and not sampling)
        columns = frozenset(self.features) if selects else None
        if sampling:
            return _Wanted(columns, unread_extensions=frozenset(MEDIA_BY_EXTENSION.keys() - self.decoders.keys()))
        return _Wanted(columns, self.unused) if selects or self.unused else None

    def shapes(self, record: Record, fetched: set[str]) -> dict[str, Shape]:
        shapes = {
            column_of(name, record.fields): self._shape(name, data, fetched)
            for name, data in zip(record.fields, record.payloads, strict=True)
        }
        return {**shapes, "__key__": "string", "__url__": "string"}

    def _shape(self, name: str, data: bytes | Deferred | None, fetched: set[str]) -> Shape:
        if media := self._media_type(name):
            return media()
        decoder = self._decoder(name)
        if isinstance(data, Deferred):
            if decoder is None:
                return "binary"
            if decoder is load_npy and (head := data[:_NPY_HEAD_BYTES]).startswith(NPY_START):
                data, decoder = head, empty_like_npy
            else:
                data = None if name in fetched else data.read()
                fetched.add(name)
        if data is None:
            return None
        try:
            return shape_of(guarded(decoder, name, self.limits, by_content=True)(data))
        except Exception as error:
            raise_if_machine_fault(error)
            return None  # whoever reads this record reports it

    def _step(self, member: int, name: str, column: str, by_content: bool) -> _Step:
        feature, declared = self.features.get(column), column in self.declared
        if feature is None and (media := self._media_type(name)):
            feature = media(decode=self.decode_media)
        usual = self._decoder(name)
        decoder = decoder_for(feature, usual) if declared else usual
        load = guarded(decoder, name, self.limits, by_content=by_content)
        if isinstance(feature, compat.MEDIA) and decoder is None:
            return _Step(member, column, load, media=feature, finish=self._media_finisher(feature))

        finishes: list[Convert] = []
        if self.selection == "card" and not isinstance(feature, datasets.Value):
            finishes.append(partial(self._mention_unknown_keys, column, feature))
        if declared:
            finishes.append(converter(feature, None if self.target == "arrow" else self.codec))
        is_plain = decoder is None or decoder in PLAIN_DECODERS or decoder in SCALAR_DECODERS
        if self.target == "python" and not is_plain and not hasattr(feature, "shape"):
            finishes.append(as_lists)
        is_cheap = is_plain and not content_type(name)[1] and not isinstance(feature, compat.MEDIA)
        return _Step(member, column, _chained(load, finishes), is_cheap=is_cheap)

    def _media_finisher(self, feature: Feature) -> Convert | None:
        if not feature.decode:
            return None
        if self.target != "arrow":
            return partial(self.codec.decode, feature)
        if isinstance(feature, datasets.Image):
            return partial(checked_for_table, thorough=self.skips, once=self.once)
        return None

    def _mention_unknown_keys(self, column: str, feature: Feature, value: Any) -> Any:
        if has_unknown_keys(value, feature):
            cause = f"Some keys inside '{column}' are not in the dataset card's features, so they are left out."
            self.once.warn(("keys", column), f"{cause} See features=.")
        return value

    def _layout(self, record: Record) -> _Layout:
        finding = stray_record(record, self.features)
        blames_dots = finding is not None and self.once.first("dots")
        if blames_dots:
            warn(str(finding))
        steps = []
        for member, name in enumerate(record.fields):
            column = name if name in self.features else column_of(name, record.fields)
            if column in ORIGIN_COLUMNS or column in self.unused:
                continue
            if column not in self.features and not blames_dots:
                self.mention_late(column, record)
            if column in self.features or not self.selection:
                steps.append(self._step(member, name, column, by_content=False))
        values = [(step.member, step.column, step.load) for step in steps if not step.media]
        media = [(s.member, s.column, s.load, f".{s.column}", s.finish) for s in steps if s.media]
        return _Layout(steps, values, media)

    def _layouts(self) -> Callable[[Record], _Layout]:
        known: dict[tuple[str, ...], _Layout] = {}

        def layout_of(record: Record) -> _Layout:
            if record.fields not in known:
                if len(known) > _MOST_LAYOUTS:
                    known.clear()
                known[record.fields] = self._layout(record)
            return known[record.fields]

        return layout_of

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        if not isinstance(rows, BatchedRecords) or self.row_kind != "plain" or self.threads or self.skips:
            return super().__call__(context, rows, first)
        rows_of = partial(self._rows_of, self._layouts(), self.row_maker(context.visit))
        return chain.from_iterable(map(rows_of, rows.batches))

    def _rows_of(self, layout_of: Callable[[Record], _Layout], make: RowMaker, batch: Batch) -> Iterator[Row]:
        """Alike records are decoded by column, which saves making each `Record`. From a failure on, `make` decides."""
        given = 0
        if type(batch) is AlikeRecords:
            columns = self._columns(layout_of(batch[0]), batch)
            names = tuple(columns)
            with suppress(Exception):
                # The keys only end the loop where every column is a constant.
                for values in zip(*columns.values(), batch.keys):  # noqa: B905
                    row = dict(zip(names, values))  # noqa: B905 - a keyword would slow the call
                    given += 1
                    yield row
        if given < len(batch):
            yield from map(make, batch[given:])

    def _columns(self, layout: _Layout, batch: AlikeRecords) -> dict[str, Iterable[Any]]:
        """Each column's values, which are decoded as they are taken."""
        origin: dict[str, Iterable[Any]] = {
            "__key__": batch.keys,
            "__url__": repeat(batch.shard.alias or batch.shard.url),
        }
        columns = {column: origin.get(column, repeat(None)) for column in self.features}
        for member, column, load in layout.values:
            columns[column] = map(load, batch.columns[member])
        for member, column, load, suffix, finish in layout.media:
            stored = _with_paths(map(load, batch.columns[member]), batch.keys, suffix)
            columns[column] = map(finish, stored) if finish else stored
        return columns

    def row_maker(self, visit: Visit = ()) -> RowMaker:
        if self.row_kind == "lazy":
            return self._lazy_row_maker(visit)
        make = self._eager_row_maker()
        return make if self.row_kind == "plain" else partial(_traced_row, make, visit)

    def _eager_row_maker(self) -> RowMaker:
        """The hot loop of plain reading. It spells out `_Step.run`, which spares two calls for each member."""
        template = dict.fromkeys(self.features)
        with_key, with_url = "__key__" in template, "__url__" in template
        layout_of = self._layouts()
        current_fields: tuple[str, ...] | None = None
        steps, values, media = _Layout([], [], [])

        def make(record: Record) -> Row:
            nonlocal current_fields, steps, values, media
            key, fields, payloads, _, shard = record
            if fields != current_fields:
                steps, values, media = layout_of(record)
                current_fields = fields
            row = template.copy()
            if with_key:
                row["__key__"] = key
            if with_url:
                row["__url__"] = shard.alias or shard.url
            try:
                for member, column, load in values:
                    row[column] = load(payloads[member])
                for member, column, load, suffix, finish in media:
                    stored = {"bytes": load(payloads[member]), "path": key + suffix}
                    row[column] = finish(stored) if finish else stored
            except Exception:  # also for a `Deferred`; the steps run again below, outside this handler
                pass
            else:
                return row
            for step in steps:
                row[step.column] = self._value(step, record)
            return row

        return make

    def _lazy_row_maker(self, visit: Visit) -> RowMaker:
        """Decodes what is cheap at once. A cheap member that fails is left pending, to fail when it is needed."""
        template = dict.fromkeys(self.features)
        with_key, with_url = "__key__" in template, "__url__" in template
        layout_of = self._layouts()
        current_fields: tuple[str, ...] | None = None
        plan: list[tuple[int, str, Decoder | None, _Step]] = []

        def make(record: Record) -> Row:
            nonlocal current_fields, plan
            key, fields, payloads, offset, shard = record
            if fields != current_fields:
                plan = [(s.member, s.column, s.load if s.is_cheap else None, s) for s in layout_of(record).steps]
                current_fields = fields
            row, row_class = template.copy(), TracedRow  # a plain dict is faster to fill
            if with_key:
                row["__key__"] = key
            if with_url:
                row["__url__"] = shard.alias or shard.url
            for member, column, load_now, step in plan:
                data = payloads[member]
                if load_now and type(data) is bytes and len(data) < _CHEAP_BYTES:
                    try:
                        row[column] = load_now(data)
                        continue
                    except Exception:
                        pass
                row[column] = self._pending(step, record)
                row_class = LazyRow
            traced = row_class(row)
            traced.origin = shard, key, offset, visit
            return traced

        return make

    def _pending(self, step: _Step, record: Record) -> Pending:
        stored = partial(self._value, step, record, finished=False) if step.media else None
        return Pending(partial(self._value, step, record), stored, step.media)

    def _value(self, step: _Step, record: Record, *, finished: bool = True) -> Any:
        """One column. If it fails, a second try looks for compression by content, or says which member is at fault."""
        data, name = record.payloads[step.member], record.fields[step.member]
        if type(data) is Deferred and finished and data.size >= LONG_MEMBER_BYTES and self.plays_clips(name):
            file = MemberFile(data)
            if (decoder := clip_decoder(step.media, file, f"{record.key}.{step.column}")) is not None:
                return decoder
            data = file[:]
        elif type(data) is Deferred:
            data = data.read()
        try:
            return step.run(record.key, data) if finished else step.stored(record.key, data)
        except Exception as error:
            raise_if_machine_fault(error)
            step = self._step(step.member, name, step.column, by_content=True)
        try:
            return step.run(record.key, data) if finished else step.stored(record.key, data)
        except MisfitError as error:
            raise self.unfit(step.column, error, record.shard.url, record.key, record.offset) from None
        except Exception as error:
            raise_if_machine_fault(error)
            cause = error.cause if isinstance(error, ShardError) else f"{type(error).__name__}: {str(error)[:200]}."
            message = (
                f"cannot decode the member '{record.key[:200]}.{name[:100]}': {cause} To get its bytes, pass features= "
                f'with Value("binary") for this field, or call .cast_column({step.column[:100]!r}, Value("binary")). '
                'Or repair it, leave the field out with columns=, or pass on_error="skip".'
            )
            raise self.damage(message, record.shard.url, record.key, record.offset) from error


def _with_paths(contents: Iterable[bytes], keys: list[str], suffix: str) -> Iterator[dict[str, Any]]:
    return ({"bytes": content, "path": key + suffix} for content, key in zip(contents, keys, strict=True))


def _traced_row(make: RowMaker, visit: Visit, record: Record) -> Row:
    row = TracedRow(make(record))
    row.origin = record.shard, record.key, record.offset, visit
    return row


def _chained(load: Decoder, finishes: list[Convert]) -> Decoder:
    def run(data: bytes) -> Any:
        value = load(data)
        for finish in finishes:
            value = finish(value)
        return value

    return run if finishes else load
