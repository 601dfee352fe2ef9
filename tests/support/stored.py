"""The datasets behind tests/samples/states-v1.json."""

from datasets import concatenate_datasets, interleave_datasets

from support.shards import load, write_shards


def write_data(folder):
    write_shards(folder / "small", [350, 200, 50])
    write_shards(folder / "large", [250, 150], first=1000, payload=12_000)
    return folder


def shuffled(folder, name="small", **options):
    return load(folder / name / "shard*", columns=["cls"], **options).shuffle(seed=5, buffer_size=150)


DATASETS = {
    "in order": lambda folder: load(folder / "small" / "*.tar"),
    "shuffled": shuffled,
    "large records": lambda folder: shuffled(folder, "large"),
    "global": shuffled,
    "skip": lambda folder: shuffled(folder).skip(77),
    "repeat": lambda folder: shuffled(folder).take(200).repeat(2),
    "mix": lambda folder: interleave_datasets([shuffled(folder), shuffled(folder, "large")], [0.3, 0.7], seed=1),
    "concatenate": lambda folder: concatenate_datasets([shuffled(folder), shuffled(folder, "large")]).shuffle(seed=2),
    "filter": lambda folder: shuffled(folder).filter(lambda row: row["cls"] % 3),
    "batched map": lambda folder: shuffled(folder).map(dict, batched=True, batch_size=7).shuffle(seed=3, buffer_size=9),
    "bytes": lambda folder: shuffled(folder, "large", index="off"),
    "bytes in order": lambda folder: load(folder / "small" / "*.tar", index="off"),
}
_SECOND = {"batch_size": 7, "num_workers": 2, "rank": 2, "world_size": 5}
#: The topologies of an epoch, for each kind of order. The last one resumes.
LOADERS = {
    "planned": [{"batch_size": 4, "num_workers": 2, "rank": 0, "world_size": 3}, {"batch_size": 3}, _SECOND],
    "global": [{"batch_size": 9, "global_order": True}, {**_SECOND, "global_order": True}],
    "agreed": [_SECOND, _SECOND],
}
