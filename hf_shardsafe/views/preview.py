"""What a notebook shows for a dataset. It reads the first rows and never scans."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from hf_shardsafe.decode.output_format import OutputFormat
from hf_shardsafe.hf.dataset.spec import UNSPLIT, DatasetSpec
from hf_shardsafe.pipeline.node import catalogs
from hf_shardsafe.pipeline.position import Consumer
from hf_shardsafe.reader.context import reading
from hf_shardsafe.views import markup

_ROWS = 5
_ORDERING_LABELS = ("shuffle", "interleave", "split", "cycle", "token_blocks", "skip")


def _length(spec: DatasetSpec) -> str:
    sources = catalogs(spec.node)
    if any(catalog.known.level == "bytes" for catalog in sources):
        return "unknown until the shards are indexed (hf-shardsafe index)"
    if not spec.is_counted:
        return "unknown, since a step changes the count"
    if all(catalog.counted for catalog in sources) and (length := spec.length()) is not None:
        return markup.count_text(length, "row")
    return "not counted yet; len() scans the headers once"


def _first_rows(spec: DatasetSpec) -> str:
    needs_counts = any(
        node.label in _ORDERING_LABELS or getattr(node, "first", 0) or node.fixed_part for node in spec.node.walk()
    )
    node, note, consumer = spec.node, "", Consumer(*spec.split, remainder=spec.remainder)
    if (needs_counts or spec.split != UNSPLIT) and not all(
        c.counted or c.known.level == "bytes" for c in catalogs(node)
    ):
        # The order follows from the counts, so show the stored order in its place.
        stored = [step for step in node.walk() if hasattr(getattr(step, "op", None), "row_maker")]
        if not stored:
            return markup.note("Rows are shown once len() has counted the records.")
        source = next(step for step in stored[0].walk() if hasattr(step, "catalog"))
        spec = replace(spec, node=stored[0].with_inputs(source))
        note, consumer = markup.note("The first stored records, before any shuffle, split or transform."), Consumer()
    with reading() as context:
        streamer = spec.decoded_for(OutputFormat("arrow")).node.streamer
        rows = list(islice(streamer.resume(context, streamer.start(context, consumer)).rows, _ROWS))
    return markup.rows_table(rows) + note


def dataset_html(spec: DatasetSpec) -> str:
    sources = catalogs(spec.node)
    sizes = [catalog.listed_bytes for catalog in sources]
    facts = {
        "shards": f"{sum(len(catalog.shards) for catalog in sources):,}",
        "size": "not listed" if None in sizes else markup.size_text(sum(filter(None, sizes))),
        "length": _length(spec),
        "pipeline": spec.node.signature(),
    }
    if spec.whole_split != UNSPLIT:
        facts["rank"] = "{} of {}".format(*spec.whole_split)
    features = {name: str(feature) for name, feature in (spec.features or {"features": "unknown"}).items()}
    try:
        rows = _first_rows(spec)
    except Exception as error:  # a display must not fail, and the error is what the user needs to see
        rows = markup.note(f"The first rows cannot be read: {error}")
    return markup.panel("Streaming dataset", markup.columns(markup.facts(facts), markup.facts(features)), rows)
