"""What OUTPUT means for `pack` and `repack`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from hf_shardsafe.errors import ShardSafeError, warn
from hf_shardsafe.formats.base import Format
from hf_shardsafe.storage.shard import StorageConfig
from hf_shardsafe.views.markup import count_text
from hf_shardsafe.writing.output import OutputFolder, Written
from hf_shardsafe.writing.spool import ShardSizing


def output_folder(arguments: Namespace, shard_format: Format, storage: StorageConfig) -> OutputFolder:
    if arguments.shards and arguments.shard_size:
        warn(f"--shard-size is ignored, since --shards {arguments.shards} decides the size. Pass only one of them.")
    sizing = ShardSizing(shards=arguments.shards) if arguments.shards else ShardSizing(shard_size=arguments.shard_size)
    output = OutputFolder(arguments.output, shard_format, storage, sizing, overwrite=arguments.overwrite)
    if os.path.isdir(arguments.source) and output.path.is_relative_to(Path(arguments.source).resolve()):
        raise ShardSafeError(
            "OUTPUT lies inside SOURCE, which would then hold every record twice. Choose another place."
        )
    return output


def described(written: Written) -> dict[str, object]:
    return {"output": written.folder, "shards": len(written.shards), "records": written.records}


def summary(written: Written) -> str:
    records, shards = count_text(sum(written.records.values()), "record"), count_text(len(written.shards), "shard")
    by_split = ", ".join(f"{split} {count:,}" for split, count in written.records.items())
    return f"wrote {records} in {shards} to {written.folder} ({by_split})"
