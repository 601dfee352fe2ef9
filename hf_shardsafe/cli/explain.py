"""`hf-shardsafe explain`."""

from __future__ import annotations

from argparse import Namespace

from hf_shardsafe.cli import Report
from hf_shardsafe.cli.source import chosen_splits, open_builder
from hf_shardsafe.views.explanation import explain


def run(arguments: Namespace) -> Report:
    builder = open_builder(arguments, remainder=arguments.remainder)
    splits = chosen_splits(builder, arguments)
    split = "train" if "train" in splits else next(iter(splits))
    dataset = builder.as_streaming_dataset(split)
    if arguments.shuffle:
        dataset = dataset.shuffle(seed=0)
    explanation = explain(
        dataset, arguments.world_size, arguments.num_workers, arguments.batch_size, arguments.drop_last
    )
    return Report({"split": split, **explanation.to_dict()}, f"split {split}: {explanation}".splitlines())
