"""`make demo-elastic`: a job on shards with no index loses a machine, and finishes its epoch on the two that are left.

Meanwhile a shard has arrived, and a blocklist. Three torchrun agents stand for the machines. The checkpoint lists the
records that the model has been trained on.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import digits
import torch
import torch.distributed as dist

import hf_shardsafe

MACHINES, FAILING_STEP = 3, 8
LATE_SHARD = "train-001.tar"


def load(folder: Path):
    dataset = hf_shardsafe.load_dataset(str(folder / "shards"), split="train", streaming=True, index="off")
    dataset = dataset.shuffle(seed=0).filter(lambda row: row["cls"] < 6)
    if (folder / "blocklist.txt").exists():
        blocked = set((folder / "blocklist.txt").read_text().split())
        dataset = dataset.filter(lambda row: row["__key__"] not in blocked)
    return dataset.map(digits.to_tensors, remove_columns=dataset.column_names)


def train(folder: Path) -> None:
    loader = hf_shardsafe.DataLoader(load(folder), batch_size=16)
    model = torch.nn.parallel.DistributedDataParallel(digits.Model())
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint, first_step, seen = folder / "checkpoint.pt", 0, []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        first_step, seen = saved["steps"], saved["seen"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks begin at step {first_step}", flush=True)

    for step, batch in enumerate(loader, first_step):
        if step == FAILING_STEP and os.environ["MACHINE"] == str(MACHINES - 1):
            print(f"a machine fails at step {step}, and a shard and a blocklist arrive", flush=True)
            (folder / LATE_SHARD).rename(folder / "shards" / LATE_SHARD)
            (folder / "blocklist.txt").write_text(" ".join(f"{number:04d}" for number in range(0, 1797, 10)))
            os.kill(os.getppid(), signal.SIGKILL)  # its torchrun agent
            os._exit(1)
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

        batches = [None] * dist.get_world_size()
        dist.all_gather_object(batches, batch["number"].tolist())
        seen += [number for numbers in batches for number in numbers]
        if dist.get_rank() == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**saved, "steps": step + 1, "seen": seen}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)


def start_machine(number: int, port: int, folder: Path) -> subprocess.Popen:
    # Short timeouts, so that the agents notice the loss within seconds.
    settings = f"is_host={number == 0},last_call_timeout=10,keep_alive_interval=1,keep_alive_max_attempt=10"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={MACHINES - 1}:{MACHINES}", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"),
        *("--local-addr=127.0.0.1", __file__, str(folder)),
    ]
    environment = {**os.environ, "MACHINE": str(number), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with open(folder / f"machine{number}.log", "w") as log:
        return subprocess.Popen(command, env=environment, stderr=log)


def main(folder: Path) -> None:
    digits.write_shards(folder / "shards")
    (folder / "shards" / LATE_SHARD).rename(folder / LATE_SHARD)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    machines = [start_machine(number, port, folder) for number in range(MACHINES)]
    for machine in machines:
        machine.wait()
    if machines[0].returncode:
        sys.exit((folder / "machine0.log").read_text())

    kept = {row["number"] for row in load(folder)}
    seen = torch.load(folder / "checkpoint.pt", weights_only=True)["seen"]
    print(f"the filters keep {len(kept)} records: {len(kept - set(seen))} lost, {len(seen) - len(set(seen))} repeated")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    else:
        logging.basicConfig(stream=sys.stdout, format="%(message)s")  # where rank 0 says what has changed
        dist.init_process_group("gloo")
        train(Path(sys.argv[1]))
        digits.leave_job()
