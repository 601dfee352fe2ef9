"""Choosing between the user's features, a card's and the inferred ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from typing import Literal

import datasets

from hf_shardsafe import compat
from hf_shardsafe.decode.base import ORIGIN_COLUMNS, Decode
from hf_shardsafe.errors import ShardSafeError, printable
from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tar.layout import Finding

_STOCK_SAMPLE = 5
_SHOWN_FIELDS = 12


def settle(
    decode: Decode,
    records: Iterable[Record],
    given: datasets.Features | None,
    card: datasets.Features | None,
    columns: Sequence[str] | None,
) -> Decode:
    """`given` features select and convert. A card's do too, unless they only repeat what inference finds.

    With a card, `records` is read twice.
    """
    inferred = given or decode.infer(records)
    if card and _repeats_inference(card, inferred, decode, records):
        media = {name: card[name] for name in inferred if isinstance(card.get(name), compat.MEDIA)}
        inferred = datasets.Features({**inferred, **media})
        card = None
    features = given or card or inferred
    declared = frozenset(features) if given or card else frozenset()
    if columns is not None and features:
        features = _selected(features, columns)
    selection: Literal["", "chosen", "card"] = "card" if card else ""
    if given or columns is not None:
        selection = "chosen"
    return replace(decode, features=features, declared=declared, selection=selection)


def _repeats_inference(
    card: datasets.Features, inferred: datasets.Features, decode: Decode, records: Iterable[Record]
) -> bool:
    # The Hub's own features are the stock builder's guess from the first records.
    stock_guess = decode.infer(islice(records, _STOCK_SAMPLE))
    return _without_media_options(card) in map(_without_media_options, (inferred, stock_guess))


def _without_media_options(features: datasets.Features) -> dict[str, object]:
    return {name: type(feature) if isinstance(feature, compat.MEDIA) else feature for name, feature in features.items()}


def _selected(features: datasets.Features, columns: Sequence[str]) -> datasets.Features:
    if missing := [column for column in columns if column not in features]:
        raise ShardSafeError(
            printable(
                f"columns= names {missing}, but the fields found are {list(features)}. "
                "For a field that only appears late, give its type in features=."
            )
        )
    kept = [*columns, *(name for name in ORIGIN_COLUMNS if name in features)]
    return datasets.Features({name: features[name] for name in kept})


def unmatched_features(decode: Decode, fields: Collection[str], *, complete: bool) -> Finding | None:
    """Declared features that none of the `fields` found will fill. `complete` says that no record has others.

    Declaring a field that only comes late is no mistake. So after a sample, this only speaks if no feature
    matches, or if a field that is left out has almost the name of one.
    """
    declared = [name for name in decode.features if name in decode.declared and name not in ORIGIN_COLUMNS]
    found = {*fields, *(name.lower() for name in fields if compat.LOWER_CASE_FIELDS)}
    missing = [name for name in declared if name not in found]
    if not complete and len(missing) < len(declared):
        left_out = [name for name in fields if name not in decode.declared]
        missing = [name for name in missing if _has_lookalike(name, left_out)]
    if not fields or not missing:
        return None
    source = "The dataset card's features name" if decode.selection == "card" else "features= names"
    records = "no record" if complete else "no sampled record"
    message = (
        f"{source} {missing}, which {records} has, so the values will be None. "
        f"The fields found are {sorted(fields)[:_SHOWN_FIELDS]}: use those names in features=."
    )
    return Finding("features", message)


def _has_lookalike(name: str, fields: Sequence[str]) -> bool:
    """`jpg` looks like `input.jpg`, `JPG` and `jpeg`."""
    name, lowered = name.lower(), [field.lower() for field in fields]
    if any(name in field.split(".") for field in lowered):
        return True
    return bool(get_close_matches(name, lowered, cutoff=0.8))
