"""TrainerMixin under releases of transformers that resume in other ways. One process."""

from itertools import islice

import pytest
import torch
from accelerate import skip_first_batches
from support.shards import load
from transformers import Trainer, TrainingArguments

from hf_shardsafe import TrainerMixin
from hf_shardsafe.errors import StateError

pytestmark = pytest.mark.slow


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": (labels * self.weight).mean()}


class Seeking(TrainerMixin, Trainer):
    pass


class WithoutTheLoopHook(Seeking):
    _inner_training_loop = Trainer._inner_training_loop


class SkippingByAccelerate(Seeking):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return skip_first_batches(dataloader, num_batches)


class SkippingByReading(Seeking):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return islice(dataloader, num_batches, None)


@pytest.fixture
def train(uneven, tmp_path):
    def run(trainer_class, checkpoint=None, **options):
        arguments = TrainingArguments(
            str(tmp_path / "output"),
            max_steps=4,
            save_steps=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
            **options,
        )
        model, dataset = Model(), load(uneven).select_columns("cls").rename_column("cls", "labels")
        trainer = trainer_class(model, arguments, train_dataset=dataset)
        trainer.train(checkpoint and str(tmp_path / "output" / checkpoint))
        return model.seen

    return run


@pytest.mark.parametrize("changed", [WithoutTheLoopHook, SkippingByAccelerate, SkippingByReading])
def test_a_resume_is_refused_if_a_hook_is_gone(train, changed):
    whole = train(changed)
    with pytest.raises(StateError, match="ignore_data_skip=True"):
        train(changed, "checkpoint-2")
    assert train(changed, "checkpoint-2", ignore_data_skip=True) == whole[:4]


def test_a_resume_seeks(train):
    whole = train(Seeking)
    assert train(Seeking, "checkpoint-2") == whole[4:]
