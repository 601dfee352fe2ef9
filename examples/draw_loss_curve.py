"""The manual's picture of one loss curve on any cluster: `python examples/draw_loss_curve.py docs/loss-curve.svg`.

It trains the same model on filtered digits with 1, 2 and 4 ranks, and once through resumes from 4 to 1 to 2 ranks.
Gradient accumulation keeps four batches in every optimizer step. It does so with `num_streams` and without.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import digits
import torch
import torch.distributed as dist
from draw_split import COLOURS, STYLE, text

import hf_shardsafe

BATCHES_A_STEP, BATCH_SIZE = 4, 8
#: Each run's jobs, as a world size and its optimizer steps. Together they take more than one pass over the data.
RUNS = {
    "1 rank": [(1, 60)],
    "2 ranks": [(2, 60)],
    "4 ranks": [(4, 60)],
    "4, then 1, then 2": [(4, 15), (1, 20), (2, 25)],
}

WIDTH, HEIGHT, PANEL_WIDTH, PANEL_TOP, PANEL_HEIGHT, HIGHEST_LOSS = 860, 310, 370, 44, 200, 2.5
#: Each line is thinner than the one before, so that all show where they coincide.
LINES = [(COLOURS[0], 8), (COLOURS[1], 5), (COLOURS[2], 2.6), ("#d6336c", 1)]
Curves = dict[str, list[float]]


def train(rank: int, ranks: int, steps: int, num_streams: int | None, shards: Path, folder: Path) -> None:
    """One rank of a job, which goes on from the checkpoint in `folder` if there is one."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store-{ranks}", rank=rank, world_size=ranks)
    dataset = digits.load(shards).filter(lambda row: row["number"] < 600 or row["labels"] % 3)
    accumulation = BATCHES_A_STEP // ranks
    loader = hf_shardsafe.DataLoader(dataset, BATCH_SIZE, num_streams=num_streams, steps_per_epoch=10_000)
    torch.manual_seed(0)
    model, losses, checkpoint = digits.Model(), [], folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        losses = saved["losses"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.5), iter(loader)
    for _ in range(steps):
        total = torch.zeros(())
        for batch in islice(batches, accumulation):
            loss = parallel(**batch)["loss"] / accumulation
            loss.backward()
            total += loss.detach() / ranks
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        losses.append(float(total))
    if rank == 0:
        torch.save({"model": model.state_dict(), "loader": loader.state_dict(), "losses": losses}, checkpoint)
    dist.barrier()
    batches.close()
    del parallel
    digits.leave_job()


def curve(jobs: list[tuple[int, int]], num_streams: int | None, shards: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        for ranks, steps in jobs:
            arguments = ranks, steps, num_streams, shards, Path(scratch)
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")
        return torch.load(Path(scratch, "checkpoint.pt"))["losses"]


def largest_gap(curves: Curves) -> float:
    return max(max(losses) - min(losses) for losses in zip(*curves.values(), strict=True))


def draw_panel(title: str, curves: Curves, left: int) -> Iterator[str]:
    def y_of(loss: float) -> float:
        return PANEL_TOP + PANEL_HEIGHT * (1 - loss / HIGHEST_LOSS)

    yield text(left, 28, f"{title}: the losses differ by up to {largest_gap(curves):.1g}", 'font-weight="bold"')
    for loss in range(3):
        yield f'<path d="M{left} {y_of(loss):.0f}h{PANEL_WIDTH}" stroke="#888" opacity=".35"/>'
        yield text(left - 16, y_of(loss) + 4, str(loss), 'class="faint"')
    for losses, (colour, width) in zip(curves.values(), LINES, strict=True):
        points = (f"{left + PANEL_WIDTH * step / len(losses):.1f},{y_of(y):.1f}" for step, y in enumerate(losses, 1))
        look = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        yield f'<polyline points="{" ".join(points)}" {look}/>'
    axis = f"the loss over {len(losses)} optimizer steps"
    yield text(left + PANEL_WIDTH / 2, PANEL_TOP + PANEL_HEIGHT + 20, axis, 'class="faint" text-anchor="middle"')


def draw(without: Curves, pinned: Curves) -> str:
    parts = [f'<rect class="paper" x=".5" y=".5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8"/>']
    parts += [*draw_panel("Without", without, 40), *draw_panel("num_streams=8", pinned, 466)]
    for number, (name, (colour, width)) in enumerate(zip(RUNS, LINES, strict=True)):
        left = 190 + 115 * number
        parts += [f'<path d="M{left} 288h24" stroke="{colour}" stroke-width="{width}"/>', text(left + 30, 292, name)]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" role="img" '
        'font-family="-apple-system, Segoe UI, Helvetica, Arial, sans-serif" font-size="13">'
    )
    title = "<title>The loss of one model on several world sizes, without and with num_streams</title>"
    return "\n".join([head, title, f"<style>{STYLE}</style>", *parts, "</svg>", ""])


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # this imports much of torch, which each forked rank would otherwise do
    with tempfile.TemporaryDirectory() as data:
        digits.write_shards(Path(data))
        without, pinned = ({name: curve(jobs, n, Path(data)) for name, jobs in RUNS.items()} for n in (None, 8))
    Path(sys.argv[1]).write_text(draw(without, pinned))
    print(f"largest gaps: {largest_gap(without)} without num_streams, {largest_gap(pinned)} with it")
