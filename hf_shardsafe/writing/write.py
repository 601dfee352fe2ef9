"""`write`: rows to even, indexed tar shards with a card."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import datasets
import pyarrow as pa

from hf_shardsafe import compat
from hf_shardsafe.decode.aliases import Feature
from hf_shardsafe.distributed import job
from hf_shardsafe.distributed.job import UNSPLIT
from hf_shardsafe.errors import JobError, ShardSafeError, printable
from hf_shardsafe.formats.tar.format import Tar
from hf_shardsafe.hf.builder.options import cache_folder
from hf_shardsafe.hf.dataset.streaming import StreamingDataset, spec_of
from hf_shardsafe.hf.transforms.decoders import decoders_in, retargeted
from hf_shardsafe.limits import Limits
from hf_shardsafe.pipeline.map import mapped
from hf_shardsafe.pipeline.source import sources_of
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.tables.inputs import with_plain_types
from hf_shardsafe.writing.media import KeepStoredMedia
from hf_shardsafe.writing.meeting import Meeting
from hf_shardsafe.writing.members import Layout, RowEncoder, holds_media
from hf_shardsafe.writing.output import OutputFolder, Written
from hf_shardsafe.writing.parts import Part, drop_padding, make_keys_unique
from hf_shardsafe.writing.spool import ShardSizing

_TABLE_ROWS = 16

Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Input:
    """One split's rows, as this rank writes them."""

    rows: Rows
    features: datasets.Features | None = None
    #: Names the data, if this rank's rows are a share that `write` has cut from it.
    divided: str = ""


def write(
    rows: Rows | Mapping[str, Rows],
    folder: str | os.PathLike[str],
    *,
    split: str = "train",
    shards: int | None = None,
    shard_size: int | None = None,
    overwrite: bool = False,
    all_ranks: bool = True,
    limits: Mapping[str, float] | None = None,
) -> Written:
    """Write rows as even, indexed tar shards with a dataset card. The folder appears only when it is whole.

    A column keeps its name if that is an extension (`jpg`, `json`), and else gets one: `caption` is read back as
    `caption.txt`. Media that no step changed keeps its stored bytes, under the extension of their format. `__key__`
    names a record; rows without one are numbered.

    Args:
        rows: A `Dataset`, a stream, a pandas or Arrow table, any iterable of dicts, or a dict of such splits.
        folder: A local folder that is new or empty.
        split: The name of the split, if `rows` is one split.
        shards: The number of shards in each split.
        shard_size: About how many bytes a shard has, in place of `shards`. The default is 1 GB.
        overwrite: Replace an earlier output in `folder`.
        all_ranks: Under torchrun, every rank calls `write` with its own rows and one shared folder, and a stream
            of this package that is not yet split is split here. Pass False to write from this process alone.
        limits: As in `load_dataset`. `wait_seconds` is how long to wait for a rank that writes nothing.

    Returns:
        The `folder`, the number of `records` in each split, and the paths of the `shards`.

    Example:
        >>> rows = ({"__key__": row["__key__"], "npy": embed(row["jpg"])} for row in ds)
        >>> hf_shardsafe.write(rows, "embeddings").records
        {'train': 103}
    """
    rank, world_size = job.live() if all_ranks else UNSPLIT
    splits = rows if isinstance(rows, Mapping) else {split: rows}
    storage = StorageConfig(limits=Limits.from_option(limits), cache_dir=cache_folder(None))
    with OutputFolder(folder, Tar(), storage, ShardSizing(shards, shard_size), overwrite=overwrite) as output:
        if world_size == 1:
            return write_alone(_inputs(splits, rank, world_size), output)
        meeting = Meeting(output.work, output.scratch, rank, world_size, storage.limits.wait_seconds)
        try:
            meeting.join()
            return _write_together(_inputs(splits, rank, world_size), output, meeting, rank)
        except BaseException as error:
            meeting.fail(error)
            raise


def _inputs(splits: Mapping[str, Rows], rank: int, world_size: int) -> dict[str, Input]:
    return {checked_split_name(name): _input(rows, rank, world_size) for name, rows in splits.items()}


def checked_split_name(name: object) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*", str(name)) or str(name) == "all":
        raise ShardSafeError(printable(f"'{name}' cannot name a split. Use letters, digits and underscores."))
    return str(name)


