"""Label entropy per batch, on shards that are sorted by label."""

import random
import tracemalloc

import data
import numpy as np
import peers
import webdataset
from measure import require_same

RECORDS, SHARDS, BATCH, BUFFER, PAYLOAD = 20_000, 20, 64, 1000, 16_000


def entropy(labels):
    batches = np.reshape(labels[: len(labels) // BATCH * BATCH], (-1, BATCH))
    shares = [np.unique(batch, return_counts=True)[1] / BATCH for batch in batches]
    return np.mean([-(share * np.log2(share)).sum() for share in shares])


def measured(rows):
    tracemalloc.start()
    order = [row["cls"] for row in rows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array(order), peak


def run(root):
    each, files = RECORDS // SHARDS, [str(root / "sorted" / f"{shard:02d}.tar") for shard in range(SHARDS)]
    for shard in range(SHARDS):
        numbers = range(shard * each, (shard + 1) * each)
        members = (
            (f"{n:06d}.{field}", body) for n in numbers for field, body in (("bin", bytes(PAYLOAD)), ("cls", b"%d" % n))
        )
        data.write_tar(root / "sorted" / f"{shard:02d}.tar", members)
    ours = peers.ours(files)
    len(ours)
    shufflers = {
        "stock datasets": lambda size: peers.stock(files).shuffle(seed=0, buffer_size=size),
        "webdataset": lambda size: (
            webdataset.WebDataset(files, shardshuffle=SHARDS, seed=0)
            .shuffle(size, initial=size, rng=random.Random(0))
            .decode()
        ),
    }
    results = {f"hf_shardsafe, buffer {BUFFER}": measured(ours.shuffle(seed=0, buffer_size=BUFFER))}
    ((_, allowance),) = results.values()
    for name, shuffled in shufflers.items():
        results[f"{name}, buffer {BUFFER}"] = _, peak = measured(shuffled(BUFFER))
        if peak < allowance:  # give the peer the memory that our read buffer takes
            size = BUFFER + (allowance - peak) // PAYLOAD
            results[f"{name}, buffer {size}"] = measured(shuffled(size))
    results["a true permutation"] = np.random.default_rng(0).permutation(RECORDS), RECORDS * PAYLOAD
    require_same({name: sorted(order) for name, (order, _) in results.items()})
    print(
        f"\nLabel entropy in batches of {BATCH}, in bits\n  {'':34}{'peak MB':>8}   10 labels  100 labels  1,000 labels"
    )
    for name, (order, peak) in results.items():
        bits = "".join(f"{entropy(order * labels // RECORDS):12.2f}" for labels in (10, 100, 1000))
        print(f"  {name:34}{peak / 1e6:8.0f}{bits}")
