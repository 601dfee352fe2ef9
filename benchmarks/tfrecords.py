"""Examples of 300 integers, 200 floats and a label, against the tfrecord package, per CPU second."""

import numpy as np
import tfrecord
from measure import drain, race, report, require_same

import hf_shardsafe

RECORDS = 30_000


def run(root):
    path, random = str(root / "numbers.tfrecord"), np.random.default_rng(0)
    writer = tfrecord.TFRecordWriter(path)
    for number in range(RECORDS):
        tokens, weights = random.integers(0, 50_000, 300).tolist(), random.random(200).tolist()
        writer.write({"tokens": (tokens, "int"), "weights": (weights, "float"), "label": (number, "int")})
    writer.close()

    def ours():
        return hf_shardsafe.load_dataset("tfrecord", data_files=path, split="train", streaming=True)

    readers = {
        "hf_shardsafe, numpy format": lambda: ours().with_format("numpy"),
        "tfrecord (numpy, no CRC checks)": lambda: tfrecord.tfrecord_loader(path, None),
        "hf_shardsafe, Python lists": ours,
    }
    require_same(
        {
            name: [{k: np.asarray(v, float).tobytes() for k, v in row.items()} for row in read()]
            for name, read in readers.items()
        }
    )
    report(
        f"TFRecord: {RECORDS:,} records, CPU time",
        race({n: lambda r=r: drain(r()) for n, r in readers.items()}, budget=8),
        RECORDS,
    )
