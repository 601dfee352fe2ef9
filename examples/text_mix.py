"""python text_mix.py

Parquet, JSON Lines and tars are tokenized, packed and mixed by tokens. Three ranks read the mix and save a state. Two
ranks then go on from it with other weights. Every word of the made-up texts is another token, so that the end of the
script can check that none came twice and none was passed over.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import digits
import torch.distributed as dist

import hf_shardsafe

FILES = {"web": ("parquet", "*.parquet"), "books": ("json", "*.jsonl"), "captions": ("webdataset", "*.tar")}
JOBS = [(3, [0.6, 0.3, 0.1]), (2, [0.2, 0.2, 0.6])]  # ranks and weights
BLOCK_SIZE, BATCH_SIZE, STEPS = 64, 4, 25
IDS_PER_TEXT, IDS_PER_SOURCE = 1000, 10**7


def tokenize(batch: dict) -> dict:
    """With transformers, this is `tokenizer(batch["txt"])`."""
    return {"input_ids": [list(map(int, text.split())) for text in batch["txt"]]}


def make_loader(folder: Path, weights: list[float]) -> hf_shardsafe.DataLoader:
    sources = []
    for name, (builder, pattern) in FILES.items():
        files = str(folder / name / pattern)
        texts = hf_shardsafe.load_dataset(builder, data_files=files, split="train", streaming=True)
        documents = texts.shuffle(seed=0).map(tokenize, batched=True, batch_size=50).repeat(None)
        sources.append(hf_shardsafe.token_blocks(documents, "input_ids", BLOCK_SIZE, positions=True))
    mix = datasets.interleave_datasets(sources, weights, seed=0)  # all rows are of one length, so these weigh tokens
    return hf_shardsafe.DataLoader(mix, batch_size=BATCH_SIZE)


def train(folder: Path, job: int) -> None:
    loader, checkpoint = make_loader(folder, JOBS[job][1]), folder / "loader.json"
    if job:
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    tokens = []
    for batch in islice(loader, STEPS):
        tokens += batch["input_ids"].flatten().tolist()  # a model also gets batch["position_ids"]
    if dist.get_rank() == 0:
        checkpoint.write_text(json.dumps(loader.state_dict()))
    (folder / f"tokens-{job}-{dist.get_rank()}.json").write_text(json.dumps(tokens))
    dist.barrier()


def write_texts(folder: Path) -> None:
    def texts(source: int, count: int, longest: int):
        for number in range(count):
            first = source * IDS_PER_SOURCE + number * IDS_PER_TEXT
            words = range(first, first + random.Random(first).randint(1, longest))
            yield {"txt": " ".join(map(str, words))}

    datasets.Dataset.from_list(list(texts(0, 600, 200))).to_parquet(folder / "web" / "0.parquet")
    datasets.Dataset.from_list(list(texts(1, 100, 900))).to_json(folder / "books" / "0.jsonl")
    hf_shardsafe.write(texts(2, 3000, 20), folder / "captions", shards=2)


def main(folder: Path) -> None:
    datasets.disable_progress_bars()
    for name in ("web", "books"):
        (folder / name).mkdir()
    write_texts(folder)
    seen = Counter()
    for job, (ranks, _) in enumerate(JOBS):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([*torchrun, f"--nproc-per-node={ranks}", __file__, folder, str(job)], check=True)
        tokens = [token for path in folder.glob(f"tokens-{job}-*") for token in json.loads(path.read_text())]
        by_source = Counter(token // IDS_PER_SOURCE for token in tokens)
        shares = (f"{name} {by_source[source] / len(tokens):.0%}" for source, name in enumerate(FILES))
        print(f"{ranks} ranks: {', '.join(shares)}")
        seen.update(tokens)
    passed_over = sum(token % IDS_PER_TEXT > 0 and token - 1 not in seen for token in seen)
    print(f"{seen.total()} tokens: {seen.total() - len(seen)} repeated, {passed_over} gaps inside a text")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(Path(sys.argv[1]), int(sys.argv[2]))
        digits.leave_job()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
