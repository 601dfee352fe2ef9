"""Pipelines with lambdas and local functions, in spawned workers."""

import json
import sys
import threading

import torch

import hf_shardsafe

LOCK = threading.Lock()  # which no pickler can send


def doubled(row):
    with LOCK:
        return {"cls": 2 * row["cls"]}


class Data:
    def __init__(self, files):
        self.step, self.calls = 100, torch.zeros(1).share_memory_()

        def counted(row):
            return self.calls.add_(1) > 0

        rows = hf_shardsafe.load_dataset("webdataset", data_files=files, split="train", streaming=True).take(4)
        self.rows = rows.map(doubled).map(lambda row: {"cls": row["cls"] + self.step}).filter(counted)


if __name__ == "__main__":
    data = Data(sys.argv[1])
    options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": "spawn"}
    functions = {"collate_fn": lambda rows: [row["cls"] for row in rows], "worker_init_fn": lambda worker: None}
    ours = hf_shardsafe.DataLoader(data.rows, **options, **functions)
    plain = torch.utils.data.DataLoader(data.rows, **options)
    print(json.dumps([list(ours), [batch["cls"].tolist() for batch in plain], int(data.calls)]))
