"""Numbered rows as Parquet and JSON Lines files."""

import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

SUFFIXES = {"parquet": "parquet", "json": "jsonl"}


def rows_of(first, count, text_bytes=8):
    """The text does not compress much, so that files have a size to speak of."""
    return [{"cls": n, "text": random.Random(n).randbytes(text_bytes // 2).hex()} for n in range(first, first + count)]


def write_rows(path, rows, **parquet_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **parquet_options)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_files(folder, kind, counts, text_bytes=8, group_rows=10):
    """The pattern of files with these counts. `kind` is the name of their builder."""
    for number, count in enumerate(counts):
        rows = rows_of(sum(counts[:number]), count, text_bytes)
        write_rows(folder / f"train-{number}.{SUFFIXES[kind]}", rows, row_group_size=group_rows)
    return f"{folder}/*.{SUFFIXES[kind]}"


def spoil_group(path, group):
    """Overwrites the start of a row group's last column."""
    row_group = pq.read_metadata(path).row_group(group)
    with path.open("r+b") as file:
        file.seek(row_group.column(row_group.num_columns - 1).data_page_offset)
        file.write(b"\xff" * 12)


def stock_rows(kind, files, **options):
    return datasets.load_dataset(kind, data_files=str(files), split="train", streaming=True, **options)
