"""python length_batches.py [SHARDS]

Texts of like length in batches of up to 2,048 tokens. SHARDS is a folder or a repo whose records have `txt`. Without
it, the paragraphs of Python's built-in help are used. For speech, give each clip's seconds as its length.
"""

import sys
import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence

import hf_shardsafe

MAX_TOKENS, LONGEST_TEXT = 2048, 512


def tokenize(row: dict) -> dict:
    """A token for each byte. 0 is left for padding."""
    return {"tokens": [1 + byte for byte in row["txt"].encode()[:LONGEST_TEXT]]}


def pad(batch: dict) -> torch.Tensor:
    return pad_sequence([torch.tensor(tokens) for tokens in batch["tokens"]], batch_first=True)


def describe(name: str, batches) -> None:
    tensors = list(hf_shardsafe.DataLoader(batches, batch_size=None, collate_fn=pad))
    tokens = sum(int(tensor.count_nonzero()) for tensor in tensors)
    padding = 1 - tokens / sum(tensor.numel() for tensor in tensors)
    print(f"{name}: {tokens} tokens in {len(tensors)} batches, {padding:.0%} padding")


def main(shards: str) -> None:
    dataset = hf_shardsafe.load_dataset(shards, split="train", streaming=True).shuffle(seed=0).map(tokenize)
    describe("16 texts as they come", dataset.batch(16))
    by_length = hf_shardsafe.bucket_batches(dataset, length=lambda row: len(row["tokens"]), max_total=MAX_TOKENS)
    describe("by length", by_length)


def sample_records():
    from pydoc_data.topics import topics

    for topic, text in topics.items():
        for number, paragraph in enumerate(filter(str.strip, text.split("\n\n"))):
            yield {"__key__": f"{topic}-{number}", "txt": paragraph}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            hf_shardsafe.write(sample_records(), f"{folder}/shards")
            main(f"{folder}/shards")
