"""Runs the examples one after another in one job, since starting the ranks is what takes time."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import digits

kind, shards, output, *rest = sys.argv[1:]
section = ""
stock_write = sys.stdout.write
sys.stdout.write = lambda text: stock_write(text.replace("trace ", f"trace {section} ", 1))


def run(name, train, *arguments, **options):
    global section
    section = name
    train(*arguments, **options)


def not_fifth(row):
    return row["number"] % 5 != 0


if kind == "ddp":
    import train_ddp

    attempt, steps, forward = os.environ["TORCHELASTIC_RESTART_COUNT"], [], digits.Model.forward

    def dying(self, **batch):
        steps.append(1)
        if (attempt, dist.get_rank(), len(steps)) == ("0", 1, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, **batch)

    digits.Model.forward = dying
    run(f"attempt{attempt}", train_ddp.train, shards, Path(output) / "checkpoint.pt")

elif kind == "accelerate":
    import torch
    import train_accelerate
    from accelerate import Accelerator, DataLoaderConfiguration
    from datasets.distributed import split_dataset_by_node

    import hf_shardsafe

    for dispatch in (True, False):
        run(f"dispatch={dispatch}", train_accelerate.train, shards, dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        rank, section = dist.get_rank(), f"ours={dispatch}"
        for batch in accelerator.prepare(hf_shardsafe.DataLoader(digits.load(shards), batch_size=8)):
            digits.Model()(**batch)
        try:
            twice = split_dataset_by_node(digits.load(shards), rank, dist.get_world_size())
            next(iter(accelerator.prepare(torch.utils.data.DataLoader(twice, batch_size=8))))
        except hf_shardsafe.ShardSafeError as error:
            stock_write(f"refused {dispatch} {rank} {error}\n")

elif kind == "trainer":
    import train_trainer

    run("stock", train_trainer.train, shards, f"{output}/stock", trainer=train_trainer.Trainer)
    run("whole", train_trainer.train, shards, f"{output}/whole")
    for step in (2, 8):
        dist.barrier()
        run(f"from{step}", train_trainer.train, shards, f"{output}/again", f"{output}/whole/checkpoint-{step}")

elif rest:
    import train_lightning

    run("elastic", train_lightning.train, digits.load(shards), f"{output}/elastic", f"{output}/counted/step=2.ckpt")

else:
    import train_lightning

    for name, dataset in (("counted", digits.load(shards)), ("filtered", digits.load(shards).filter(not_fifth))):
        run(name, train_lightning.train, dataset, f"{output}/{name}")
        for step in (2, 5, 7):
            run(f"{name}{step}", train_lightning.train, dataset, f"{output}/again", f"{output}/{name}/step={step}.ckpt")

digits.leave_job()
