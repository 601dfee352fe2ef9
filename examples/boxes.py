"""A dataset script: tar shards with one more kind of member.

Put it in the dataset's repo, named after the repo. datasets 3.6 then runs it through
`load_dataset(repo, trust_remote_code=True)`. Later versions refuse scripts, so there it is imported:

    Boxes(base_path="hf://datasets/org/boxes").as_streaming_dataset("train")
"""

import csv
from typing import ClassVar

import hf_shardsafe


def read_boxes(data: bytes) -> list[dict]:
    rows = csv.reader(data.decode().splitlines())
    return [{"label": label, "box": [float(edge) for edge in edges]} for label, *edges in rows]


class Boxes(hf_shardsafe.WebDataset):
    DATA_FILES: ClassVar = {"train": "data/train-*.tar"}
    DECODERS: ClassVar = {**hf_shardsafe.WebDataset.DECODERS, "csv": read_boxes}
