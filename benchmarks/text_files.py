"""Parquet and JSON Lines of 1 KB rows: rates per CPU second, the bytes that ranks fetch, and memory."""

import datasets
import loopback
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.distributed import split_dataset_by_node
from measure import drain, race, report, require_same
from support.hub_mock import HubMock

import hf_shardsafe

ROWS, FILES, GROUP_ROWS = 200_000, 4, 1000
RANKS = 4
PEAK_MEMORY = """
import torch, hf_shardsafe.hf.registration  # or the first dataset would import them
before = memory("VmRSS")
options = {"split": "train", "streaming": True, "limits": {"buffer_bytes": arguments["limit"] << 20}}
dataset = hf_shardsafe.load_dataset("parquet", data_files=arguments["files"], **options)
print([sum(1 for _ in dataset.shuffle(seed=0)), memory("VmHWM") - before])
"""


def documents(first, count):
    """Rows as web text has them: about 1 KB of words from a large vocabulary, and a few small fields."""
    random = np.random.default_rng(first)
    letters = np.random.default_rng(0).integers(97, 123, (5000, 5), dtype=np.uint8)
    words = np.hstack([letters, np.full((len(letters), 1), 32, np.uint8)])
    for number in range(first, first + count):
        text = words[random.integers(0, len(words), 155)].tobytes().decode()
        yield {"id": number, "text": text, "url": f"https://example.org/{number}", "score": number % 977 / 977}


def write(root):
    each = ROWS // FILES
    for name in ("parquet", "json"):
        (root / name).mkdir()
    for file in range(FILES):
        rows = list(documents(file * each, each))
        pq.write_table(pa.Table.from_pylist(rows), root / "parquet" / f"{file}.parquet", row_group_size=GROUP_ROWS)
        (root / "json" / f"{file}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def bare_parquet(folder):
    for path in sorted(folder.glob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches(GROUP_ROWS, use_threads=False):
            yield from batch.to_pylist()


def bare_json(folder):
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as file:
            for line in file:
                yield orjson.loads(line)


def tuned_json(folder):
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb", buffering=1 << 18) as file:
            yield from map(orjson.loads, file)


def zephon(folder, shuffle):
    """Tuned: no threads, and long fetches, since each goes through a JSON Lines file from its start."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    order = {"shuffle_shards": shuffle, "shuffle_block_size": 1000 if shuffle else None}
    work = StaticMixtureWorkSource([Dataset.from_path("all", str(folder))], {"all": 1.0}, chunk_size=10_000, **order)
    pipeline = Pipeline(work).fetch(1, max_batch=10_000).options(runner="inline", deterministic=False)
    return (record.payload for record in pipeline)


def rates(root):
    for name, bare in (("parquet", bare_parquet), ("json", bare_json)):
        folder = root / name

        def load(library, name=name, folder=folder, **options):
            return library.load_dataset(
                name, data_files=f"{folder}/*.{name}*", split="train", streaming=True, **options
            )

        in_order = {
            "hf_shardsafe": lambda: load(hf_shardsafe),
            "pyarrow" if name == "parquet" else "orjson": lambda bare=bare, folder=folder: bare(folder),
            "stock datasets": lambda: load(datasets),
            "Zephon": lambda folder=folder: zephon(folder, shuffle=False),
        }
        if name == "json":
            in_order["orjson, large buffer and map()"] = lambda folder=folder: tuned_json(folder)
            in_order["hf_shardsafe, cut by bytes"] = lambda: load(hf_shardsafe, index="off")
        shuffled = {
            "hf_shardsafe": lambda: load(hf_shardsafe).shuffle(seed=0),
            "stock datasets": lambda: load(datasets).shuffle(seed=0),
            "Zephon": lambda folder=folder: zephon(folder, shuffle=True),
        }
        for order, readers in (("in order", in_order), ("shuffled", shuffled)):
            require_same(
                {who: sorted((row["id"], hash(row["text"])) for row in read()) for who, read in readers.items()}
            )
            seconds = race({who: lambda read=read: drain(read()) for who, read in readers.items()}, budget=5)
            report(f"{name}, {order}: {ROWS:,} rows, CPU time", seconds, ROWS)


def fetched(root):
    print(f"\nThe bytes that {RANKS} shuffled ranks fetch together, each with its own cache, over the files' size")
    (root / "one group").mkdir()
    whole = pq.read_table(root / "parquet")
    pq.write_table(whole, root / "one group" / "0.parquet", row_group_size=ROWS)
    cases = [("parquet", {}), ("one group", {}), ("parquet", {"columns": ["id"]}), ("json", {})]
    for number, (folder, options) in enumerate(cases):
        paths = sorted((root / folder).glob("[0-9].*"))
        with HubMock(root / folder) as hub:
            files, seen = [f"{hub.files_url}/{path.name}" for path in paths], set()
            for rank in range(RANKS):
                settings = {
                    "split": "train",
                    "streaming": True,
                    "cache_dir": root / f"cache-{number}-{rank}",
                    **options,
                }
                ds = hf_shardsafe.load_dataset("json" if folder == "json" else "parquet", data_files=files, **settings)
                seen.update(row["id"] for row in split_dataset_by_node(ds.shuffle(seed=0), rank, RANKS))
            require_same({"all": set(range(ROWS)), "read": seen})
            ratio = hub.stats()["body_bytes"] / sum(path.stat().st_size for path in paths)
            print(f"  {folder:10} {options or ''!s:22} {ratio:.3f}x", flush=True)


def peak_memory(root):
    print("\nA shuffled epoch: peak resident memory over that before load_dataset")
    (root / "large pages").mkdir()
    random = np.random.default_rng(0)
    for file in range(20):
        pictures = [{"picture": {"bytes": random.bytes(100_000)}} for _ in range(300)]
        pq.write_table(pa.Table.from_pylist(pictures), root / "large pages" / f"{file}.parquet")
    for folder in ("parquet", "one group", "large pages"):
        for limit in (512, 128):
            rows, peak = loopback.run_program(PEAK_MEMORY, files=f"{root}/{folder}/*.parquet", limit=limit)
            print(f"  {folder:12} {rows:8,} rows, buffer_bytes of {limit} MiB: {peak:4.0f} MiB", flush=True)


def run(root):
    root = root / "text files"
    root.mkdir()
    write(root)
    rates(root)
    fetched(root)
    peak_memory(root)