def _input(rows: Any, rank: int, world_size: int) -> Input:
    """The rows in their plainest form, with media left undecoded where no step needs it decoded."""
    if isinstance(rows, StreamingDataset):
        return _stream_input(rows, rank, world_size)
    if hasattr(rows, "iloc") or isinstance(rows, pa.Table):
        rows = _as_dataset(rows)
    if isinstance(rows, datasets.Dataset):
        shown = rows.format
        if shown["type"] == "custom":  # the transform makes the rows
            return Input(rows)
        if not shown["output_all_columns"]:
            rows = rows.select_columns(shown["columns"])
        return Input(_undecoded_rows(rows), rows.features)
    if isinstance(rows, datasets.IterableDataset):
        rows = rows.with_format(None)
        return Input(rows.decode(False) if holds_media(rows.features) else rows, rows.features)
    return Input(rows)


def _as_dataset(table: Any) -> datasets.Dataset:
    try:
        if isinstance(table, pa.Table):
            return datasets.Dataset(with_plain_types(table))
        return datasets.Dataset.from_pandas(table, preserve_index=any(table.index.names))
    except (ValueError, OverflowError, pa.ArrowException) as error:
        fix = "Convert that column, or pass the rows as a list of dicts."
        raise ShardSafeError(printable(f"`datasets` cannot hold a column of the table ({error}). {fix}")) from None


def _undecoded_rows(dataset: datasets.Dataset) -> Iterator[dict[str, Any]]:
    def undecoded(feature: Feature) -> Feature:
        return replace(feature, decode=False) if isinstance(feature, compat.MEDIA) else feature

    features = datasets.Features(compat.visit_features(dict(dataset.features), undecoded))
    for table in dataset.with_format("arrow").iter(_TABLE_ROWS):
        yield from map(features.decode_example, table.to_pylist())


def _stream_input(stream: StreamingDataset, rank: int, world_size: int) -> Input:
    # No rank waits for another's steps here, so none needs padding.
    spec = replace(spec_of(stream.with_format(None), "write()"), asked_remainder="keep")
    if spec.node.is_endless:
        raise ShardSafeError("This stream repeats without end, so it cannot be written. Call take(n) on it first.")
    divided = ""
    if world_size > 1 and spec.whole_split == UNSPLIT:
        spec = spec.split_again(rank, world_size)
        divided = f"{spec.node.signature()} of {[source.identity for source in sources_of(spec.node)]}"
    keep = KeepStoredMedia(stream.features or {}, skips=any(decoder.skips for decoder in decoders_in(spec.node)))
    # Arrays stay arrays, as for tensors. Making lists of them only costs time.
    stream = stream.derived(spec, mapped(retargeted(spec.node, "tensors"), keep))
    return Input(stream, stream.features, divided)


def _spooled(inputs: Mapping[str, Input], output: OutputFolder, rank: int | None) -> dict[str, Part]:
    return {name: Part.of(one.rows, RowEncoder(one.features), output, rank) for name, one in inputs.items()}


def write_alone(inputs: Mapping[str, Input], output: OutputFolder) -> Written:
    return _assemble(inputs, [_spooled(inputs, output, None)], output)


def _write_together(inputs: Mapping[str, Input], output: OutputFolder, meeting: Meeting, rank: int) -> Written:
    watched = {name: replace(one, rows=meeting.watching(one.rows)) for name, one in inputs.items()}
    by_rank = [_spooled(watched, output, rank)]
    splits = {name: one.divided for name, one in inputs.items()}
    if rank:
        saved = {name: part.saved(output.work) for name, part in by_rank[0].items()}
        return Written(**meeting.report({"splits": splits, "parts": saved}))
    for other, report in enumerate(meeting.collect(), 1):
        if report["splits"] != splits:
            raise JobError(
                f"Ranks 0 and {other} were given different splits or streams, so their shares do not make a whole. "
                "Give all ranks the same stream, or pass iter(stream) where each rank has loaded files of its own."
            )
        by_rank.append({name: Part.loaded(output.work, **saved) for name, saved in report["parts"].items()})
    with meeting.busy():
        written = _assemble(inputs, by_rank, output)
    meeting.conclude(asdict(written))
    return written


def _assemble(inputs: Mapping[str, Input], by_rank: Sequence[Mapping[str, Part]], output: OutputFolder) -> Written:
    layout = Layout()
    for name, one in inputs.items():
        parts = [of_rank[name] for of_rank in by_rank]
        for part in parts:
            layout.update(part.layout)
        drop_padding(parts, may_be_padded=len(parts) > 1 and not one.divided)
        make_keys_unique(parts)
        output.add_split(name, [part.spool for part in parts])
    layout.mention_formats()
    return output.finish(layout.features(), with_metadata=True)
