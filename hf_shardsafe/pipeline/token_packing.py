"""Blocks of tokens, cut from documents as they come.

A position names the documents that are partly given, each by its place in the input, and then the unread input.
It says nothing of blocks, so a resume may cut the same tokens to another size.
"""

from __future__ import annotations

import logging
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_shardsafe.errors import Once
from hf_shardsafe.pipeline.in_flight import Between, InputStream, falls_short, note_other_rows, rows_until
from hf_shardsafe.pipeline.node import Node, OneInput, OnShuffle
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.pipeline.starvation import StarvationWatch, watched
from hf_shardsafe.pipeline.streaming import Consumer, Position, Row, Stream, Streamer, expect, has_passed, storable
from hf_shardsafe.reader.context import Context

logger = logging.getLogger("hf_shardsafe")

Tokens = NDArray[np.integer]
POSITION_IDS = "position_ids"

_GUESSED_BYTES_PER_TOKEN = 4
_GUESSED_DOCUMENT_BYTES = 4096


@dataclass(frozen=True)
class BlockShape:
    """What each row holds: `size` tokens in `column`, and with `positions`, each one's place in its document."""

    column: str
    size: int
    dtype: str
    positions: bool


class BlockFiller:
    """Lays documents end to end. `filled` is the number of tokens in the block that is not full yet."""

    def __init__(self, shape: BlockShape) -> None:
        self._shape = shape
        self._counting = np.arange(shape.size if shape.positions else 0, dtype=np.int64)
        self._begin_block()

    def _begin_block(self) -> None:
        self._tokens = np.empty(self._shape.size, self._shape.dtype)
        self._positions = np.empty_like(self._counting)
        self.filled = 0

    def add(self, document: Tokens) -> Iterator[tuple[Row, int]]:
        """Each block that the document completes, with the number of its tokens that are used by then."""
        shape, used = self._shape, 0
        while used < len(document):
            taken = min(len(document) - used, shape.size - self.filled)
            place = slice(self.filled, self.filled + taken)
            self._tokens[place] = document[used : used + taken]
            if shape.positions:
                self._positions[place] = self._counting[:taken]
            used, self.filled = used + taken, place.stop
            if self.filled == shape.size:
                row: Row = {shape.column: self._tokens}
                if shape.positions:
                    row[POSITION_IDS] = self._positions
                self._begin_block()
                yield row, used


@storable
class HeldTokens(NamedTuple):
    """`tokens` tokens of the input between `start` and `end`.

    With a `checksum`, they are those of that one document from its token `first` on. Without, they are all of them.
    """

    start: Position
    end: Position | None
    tokens: int
    first: int = 0
    checksum: int | None = None

    def cut(self, most: int) -> list[HeldTokens]:
        """A part of one document, as parts of at most so many tokens."""
        if self.checksum is None:
            return [self]
        starts = range(0, self.tokens, most)
        return [self._replace(first=self.first + start, tokens=min(most, self.tokens - start)) for start in starts]


@storable
class UnreadTokens(NamedTuple):
    """The `held` tokens come first."""

    held: tuple[HeldTokens, ...] = ()
    input: Position | None = None

    @property
    def tokens_held(self) -> int:
        return sum(one.tokens for one in self.held)

    @property
    def rows_held(self) -> int:
        return len(self.held)

    def held_from(self) -> list[Between]:
        return [Between(one.start, one.end) for one in self.held]

    def only_held(self) -> UnreadTokens:
        return UnreadTokens(self.held)

    def has_passed(self, end: UnreadTokens) -> bool:
        if not has_passed(self.input, end.input):
            return False
        return self.tokens_held <= end.tokens_held or not has_passed(end.input, self.input)


def _unread(held: Sequence[HeldTokens], rest: Position | None) -> UnreadTokens | None:
    return UnreadTokens(tuple(held), rest) if held or rest else None


