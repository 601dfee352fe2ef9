"""Decode only what is used: one rewrite of the whole tree, made when a consumer begins to read.

Each step says what it needs of its input, from the consumer down to the decoders. In
`filter(lambda row: row["json"]["ok"]).remove_columns("npy")`, the decoder leaves images and arrays pending, the filter
reads only the JSON, the arrays are dropped, and `Finish` decodes the images of the rows that are left. With
`input_columns="json"`, no step can look at the arrays, and they are not even read.

The rewrite changes no signature, no position and no order. A step that it does not know gets fully decoded rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.base import Decode, RowKind
from hf_shardsafe.decode.lazy import LazyRow, SkippableError, decode_all
from hf_shardsafe.decode.tar_rows import DecodeTar
from hf_shardsafe.hf.transforms.decoders import decoders_in, with_decoder
from hf_shardsafe.hf.transforms.seeds import GiveOrigin
from hf_shardsafe.pipeline.batch import Batch
from hf_shardsafe.pipeline.chunks import ChunkStep
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import N, Node, with_work, work_of
from hf_shardsafe.pipeline.origin import TracedRow, plain_copy
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.sizes import LONG_MEMBER_BYTES
from hf_shardsafe.sources.shard_files import ShardFiles

S = TypeVar("S", bound="TakesLazyRows")


@dataclass(frozen=True)
class Columns:
    """A set of column names. With `others`, it is all names but those in `named`, as late fields have any name."""

    named: frozenset[str] = frozenset()
    others: bool = True

    @classmethod
    def only(cls, names: Iterable[str]) -> Columns:
        return cls(frozenset(names), others=False)

    def __contains__(self, name: str) -> bool:
        return (name in self.named) != self.others

    def adding(self, names: Iterable[str]) -> Columns:
        return replace(self, named=self.named.difference(names) if self.others else self.named.union(names))

    def without(self, names: Iterable[str]) -> Columns:
        return replace(self, named=self.named.union(names) if self.others else self.named.difference(names))


ALL_COLUMNS = Columns()


@dataclass(frozen=True)
class Needs:
    columns: Columns = ALL_COLUMNS
    #: Rows may have pending values.
    lazy: bool = False
    #: Rows must know their record.
    traced: bool = False
    #: Rows without a record must be told apart by their content.
    seeded: bool = False
    #: A filter may drop rows while they are lazy, so large members are worth fetching late.
    filtered: bool = False


class TakesLazyRows(ABC):
    """The work of a `Map`, `Filter` or `Chunks` step that reads values only as far as it needs them."""

    #: False for work that only moves values about.
    reads_values = True
    #: Whether damaged records must have been skipped before it gets its rows.
    needs_sound_rows = False

    @abstractmethod
    def needs(self, above: Needs) -> Needs:
        """What it needs of its input, given what is needed of its output."""

    def gives_lazy_rows(self, below: Needs) -> bool:
        """Whether its rows may still have pending values, given what it has asked of its input."""
        return below.lazy

    def tuned(self: S, above: Needs, *, meets_damage: bool) -> S:
        """Itself, set for its place. `meets_damage`: a field may fail when it is read, and its record be skipped."""
        return self


@dataclass(frozen=True)
class Finish(RowOp):
    """Decodes what is still pending. With `plain`, the rows also lose their origin."""

    plain: bool
    skips: bool = False
    ignores_values = True

    def __call__(self, context: Context, rows: Iterator[Any], first: int) -> Iterator[Row | None]:
        plain = self.plain
        for row in rows:
            if type(row) is LazyRow:
                try:
                    decode_all(row)
                except SkippableError as damage:
                    context.error_budget.skip_late(damage, damage.max_error_rate)
                    row = None
            yield plain_copy(row) if plain and type(row) is TracedRow else row


def decoding_late(node: Node) -> Node:
    """The same rows, as plain dicts, for less work."""
    if not _reads_values(node):
        return _tuned(node, Needs())
    return Map(_tuned(node, Needs(lazy=True)), Finish(plain=True, skips=_skips_damage(node)))


def decoding_for(node: Node, needs: Needs) -> Node:
    """The tree, set to decode what `needs` asks for. A join uses this on the shards that it reads on the side."""
    return _tuned(node, needs)


def for_counting(node: N) -> N:
    """A step that only chooses rows, for a look at where they lie. It counts the same rows as in `decoding_late`."""
    return _with_tuned_inputs(node, _for_exact_counts(node, Needs(lazy=True)))


def _reads_values(node: Node) -> bool:
    """Whether there is a function or a cast. Without one, lazy rows would spare nothing."""
    works = map(work_of, node.walk())
    return any(isinstance(work, TakesLazyRows) and work.reads_values for work in works)


def _skips_damage(node: Node) -> bool:
    return any(decoder.skips for decoder in decoders_in(node))


def _tuned(node: Node, above: Needs) -> Node:
    work = work_of(node)
    if isinstance(work, Decode):
        return _tuned_decoder(node, work, above)
    if isinstance(work, TakesLazyRows):
        return _tuned_step(node, work, above)
    if isinstance(node, ChunkStep) and above.lazy:  # a chunk that is made again is known by its rows' records
        above = replace(above, traced=True)
    if not node.handles_rows:
        return _with_tuned_inputs(node, _for_exact_counts(node, above))
    columns = above.columns if isinstance(node, Batch) else ALL_COLUMNS
    below = Needs(columns, traced=above.traced, seeded=above.seeded)
    node = _with_tuned_inputs(node, _for_exact_counts(node, below))
    return Map(node, GiveOrigin()) if above.seeded else node


def _with_tuned_inputs(node: N, needs: Needs) -> N:
    return node.with_inputs(*(_tuned(child, needs) for child in node.inputs))


def _for_exact_counts(node: Node, needs: Needs) -> Needs:
    """A step that counts the rows of a stream must not count a record that is skipped afterwards.

    If it did, `filter(f).take(100)` would give fewer than 100 rows.
    """
    if node.counts_rows and not node.is_indexed and _skips_damage(node):
        return replace(needs, columns=ALL_COLUMNS, lazy=False, filtered=False)
    return needs


def _tuned_step(node: Node, work: TakesLazyRows, above: Needs) -> Node:
    skips = _skips_damage(node)
    below = _for_exact_counts(node, work.needs(above))
    if not work.reads_values and not above.lazy and not _reads_values(node):
        below = replace(below, lazy=False)
    if work.needs_sound_rows and skips:
        below = replace(below, lazy=False, filtered=False)
    node = with_work(node, work.tuned(above, meets_damage=skips and below.lazy))
    node = _with_tuned_inputs(node, below)
    return Map(node, Finish(plain=False, skips=skips)) if work.gives_lazy_rows(below) and not above.lazy else node


def _any_field(name: str) -> bool:
    return True


def _tuned_decoder(node: Node, decoder: Decode, above: Needs) -> Node:
    lazy = above.lazy and decoder.target != "arrow"
    row_kind: RowKind = "lazy" if lazy else "traced" if above.traced else "plain"
    unused = frozenset(column for column in decoder.features if column not in above.columns)
    needs_no_late_field = not above.columns.others and above.columns.named <= decoder.features.keys()
    selection = "chosen" if needs_no_late_field else decoder.selection
    tuned = replace(decoder, row_kind=row_kind, unused=unused, selection=selection)
    if lazy and above.filtered and decoder.reads_members and not decoder.threads:
        return with_decoder(node, tuned, _any_field)
    return with_clips(node if tuned == decoder else with_decoder(node, tuned))


def with_clips(node: Node) -> Node:
    """A decoding step, set to leave long sound and video in the shards. Their decoders fetch only what is played."""
    if not isinstance(decoder := work_of(node), DecodeTar):
        return node
    sizes = (size for step in node.walk() if isinstance(step, ShardFiles) for size in step.catalog.field_bytes.items())
    fields = frozenset(name for name, size in sizes if size >= LONG_MEMBER_BYTES and decoder.plays_clips(name))
    return with_decoder(node, decoder, fields.__contains__) if fields else node
