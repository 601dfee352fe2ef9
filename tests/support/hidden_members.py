"""The shards and datasets behind tests/samples/hidden-v1, which release 0.1.0 wrote.

To that release, each shard's two hidden members were records. Its index and its states count them.
"""

from support.shard_cases import pack
from support.shards import load

HIDDEN_AFTER = (4, 25)


def write_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(2):
        members = []
        for number in range(30):
            members.append((f"s{shard}/{number:02d}.txt", b"text"))
            if number in HIDDEN_AFTER:
                members.append((f"s{shard}/h{number}/.swap.txt", b"hidden"))
        (folder / f"{shard}.tar").write_bytes(pack(members))
    return folder


def keys(rows):
    return [row["__key__"] for row in rows]


DATASETS = {
    "in order": lambda folder: load(folder / "*.tar"),
    "shuffled": lambda folder: load(folder / "*.tar").shuffle(seed=1, buffer_size=20),
    "filter": lambda folder: load(folder / "*.tar").filter(lambda row: not row["__key__"].endswith("7")),
    "bytes": lambda folder: load(folder / "*.tar", index="off"),
    "bytes shuffled": lambda folder: load(folder / "*.tar", index="off").shuffle(seed=1, buffer_size=20),
}
LOADER = {"batch_size": 4, "rank": 1, "world_size": 2}
