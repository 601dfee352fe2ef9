"""Chains of steps, each beside what it does to a plain list of numbers."""

import io
import json
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from datasets import Features, IterableDataset, Value, concatenate_datasets, interleave_datasets

import hf_shardsafe
from hf_shardsafe.hf.dataset.streaming import spec_of
from hf_shardsafe.sources.stock_shards import StockShards
from support.shard_cases import pack
from support.shards import flat, load, members_of, write_shards

COUNTS = [37, 0, 21, 3, 14]
TOTAL = sum(COUNTS)
SOUND = [number for number in range(TOTAL) if number not in (5, 36, 60)]
CHOSEN = [number for number in range(TOTAL) if number % 11 in (0, 1, 2, 5, 7) or number > 65]
BLOCK = 4
#: A seeded map adds a multiple of this to a number, which changes nothing that another step looks at.
DRAW = 3 * 10**6


def uneven_members(number):
    return members_of(number, payload=3000 * (number % 5 == 0))


def token_members(number):
    """The documents' tokens count up, in blocks of `BLOCK` that straddle the records and the shards."""
    first = sum(earlier % 7 for earlier in range(number))
    tokens = io.BytesIO()
    np.save(tokens, np.arange(first, first + number % 7))
    return [(f"{number:06d}.npy", tokens.getvalue())]


