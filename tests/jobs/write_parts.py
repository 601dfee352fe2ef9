"""Ranks that write together, with no process group."""

import os
import sys

import numpy as np
from datasets.distributed import split_dataset_by_node

import hf_shardsafe

files, folder = sys.argv[1:]
rank = int(os.environ["RANK"])
dataset = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True)

assert hf_shardsafe.write(dataset, f"{folder}/stream", shards=3).records == {"train": 103}

padded = split_dataset_by_node(dataset, rank, 2)
rows = ({"__key__": row["__key__"], "npy": np.full(2, row["cls"])} for row in padded)
assert hf_shardsafe.write(rows, f"{folder}/padded").records == {"train": 103}

try:
    hf_shardsafe.write(({"cls": 1 // (1 - rank)} for _ in range(2)), f"{folder}/failed")
except (ZeroDivisionError, hf_shardsafe.ShardSafeError) as error:
    print(f"rank {rank}: {error}\n", end="", flush=True)
