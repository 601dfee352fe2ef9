"""Names for the values that this layer passes about."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

#: One record's values by column name.
Row = dict[str, Any]
#: One column's type in `datasets`, which has no common base class: a Value, an Image, a list, a dict of them.
Feature = Any
#: A `datasets.Features`.
Features = Any
#: Gives one value another form.
Convert = Callable[[Any], Any]
