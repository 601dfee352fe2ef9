"""`metadata`: the small fields of every record, as a table."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_shardsafe.decode.conform import MisfitError, fitter, storage_type
from hf_shardsafe.decode.inference import Shape
from hf_shardsafe.decode.tables import misfit
from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.pipeline.chunks import Chunks
from hf_shardsafe.pipeline.filter import judges_each_row
from hf_shardsafe.plan.hashing import digest
from hf_shardsafe.storage.session import Session
from hf_shardsafe.tables.cache import cached_folder
from hf_shardsafe.tables.published import Rows
from hf_shardsafe.tables.shard_rows import ShardSet, remember_keys, shard_rows
from hf_shardsafe.tables.small_fields import SIZE_SUFFIX, SOUND, Piece
from hf_shardsafe.tables.sources import Leaf, leaves
from hf_shardsafe.tables.values import common_columns, feature_of, from_array, reshaped, with_exact_json, with_features

_TABLE = "metadata.arrow"
_COUNTS = "counts.npy"


def metadata(dataset: datasets.IterableDataset) -> datasets.Dataset:
    """A memory-mapped table with a row for each record, in stored order, and no media.

    It has `__key__`, `__url__`, the small fields (JSON, text, labels) as the shards store them, and the size of each
    other member, as in `jpg_bytes`. It comes from the table that `hf-shardsafe index --metadata` has published, or
    else from the shards, within the scan limits. Either way it is built once on a machine.

    Args:
        dataset: A streaming dataset of tar shards, or a subset of one. `map`, `shuffle` and `join` do not change
            the table.

    Example:
        >>> meta = hf_shardsafe.metadata(ds)
        >>> good = meta.filter(lambda row: row["json"]["score"] > 5)
        >>> ds = hf_shardsafe.subset(ds, good)
    """
    spec = spec_of(dataset, "metadata()")
    if any(step.counts_rows or judges_each_row(step) or isinstance(step, Chunks) for step in spec.node.walk()):
        raise ShardSafeError(
            "metadata() lists stored records, and cannot tell which of them filter(), take(), skip(), shard() or a "
            "batched map() keep. Call it on the dataset before those steps, and filter the table instead."
        )
    sources = leaves(spec, "metadata()")
    shard_sets = [leaf.shard_set for leaf in sources]
    described = [(shard_set.version, shard_set.small.identity) for shard_set in shard_sets]
    name = f"metadata-{digest(described)}" if all(shard_set.version for shard_set in shard_sets) else None
    folder = cached_folder(shard_sets[0].catalog.storage, name, partial(_build, shard_sets))
    table = datasets.Dataset.from_file(str(folder / _TABLE))
    table.info.features = with_exact_json(table.features)
    return _only_delivered(table, sources, np.load(folder / _COUNTS).tolist())


def _only_delivered(table: datasets.Dataset, sources: Sequence[Leaf], counts: Sequence[int]) -> datasets.Dataset:
    """The rows of the records that the stream delivers: not those outside a subset, or damaged and skipped."""
    keys = table.data.column("__key__")
    if not keys.null_count and not any(leaf.selection for leaf in sources):
        return table
    masks = [
        leaf.selection.mask() if leaf.selection else np.ones(count, bool)
        for leaf, count in zip(sources, counts, strict=True)
    ]
    chosen, sound = np.concatenate(masks), keys.is_valid().to_numpy()
    if damaged := np.count_nonzero(chosen & ~sound):
        warn(f"The table leaves out {damaged:,} damaged record(s). `hf-shardsafe verify` lists them.")
    return table.select(np.flatnonzero(chosen & sound), keep_in_memory=True)


def _columns(shard_set: ShardSet, by_shard: Sequence[Sequence[Rows]]) -> dict[str, Shape]:
    """The shapes of the columns that this stream selects. A published table has every field."""
    small = shard_set.small
    found = common_columns(rows.shapes for parts in by_shard for rows in parts)
    absent = {name: None for name in small.decode.features if small(name) and not name.startswith("__")}
    delivered = (
        name for name in found if small.is_delivered(name) or small.is_delivered(name.removesuffix(SIZE_SUFFIX))
    )
    return absent | {name: found[name] for name in delivered}


def _declared(column: pa.ChunkedArray, shape: Shape, name: str, feature: Any) -> pa.Array:
    """The column as the feature that the user or the card chose for it."""
    kind = datasets.Features({name: feature}).arrow_schema.field(0).type
    if kind == column.type and feature_of(shape) == feature:
        return column
    try:
        return pa.array(map(fitter(feature, declared=True), from_array(column, shape)), storage_type(kind))
    except MisfitError as error:
        raise misfit({}, name, error) from None


def _final_rows(rows: Rows, url: str, shapes: Mapping[str, Shape], declared: Mapping[str, Any]) -> pa.Table:
    table = rows.read()
    keys = table["__key__"]
    if SOUND in table.column_names:
        keys = pc.if_else(table[SOUND], keys, None)
    columns = reshaped(table, rows.shapes, shapes)
    for name, feature in declared.items():
        columns[name] = _declared(columns[name], shapes[name], name, feature)
    return pa.table({"__key__": keys, "__url__": pa.repeat(url, len(table)), **columns})


def _build(shard_sets: Sequence[ShardSet], folder: Path) -> None:
    with Session() as session, tempfile.TemporaryDirectory(dir=folder) as scratch:
        found = [
            shard_rows(session, shard_set, Path(tempfile.mkdtemp(dir=scratch)), keys_only=False)
            for shard_set in shard_sets
        ]
        shapes = common_columns(map(_columns, shard_sets, found))
        decodes = [shard_set.small.decode for shard_set in shard_sets]
        declared = {name: decode.features[name] for decode in decodes for name in shapes if name in decode.declared}
        features = {"__key__": datasets.Value("string"), "__url__": datasets.Value("string")}
        features |= {name: declared.get(name) or feature_of(shape) for name, shape in shapes.items()}
        schema = datasets.Features(features).arrow_schema
        with pa.ipc.new_stream(str(folder / _TABLE), schema) as writer:
            for shard_set, by_shard in zip(shard_sets, found, strict=True):
                for shard, parts in zip(shard_set.shards, by_shard, strict=True):
                    for rows in parts:
                        writer.write_table(with_features(_final_rows(rows, shard.public_url, shapes, declared), schema))
                if all(isinstance(rows, Piece) for parts in by_shard for rows in parts):
                    remember_keys(shard_set, by_shard)
        counts = [sum(rows.records for parts in by_shard for rows in parts) for by_shard in found]
        np.save(folder / _COUNTS, np.array(counts, np.int64))
