"""Runs the examples one after another in one job, since starting the ranks is what takes time."""

import json
import os
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import torch._dynamo  # an optimizer imports it, which is quicker done once before the ranks are forked
import torch.distributed as dist
from scenarios import fork_ranks

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import digits

kind, ranks, shards, output, *rest = sys.argv[1:]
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

    fork_ranks(int(ranks))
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

    fork_ranks(int(ranks))
    run("stock", train_trainer.train, shards, f"{output}/stock", trainer=train_trainer.Trainer)
    run("whole", train_trainer.train, shards, f"{output}/whole")
    for step in (2, 8):
        dist.barrier()
        run(f"from{step}", train_trainer.train, shards, f"{output}/again", f"{output}/whole/checkpoint-{step}")

elif rest:
    import train_lightning

    fork_ranks(int(ranks))
    run("elastic", train_lightning.train, digits.load(shards), f"{output}/elastic", f"{output}/counted/step=2.ckpt")

else:
    import lightning
    import train_lightning
    from support import lightning_runs

    import hf_shardsafe

    def fit(loader, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(strategy="ddp", devices=int(ranks), **quiet, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", hf_shardsafe.ShardSafeWarning)
            trainer.fit(train_lightning.Classifier(), loader)
        for warning in caught:
            stock_write(f"warned {section} {warning.message}\n")

    # Under SLURM there is no RANK, and the group only starts within fit().
    rank = fork_ranks(int(ranks))
    for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE"):
        del os.environ[name]
    slurm = {"NTASKS": ranks, "NTASKS_PER_NODE": ranks, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_NAME": "job"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    peeked = hf_shardsafe.DataLoader(digits.load(shards), batch_size=8)
    next(iter(peeked))
    run("peeked", fit, peeked, max_epochs=2)

    endless = digits.load(shards).repeat(None)
    run("limited", fit, hf_shardsafe.DataLoader(endless, batch_size=8), max_epochs=2, limit_train_batches=3)
    run("endless", fit, hf_shardsafe.DataLoader(endless, batch_size=8, steps_per_epoch=2), max_epochs=2)

    for name, dataset in (("counted", digits.load(shards)), ("filtered", digits.load(shards).filter(not_fifth))):
        run(name, train_lightning.train, dataset, f"{output}/{name}")
        for step in (2, 5, 7):
            run(f"{name}{step}", train_lightning.train, dataset, f"{output}/again", f"{output}/{name}/step={step}.ckpt")
        train = partial(train_lightning.train, dataset, steps_per_epoch=3)
        run(f"fixed-{name}", train, f"{output}/fixed-{name}")
        for step in (2, 3) if name == "counted" else (4,):
            run(f"fixed-{name}{step}", train, f"{output}/again", f"{output}/fixed-{name}/step={step}.ckpt")

    def numbers_below(stop):
        dataset = hf_shardsafe.load_dataset(shards, split="train", streaming=True, columns=["cls"])
        dataset = dataset.map(lambda row, index: {"cls": index}, with_indices=True).filter(
            lambda row: row["cls"] < stop
        )
        return hf_shardsafe.DataLoader(dataset, batch_size=8, collate_fn=lightning_runs.labels)

    def trace(name, batches):
        for batch in batches:
            stock_write(f"trace {name} {json.dumps([rank, batch])}\n")

    for stop in (2, 38, 71):
        model = lightning_runs.make_model(validation=partial(numbers_below, stop))
        lightning_runs.make_trainer().validate(model, verbose=False)
        trace(f"validated{stop}", [batch for _, batch in model.validated])

    # From within the last of four steps that accumulate, and from within the epoch's last step.
    saver, checkpoints = lightning_runs.saving_at(["on_before_backward"], f"{output}/within")
    accumulating = partial(lightning_runs.fit, partial(numbers_below, 100), max_epochs=1, accumulate_grad_batches=4)
    trace("accumulated", [batch for _, step in accumulating(callbacks=[saver]).steps for batch in step])
    for number in (3, -1):
        trace(f"accumulated{number}", [batch for _, step in accumulating(checkpoints[number]).steps for batch in step])

digits.leave_job()
