"""`make demo`: four ranks train on three uneven shards, through the stock calls."""

import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import digits
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

import hf_shardsafe
from hf_shardsafe.storage.shard import traffic

RANKS, EPOCHS = 4, 5


def train(folder: str) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()

    hf_shardsafe.register()
    dataset = datasets.load_dataset(folder, split="train", streaming=True, cache_dir=f"{folder}/.cache")
    dataset = dataset.shuffle(seed=0).map(digits.to_tensors, remove_columns=dataset.column_names)
    dataset = split_dataset_by_node(dataset, rank, world_size)
    loader = torch.utils.data.DataLoader(dataset, batch_size=16)
    planned = len(loader)

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(digits.Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        seen, losses, bytes_before = [], [], traffic.total
        for batch in loader:
            loss = model(**batch)["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += batch["number"].tolist()
            losses.append(loss.item())
        if rank == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

    reports = [None] * world_size
    dist.all_gather_object(reports, (seen, len(losses), traffic.total - bytes_before))
    if rank == 0:
        print(f"\nThe last epoch (len(loader) is {planned}):\nrank  records  steps  bytes read")
        for number, (records, steps, size) in enumerate(reports):
            print(f"{number:4}  {len(records):7}  {steps:5}  {size:10,}")
        print(f"{len({record for records, _, _ in reports for record in records}):,} different records")


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        digits.write_shards(Path(folder))
        size = sum(path.stat().st_size for path in Path(folder).glob("*.tar"))
        print(f"3 shards of {digits.SHARD_SIZES} digits, {size:,} bytes, on {RANKS} ranks", flush=True)
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={RANKS}"]
        return subprocess.run([*launcher, __file__, folder], check=False).returncode


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    dist.init_process_group("gloo")
    train(sys.argv[1])
    digits.leave_job()
