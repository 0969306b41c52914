"""A script like Megatron-LM's pretrain_gpt.py, which megatron-core's wheel leaves out."""

from functools import partial

from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import (
    argument_utils,
    arguments,
    get_args,
    global_vars,
    inprocess_restart,
    pretrain,
)
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func


def forward_step(data_iterator, model, return_schedule_plan=False):
    """Run one micro-batch, and return its output with the function that gives its loss."""
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(data_iterator).items()}
    if get_args().context_parallel_size > 1:
        batch = get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())
    run = model.build_schedule_plan if return_schedule_plan else model
    output = run(
        batch["tokens"],
        batch["position_ids"],
        batch.get("attention_mask"),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
    )
    return output, partial(build_loss_func(global_vars.get_run_config()), batch["loss_mask"])


if __name__ == "__main__":
    train, store = inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    args = arguments.parse_and_validate_args()
    model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    global_vars.set_run_config(config)
    train(config, build_gpt_datasets, ModelType.encoder_or_decoder, forward_step, store=store)
