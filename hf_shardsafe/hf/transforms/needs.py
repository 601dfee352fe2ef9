"""What a step needs of the rows below it. `late_decoding.py` hands this down from the consumer to the decoders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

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

    @abstractmethod
    def needs(self, above: Needs) -> Needs:
        """What it needs of its input, given what is needed of its output."""

    def tuned(self: S, above: Needs, *, meets_damage: bool) -> S:
        """Itself, set for its place. `meets_damage`: a field may fail when it is read, and its record be skipped."""
        return self