def numbered_blocks(documents):
    def number_of(row):
        first = int(row["npy"][0])
        assert first % BLOCK == 0
        assert list(row["npy"]) == list(range(first, first + BLOCK))
        return {"cls": first // BLOCK}

    blocks = hf_shardsafe.token_blocks(documents, "npy", BLOCK)
    return blocks.map(number_of, remove_columns=["npy"], features=Features({"cls": Value("int64")}))


def stock_rows(spans):
    for first, stop in spans:
        yield from ({"cls": number} for number in range(first, stop))


def from_a_generator(tars):
    """The same numbers in the same shards, read by the stock code."""
    spans = list(pairwise(accumulate(COUNTS, initial=0)))
    stock = IterableDataset.from_generator(stock_rows, Features({"cls": Value("int64")}), {"spans": spans})
    ours = hf_shardsafe.from_stock(stock)
    return ours.derived(replace(spec_of(ours, ""), asked_remainder=spec_of(tars, "").asked_remainder))


def chosen_records(dataset):
    return hf_shardsafe.subset(dataset, [f"{number:06d}" for number in CHOSEN])


class Source(NamedTuple):
    """`rows` are the numbers that it gives. `prepare` is a step that needs the dataset as it was loaded."""

    folder: str
    rows: Sequence[int] = range(TOTAL)
    options: Mapping = MappingProxyType({})
    prepare: Callable = lambda dataset: dataset


SOURCES = {
    "offsets": Source("plain"),
    "counts": Source("counted"),
    "bytes": Source("plain", options={"index": "off"}),
    "gzip": Source("packed"),
    "gzip bytes": Source("packed", options={"index": "off"}),
    "skipping": Source("broken", SOUND, {"on_error": "skip"}),
    "skipping bytes": Source("broken", SOUND, {"on_error": "skip", "index": "off"}),
    "stock": Source("plain", prepare=from_a_generator),
    "subset": Source("plain", CHOSEN, prepare=chosen_records),
    "gzip subset": Source("packed", CHOSEN, prepare=chosen_records),
    "token blocks": Source("tokens", range(sum(n % 7 for n in range(TOTAL)) // BLOCK), prepare=numbered_blocks),
}


def write_sources(folder):
    """Returns a function of a source's name and a remainder, which gives that dataset."""
    write_shards(folder / "plain", COUNTS, members=uneven_members)
    write_shards(folder / "packed", COUNTS, compress=True)
    write_shards(folder / "tokens", COUNTS, members=token_members)
    write_shards(folder / "counted", COUNTS)
    sizes = {f"shard-{number:03d}.tar": count for number, count in enumerate(COUNTS)}
    (folder / "counted" / "sizes.json").write_text(json.dumps(sizes))
    (folder / "broken").mkdir()
    damaged = [(f"{n}.cls", b"%d" % n if n in SOUND else b"x") for n in range(TOTAL)]
    (folder / "broken" / "shard-000.tar").write_bytes(pack(damaged))

    @cache
    def loaded(name, remainder):
        source = SOURCES[name]
        options = {"remainder": remainder, "cache_dir": folder, "max_error_rate": 1, **source.options}
        return source.prepare(load(folder / source.folder / "shard*", **options)).select_columns("cls")

    return loaded


def with_draws(dataset):
    return [row["cls"] for row in dataset]


def lone(dataset):
    return [number % DRAW for number in with_draws(dataset)]


def spread(numbers):
    """Gives no, one or two rows for each, as packing does."""
    return [number + 1000 * copy for number in numbers for copy in range(number % 3)]


def selection(select):
    """Which rows come first depends on the shuffle, so the model takes that order from one process."""

    def step(dataset, rows, n):
        order = lone(dataset)
        assert Counter(order) == Counter(rows)
        return select(dataset, order, n)

    return step


def halves(dataset, rows, n):
    first, second = dataset.shard(2, 0), dataset.shard(2, 1)
    assert Counter(lone(first) + lone(second)) == Counter(rows)
    return second, lone(second)


def shifted(dataset):
    return dataset.map(lambda row: {"cls": row["cls"] + 100_000}, features=dataset.features)


def mixed(dataset, rows, n):
    sources = [dataset.filter(lambda row: row["cls"] % 2), shifted(dataset)]
    both = interleave_datasets(sources, [0.3, 0.7], n, stopping_strategy="all_exhausted_without_replacement")
    return both, [number for number in rows if number % 2] + [number + 100_000 for number in rows]


def refuse_sevenths(row):
    """Takes a row or a batch."""
    numbers = row["cls"] if isinstance(row["cls"], list) else [row["cls"]]
    if any(number % DRAW % 7 == 3 for number in numbers):
        raise ValueError("refused")


def skipping_map(dataset, rows, n):
    if any(isinstance(step, StockShards) for step in spec_of(dataset, "").node.walk()):
        return dataset, rows  # a seventh of the rows is past the default max_error_rate, which a stock stream keeps
    options = {"batched": n % 3 == 0, "batch_size": n + 1, "features": dataset.features}
    return dataset.map(refuse_sevenths, on_error="skip", **options), [
        number for number in rows if number % DRAW % 7 != 3
    ]


def seeded_map(dataset, rows, n):
    def draw(row):
        return {"cls": row["cls"] + DRAW * random.randrange(1, 10**9)}

    return dataset.map(draw, seed=n, features=dataset.features), rows


def unbatched(batches, features, is_sound=lambda numbers: True):
    def unbatch(batch):
        assert all(map(is_sound, batch["cls"])), batch
        return {"cls": flat(batch["cls"])}

    return batches.map(unbatch, batched=True, batch_size=2, features=features)


def buckets_by_key(dataset, rows, n):
    size, kinds = 1 + n % 4, (2, 3, 5)[n % 3]

    def is_sound(numbers):
        return len(numbers) <= size and len({number % kinds for number in numbers}) == 1

    batches = hf_shardsafe.bucket_batches(
        dataset, key=lambda r: r["cls"] % kinds, batch_size=size, buffer_size=size + n
    )
    return unbatched(batches, dataset.features, is_sound), rows


def buckets_by_length(dataset, rows, n):
    def length(number):
        return 1 + number % 5

    most = 5 + n % 7
    batches = hf_shardsafe.bucket_batches(dataset, length=lambda r: length(r["cls"]), max_total=most, buffer_size=1 + n)
    return unbatched(batches, dataset.features, lambda numbers: sum(map(length, numbers)) <= most), rows


def packed_on_the_fly(dataset, rows, n):
    """Each document fills no, one or two whole blocks, so that no reader has tokens left over."""
    size = 1 + n % 4

    def number_of(block):
        (number,) = set(block["cls"].tolist())
        return {"cls": number}

    documents = dataset.map(lambda row: {"cls": np.repeat(spread([row["cls"]]), size)})
    return hf_shardsafe.token_blocks(documents, "cls", size).map(number_of, features=dataset.features), spread(rows)


def laps_of_endless(dataset, rows, n):
    """Only of counted rows: of others, each reader takes its own number, which a list cannot model."""
    try:
        return dataset.repeat(None).take(2 * len(dataset)), rows * 2
    except TypeError:
        return dataset, rows


#: Each takes a dataset, its numbers and a parameter from 0 to 24, and gives the new dataset and its numbers.
STEPS = {
    "skipping map": skipping_map,
    "map": lambda ds, rows, n: (shifted(ds), [number + 100_000 for number in rows]),
    "shuffle": lambda ds, rows, n: (ds.shuffle(seed=n, buffer_size=n + 1), rows),
    "filter": lambda ds, rows, n: (ds.filter(lambda row: row["cls"] % 4), [number for number in rows if number % 4]),
    "lopsided filter": lambda ds, rows, n: (
        ds.filter(lambda row: row["cls"] % 100 < 2 * n),
        [number for number in rows if number % 100 < 2 * n],
    ),
    "pack": lambda ds, rows, n: (
        ds.map(lambda batch: {"cls": spread(batch["cls"])}, batched=True, batch_size=n + 1, features=ds.features),
        spread(rows),
    ),
    "batch and unbatch": lambda ds, rows, n: (unbatched(ds.batch(n + 1), ds.features), rows),
    "buckets by key": buckets_by_key,
    "buckets by length": buckets_by_length,
    "token blocks": packed_on_the_fly,
    "laps of endless": laps_of_endless,
    "repeat": lambda ds, rows, n: (ds.repeat(2 + n % 2), rows * (2 + n % 2)),
    "concatenate": lambda ds, rows, n: (
        concatenate_datasets([ds, shifted(ds.filter(lambda row: row["cls"] % 2) if n % 2 else ds)]),
        rows + [number + 100_000 for number in rows if number % 2 or not n % 2],
    ),
    "take": selection(lambda ds, order, n: (ds.take(3 * n), order[: 3 * n])),
    "skip": selection(lambda ds, order, n: (ds.skip(n), order[n:])),
    "shard": halves,
}
if "all_exhausted_without_replacement" in interleave_datasets.__doc__:
    STEPS["mix"] = mixed


MAKE_NEW_ROWS = {"pack", "token blocks", "batch and unbatch", "buckets by key", "buckets by length"}
MAKE_COPIES = {"repeat", "laps of endless", "concatenate", "mix"}
CHOOSE_BY_PLACE = {"take", "skip", "shard"}


def apply_steps(dataset, rows, steps):
    for name, n in steps:
        dataset, rows = {**STEPS, "seeded map": seeded_map}[name](dataset, rows, n)
    return dataset, rows


@dataclass(frozen=True)
class Chain:
    """`steps` are pairs of a name and a parameter."""

    source: str
    remainder: str
    steps: list

    def build(self, sources):
        """A new dataset, and the numbers that an epoch of it holds."""
        dataset = sources(self.source, self.remainder).reshard()
        return apply_steps(dataset, list(SOURCES[self.source].rows), self.steps)
