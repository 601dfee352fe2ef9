"""The README's picture: `python examples/draw_split.py docs/split.svg`.

It makes the same `split_dataset_by_node` call on stock `datasets` and on hf_shardsafe, with the demo's three shards
on three ranks, and draws the records and the steps that each rank really got.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import datasets
import digits
import torch
from datasets.distributed import split_dataset_by_node

import hf_shardsafe

RANKS, BATCH_SIZE = 3, 32
RECORDS = sum(digits.SHARD_SIZES)

WIDTH, HEIGHT = 860, 292
RECORDS_LEFT, RECORDS_WIDTH = 78, 380
STEPS_LEFT, STEP_WIDTH = 490, 8
ROW_HEIGHT, BAR_HEIGHT = 26, 18
COLOURS = ("#3b82f6", "#e8890c", "#10a37f")
# The picture brings its own background, so it is legible on a light and on a dark page.
STYLE = """
.paper { fill: #ffffff; stroke: #d1d9e0 } text { fill: #1f2328 } .faint { fill: #59636e }
@media (prefers-color-scheme: dark) {
  .paper { fill: #0d1117; stroke: #3d444d } text { fill: #f0f6fc } .faint { fill: #9198a1 }
}
"""


class Share(NamedTuple):
    """What one rank got."""

    records: list[int]
    steps: int


def play(dataset: datasets.IterableDataset) -> list[Share]:
    shares = []
    for rank in range(RANKS):
        part = split_dataset_by_node(dataset, rank, RANKS)
        batches = list(torch.utils.data.DataLoader(part, BATCH_SIZE, collate_fn=list))
        shares.append(Share([int(row["__key__"]) for batch in batches for row in batch], len(batches)))
    return shares


def text(x: float, y: float, words: str, look: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {look}>{words}</text>'


def bar(x: float, y: float, width: float, look: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" {look}/>'


def x_of(record: float) -> float:
    return RECORDS_LEFT + RECORDS_WIDTH * record / RECORDS


def draw_rank(rank: int, share: Share, most_steps: int, y: int) -> Iterator[str]:
    filled, baseline = f'fill="{COLOURS[rank]}"', y + 14
    yield text(18, baseline, f"rank {rank}")
    yield bar(RECORDS_LEFT, y, RECORDS_WIDTH, 'fill="#888" opacity=".14"')
    for _, neighbours in groupby(enumerate(share.records), lambda pair: pair[1] - pair[0]):
        run = [record for _, record in neighbours]
        yield bar(x_of(run[0]), y, x_of(run[-1] + 1) - x_of(run[0]), filled)
    for step in range(share.steps):
        yield bar(STEPS_LEFT + step * STEP_WIDTH, y, STEP_WIDTH - 2, filled)
    end = STEPS_LEFT + share.steps * STEP_WIDTH + 6
    yield text(end, baseline, str(share.steps), 'font-weight="bold"')
    if share.steps < most_steps:
        yield text(end + 26, baseline, f"{most_steps - share.steps} steps short", 'class="faint"')


def draw_job(title: str, shares: list[Share], top: int) -> Iterator[str]:
    steps = [share.steps for share in shares]
    verdict = "the ranks end together" if len(set(steps)) == 1 else "a collective would hang"
    yield text(18, top, title, 'font-weight="bold" font-size="15"')
    yield text(STEPS_LEFT, top, f"{' / '.join(map(str, steps))} steps: {verdict}", 'font-weight="bold"')
    for rank, share in enumerate(shares):
        yield from draw_rank(rank, share, max(steps), top + 10 + rank * ROW_HEIGHT)
    for edge in accumulate(digits.SHARD_SIZES, initial=0):
        yield f'<path d="M{x_of(edge):.1f} {top + 6}v{RANKS * ROW_HEIGHT}" stroke="#888" stroke-width="1.5"/>'


def draw(stock: list[Share], ours: list[Share]) -> str:
    parts = [f'<rect class="paper" x=".5" y=".5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8"/>']
    parts += draw_job("Stock datasets: split by shard", stock, top=30)
    parts += draw_job("hf_shardsafe: split by record", ours, top=152)
    for size, end in zip(digits.SHARD_SIZES, accumulate(digits.SHARD_SIZES), strict=True):
        label = f"{size:,} records" if size > RECORDS / 5 else f"{size:,}"
        parts.append(text(x_of(end - size / 2), 254, label, 'class="faint" text-anchor="middle"'))
    parts.append(text(RECORDS_LEFT, 275, "three tar shards, and who reads which part", 'class="faint"'))
    parts.append(text(STEPS_LEFT, 275, f"steps in one epoch, in batches of {BATCH_SIZE}", 'class="faint"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img" '
        'font-family="-apple-system, Segoe UI, Helvetica, Arial, sans-serif" font-size="13">'
    )
    title = "<title>Which rank reads which records, and its steps, with stock datasets and with hf_shardsafe</title>"
    return "\n".join([head, title, f"<style>{STYLE}</style>", *parts, "</svg>", ""])


def picture(folder: Path) -> str:
    """`folder` is for the shards."""
    digits.write_shards(folder)
    options = {"data_files": f"{folder}/*.tar", "split": "train", "streaming": True, "cache_dir": f"{folder}/cache"}
    hf_shardsafe.unregister()
    stock = play(datasets.load_dataset("webdataset", **options))
    return draw(stock, play(hf_shardsafe.load_dataset("webdataset", **options)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).write_text(picture(Path(scratch)))
