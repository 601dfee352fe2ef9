"""What a notebook shows for a dataset. It reads the first rows and never scans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import ShardError
from hf_shardsafe.hf.dataset.spec import DatasetSpec
from hf_shardsafe.hf.transforms.decoders import decoder_of, with_decoders
from hf_shardsafe.pipeline.batch import records_per_row
from hf_shardsafe.pipeline.map import Map, RowOp
from hf_shardsafe.pipeline.node import Node
from hf_shardsafe.pipeline.slice.rules import fixed_part
from hf_shardsafe.pipeline.source import is_cut_by_bytes, reads_stock_stream, shard_count, sources_of
from hf_shardsafe.pipeline.streaming import Consumer, Element
from hf_shardsafe.reader.context import Context
from hf_shardsafe.reader.error_policy import ErrorBudget
from hf_shardsafe.storage.session import Session
from hf_shardsafe.views import costs, markup
from hf_shardsafe.views.rows import RECORD_ERRORS, Shown, rows_html, rows_to_show, with_encoded_images

_RECORDS = 6
_FEWEST_LOOKED_AT = 2 * _RECORDS
_ORDERING_LABELS = ("shuffle", "interleave", "split", "cycle", "token_blocks", "skip")
_STORED_ORDER = "The first stored records, before any shuffle, split or transform."


class _EnoughError(Exception):
    """Ends a read that has met nothing but damage, or has gone as far as a display may."""


@dataclass(frozen=True)
class _AtMost(RowOp):
    """Keeps a filter that passes few rows from downloading everything."""

    records: int
    ignores_values = True

    def __call__(self, context: Context, rows: Iterator[Element], first: int) -> Iterator[Element]:
        for number, row in enumerate(rows):
            if number == self.records:
                raise _EnoughError(f"Only the first {self.records:,} records were looked at.")
            yield row


class _DamageNotes(ErrorBudget):
    """Puts each error among the rows that are shown, where a pass would warn of it."""

    def __init__(self, shown: list[Shown]) -> None:
        super().__init__(quiet=True)
        self._shown = shown

    def skip(self, error: ShardError, rate: float | None) -> None:
        self._shown.append(error)
        if len(self._shown) >= _RECORDS:
            raise _EnoughError("`hf-shardsafe verify` lists all the damage.")


def _knows_length(node: Node) -> bool:
    return all(source.knows_length for source in sources_of(node))


def _length(spec: DatasetSpec) -> str:
    if reads_stock_stream(spec.node):
        return "unknown, since a stock dataset cannot be counted"
    if is_cut_by_bytes(spec.node):
        return "unknown until the shards are indexed (hf-shardsafe index)"
    if not spec.is_counted:
        return "unknown, since a step changes the count"
    if _knows_length(spec.node) and (length := spec.length()) is not None:
        return markup.count_text(length, "row")
    return "not counted yet; len() scans the headers once"


def _order_is_costly(spec: DatasetSpec) -> bool:
    """Whether finding the first rows would take a scan, or a download of all the records before them."""
    if _knows_length(spec.node):
        return False
    return spec.split != UNSPLIT or any(map(_reorders, spec.node.walk()))


def _reorders(step: Node) -> bool:
    skips_rows = getattr(step, "first", 0)
    return bool(step.label in _ORDERING_LABELS or step.shuffle or fixed_part(step) or skips_rows)


def _makes_rows(step: Node) -> bool:
    """Whether it is the step that turns a source's records into rows."""
    return isinstance(step, Map) and not any(below.handles_rows for below in step.child.walk())


def _in_stored_order(spec: DatasetSpec) -> DatasetSpec:
    """The first source and its decoder, and no other step."""
    decoder = next(filter(_makes_rows, spec.node.walk()), None)
    source = replace(sources_of(decoder or spec.node)[0], shuffle=None)
    return replace(spec, node=decoder.with_inputs(source) if decoder else source, split=UNSPLIT)


def _within_the_remote_limit(node: Node) -> Node:
    def bounded(step: Node) -> Node:
        if not decoder_of(step) or not (sources := sources_of(step)) or not sources[0].is_remote:
            return step
        records = sources[0].limits.remote_scan_bytes // max(sources[0].row_bytes, 1)
        return step.with_inputs(Map(step.inputs[0], _AtMost(max(records, _FEWEST_LOOKED_AT))))

    return node.map_tree(bounded)


def _read(spec: DatasetSpec, shown: list[Shown]) -> None:
    """Add the first rows to `shown`, which keeps them if a later one raises."""
    node = _within_the_remote_limit(with_encoded_images(spec))
    count = rows_to_show(node, _RECORDS)
    with Session() as session:
        context = Context(session, error_budget=_DamageNotes(shown))
        if not node.shuffles() and (source := next(iter(sources_of(node)), None)):
            context = costs.frugal(context, source.row_bytes, source.limits, _RECORDS)
        start = node.streamer.start(context, Consumer(*spec.split, remainder=spec.remainder))
        for row in node.streamer.resume(context, start).rows:
            shown.append(row)
            if len(shown) >= count:
                return


def _first_rows(spec: DatasetSpec) -> str:
    """The first rows to show. An error ends a stream, so after one they are read again, past the damage."""
    skipping = replace(spec, node=with_decoders(spec.node, lambda decoder: replace(decoder, skips=True)))
    if records_per_row(spec.node) > 1:  # a batch has no room for a skipped record
        skipping = _in_stored_order(skipping)
    for attempt in (spec, skipping):
        shown: list[Shown] = []
        try:
            _read(attempt, shown)
            break
        except RECORD_ERRORS as error:
            shown.append(error)
        except _EnoughError as reason:
            return rows_html(shown, range(_RECORDS)) + markup.note(str(reason))
    return rows_html(shown, range(len(shown)))


def _first_rows_html(spec: DatasetSpec) -> str:
    try:
        if _order_is_costly(spec):
            return _first_rows(_in_stored_order(spec)) + markup.note(_STORED_ORDER)
        return _first_rows(spec)
    except Exception as error:  # a display must not fail, and the error is what the user needs to see
        return markup.note(f"The first rows cannot be read: {error}")


def dataset_html(spec: DatasetSpec) -> str:
    sizes = [source.stored_bytes for source in sources_of(spec.node)]
    facts = {
        "shards": f"{shard_count(spec.node):,}",
        "size": "not listed" if None in sizes else markup.size_text(sum(filter(None, sizes))),
        "length": _length(spec),
        "pipeline": spec.node.signature(),
    }
    if spec.whole_split != UNSPLIT:
        facts["rank"] = f"{spec.whole_split.rank} of {spec.whole_split.world_size}"
    features = {name: str(feature) for name, feature in (spec.features or {"features": "unknown"}).items()}
    summary = markup.side_by_side([markup.facts(facts), markup.facts(features)], gap=24)
    return markup.panel("Streaming dataset", summary, _first_rows_html(spec))
