"""Make the Trainer for a run's task."""

from typing import Any

import torch
from peft import get_peft_model
from transformers import Trainer, TrainingArguments

from autotune.frameworks.transformers.trials import TRL_TASKS

from .batches import Collator
from .model import adapter_config
from .setup import Setup


class DenoisingTrainer(Trainer):
    """A model of diffusers has no loss of its own, so this is the squared error of its output."""

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the loss of one micro-batch."""
        predicted = model(**inputs, return_dict=False)[0]
        return torch.nn.functional.mse_loss(predicted.float(), torch.ones_like(predicted).float())


def make_trainer(setup: Setup) -> Any:
    """Return the Trainer, ready to train. Call it in the `launched` environment."""
    problem = setup.run.problem
    if problem.job.task in TRL_TASKS:
        from .trl_tasks import make_trl_trainer  # TRL need not be installed for other tasks

        return make_trl_trainer(setup)

    arguments = setup.arguments(TrainingArguments, remove_unused_columns=False)
    model = setup.load()
    collator = Collator(setup.run, model)
    kind = Trainer
    if problem.job.task == "denoise":
        kind = DenoisingTrainer
        enable_checkpointing = model.enable_gradient_checkpointing  # diffusers' name for it
        model.activation_checkpointing_enable = lambda **_: enable_checkpointing()
    if adapter := adapter_config(problem, model):
        model = get_peft_model(model, adapter)
    rows: Any = setup.rows()
    return kind(model, arguments, data_collator=collator, train_dataset=rows)