@dataclass(frozen=True, eq=False)
class PackedTokens(OneInput, Streamer):
    """Each reader packs its own documents. The child gives them as flat arrays, in the blocks' column."""

    label = "packed_tokens"
    handles_rows = True
    on_shuffle = OnShuffle.BELOW_AND_ABOVE
    shape: BlockShape
    once: Once = field(default_factory=Once, repr=False)

    def start(self, context: Context, consumer: Consumer) -> Position | None:
        if not consumer.number and not self.is_endless and self.once.first("rest"):
            message = "token_blocks leaves out what follows each reader's last whole block: under %d tokens each."
            logger.warning(message, self.shape.size)
        return _unread((), self.child.streamer.start(context, self.reader_of_documents(consumer)))

    @staticmethod
    def reader_of_documents(consumer: Consumer) -> Consumer:
        """Batches and padding are for blocks. A document that pads would give its tokens twice."""
        return consumer._replace(batch_size=1, remainder="keep")

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self, context, expect(UnreadTokens, position))
        return Stream(cursor.blocks(), lambda: cursor.position)

    def _guessed_tokens(self, context: Context, inputs: Sequence[Position | None]) -> float:
        document_bytes = max(source.row_bytes for source in sources_of(self)) or _GUESSED_DOCUMENT_BYTES
        return self.child.streamer.total_unread(context, inputs) * document_bytes / _GUESSED_BYTES_PER_TOKEN

    def unread(self, context: Context, position: Position) -> float:
        saved = expect(UnreadTokens, position)
        return (saved.tokens_held + self._guessed_tokens(context, [saved.input])) / self.shape.size

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        """Once no reader can fill another block, their last tokens are left out: uniting them would read much again."""
        saved, size = [expect(UnreadTokens, position) for position in positions], self.shape.size
        inputs = self.child.streamer.divide(context, [one.input for one in saved], parts)
        held = [tokens for one in saved for tokens in one.held]
        total = sum(one.tokens for one in held)
        if not any(inputs) and all(one.tokens_held < size for one in saved):
            if total:
                logger.warning("In epoch %d, token_blocks left out %d tokens.", context.visit[0], total)
            return [None] * parts
        if total > self._guessed_tokens(context, inputs):  # whoever gets a part of a document must read all of it
            blocks_each = max(total // (parts * size), 1)
            held = [piece for one in held for piece in one.cut(blocks_each * size)]
        held.sort(key=lambda one: -one.tokens)
        return [_unread(held[part::parts], rest) for part, rest in enumerate(inputs)]


@dataclass(frozen=True, eq=False)
class HeldDocuments(PackedTokens):
    """After a change below a packing step: the tokens that it held, as documents for the new one."""

    label = "held_tokens"

    def stream(self, context: Context, position: Position) -> Stream:
        cursor = _Cursor(self, context, expect(UnreadTokens, position))
        return Stream(cursor.documents(), lambda: cursor.position)

    def unread(self, context: Context, position: Position) -> float:
        return expect(UnreadTokens, position).rows_held

    def redistribute(self, context: Context, positions: Sequence[Position], parts: int) -> list[Position | None]:
        held = [tokens for position in positions for tokens in expect(UnreadTokens, position).held]
        return [_unread(held[part::parts], None) for part in range(parts)]


def leaves_rest(node: Node) -> bool:
    """Whether a stream may end on tokens that are too few for a block, and that rebalancing can still use."""
    if isinstance(node, PackedTokens):
        return not isinstance(node, HeldDocuments)
    return any(map(leaves_rest, node.inputs))


def _checksum(tokens: Tokens) -> int:
    return zlib.crc32(tokens.astype("<i8").tobytes())


def _rows_within(stream: Stream, end: Position | None) -> Iterator[Row]:
    """The rows up to `end`, without the one beyond it that the stream steps to if a filter now drops the last."""
    for row in rows_until(stream, end):
        if falls_short(stream, end) or has_passed(end, stream.position()):
            yield row


class _Document(NamedTuple):
    """The tokens to give, and where they lie. `place` only gets its checksum if a block ends inside them."""

    tokens: Tokens
    place: HeldTokens


class _Cursor:
    """`position` only moves when a block is complete, so it never counts tokens that have not been given."""

    def __init__(self, step: PackedTokens, context: Context, start: UnreadTokens) -> None:
        self._step, self._context = step, context
        self.position: UnreadTokens | None = start
        self._held, self._input = deque(start.held), start.input
        self._below = InputStream(step.child, context)

    def _find_again(self, held: HeldTokens) -> Iterator[_Document]:
        """The rest of a document. If it is no longer the same, all that its stretch now holds is given."""
        has_others = has_changed = False
        below = self._below.at(held.start)
        for row in _rows_within(below, held.end):
            has_others, has_changed = True, not falls_short(below, held.end)
            if _checksum(tokens := row[self._step.shape.column]) == held.checksum:
                yield _Document(tokens[held.first : held.first + held.tokens], held)
                return
        if not has_others:  # a filter drops it now
            return
        if has_changed:
            note_other_rows(self._context, "token_blocks()", 1)
        if not self._held and held.end == self._input:
            self._input = held.start
        else:
            self._held.appendleft(HeldTokens(held.start, held.end, held.first + held.tokens))

    def _first_of(self, held: HeldTokens) -> Iterator[_Document]:
        """The first of several whole documents. The others stay held."""
        below = self._below.at(held.start)
        if (row := next(_rows_within(below, held.end), None)) is not None:
            tokens, after = row[self._step.shape.column], below.position()
            if after and falls_short(below, held.end):
                self._held.appendleft(HeldTokens(after, held.end, max(held.tokens - len(tokens), 0)))
            yield _Document(tokens, HeldTokens(held.start, after, len(tokens)))

    def _with_tokens(self, rows: Iterator[Row]) -> Iterator[Row]:
        return (row for row in rows if len(row[self._step.shape.column]))

    def _documents(self) -> Iterator[_Document]:
        while self._held:
            held = self._held.popleft()
            yield from self._first_of(held) if held.checksum is None else self._find_again(held)
        if self._input is None:
            return
        below = self._below.at(self._input)
        new_watch = partial(StarvationWatch.over, self._step.child, self._context, "token_blocks()")
        for row in watched(self._with_tokens, below.rows, new_watch):
            before, self._input = self._input, below.position()
            tokens = row[self._step.shape.column]
            yield _Document(tokens, HeldTokens(before or (), self._input, len(tokens)))
        self._input = below.position()

    def documents(self) -> Iterator[Row]:
        for tokens, _ in self._documents():
            self.position = _unread(self._held, self._input)
            yield {self._step.shape.column: tokens}
        self.position = None

    def blocks(self) -> Iterator[Row]:
        filler = BlockFiller(self._step.shape)
        for tokens, place in self._documents():
            checksum = place.checksum
            for block, used in filler.add(tokens):
                rest = []
                if used < len(tokens):
                    checksum = _checksum(tokens) if checksum is None else checksum
                    rest.append(HeldTokens(place.start, place.end, len(tokens) - used, place.first + used, checksum))
                self.position = _unread([*rest, *self._held], self._input)
                yield block
        self.position = self._last_tokens(filler.filled)

    def _last_tokens(self, count: int) -> UnreadTokens | None:
        """What filled no block stays unread, so that rebalancing can put more documents after it."""
        if self.position is None or not count:
            return _unread((), self._input)
        held, from_input = self.position.held, count - self.position.tokens_held
        if self.position.input and from_input > 0:
            held += (HeldTokens(self.position.input, self._input, from_input),)
        return _unread(held, self._input)
