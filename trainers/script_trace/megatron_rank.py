"""Adapt Megatron-LM to the fake GPU. Its own `pretrain` runs, called by the user's own script."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..attach.patching import wrap
from ..fake_gpu.counting import balanced_choices
from ..fake_gpu.driver import nothing
from . import megatron_arguments, megatron_kernels
from .libraries import when_imported
from .messages import RankLaunch
from .steps import StepTracer

megatron_kernels.install_extensions()


def adapt(launch: RankLaunch, tracer: StepTracer) -> None:
    """Change torch now, and Megatron as the script imports it."""
    torch.optim.AdamW.__init__ = partialmethod(torch.optim.AdamW.__init__, fused=True)
    torch.optim.Adam.__init__ = partialmethod(torch.optim.Adam.__init__, fused=True)
    nn.Module._apply = _converted

    def validate_args(original: Any, args: Namespace, *others: Any, **options: Any) -> Any:
        megatron_arguments.require_followed(args)
        megatron_arguments.without_files(args, launch.vocab)
        megatron_kernels.install_layers(
            has_engine=args.transformer_impl != "local",
            has_flash=megatron_arguments.uses_flash_attention(args),
            keeps_placeholders=launch.keeps_placeholders,
        )
        tracer.stand_ins += megatron_arguments.with_local_layers(args)
        _adapt_training(args, tracer)
        return original(args, *others, **options)

    when_imported(
        "megatron.training.arguments", lambda module: wrap(module, "validate_args", validate_args)
    )
    when_imported("megatron.training.inprocess_restart", _without_restarts)


def _without_restarts(module: Any) -> None:
    """Under --inprocess-restart, pretrain_gpt.py would open a store and wait for its peers."""
    module.maybe_wrap_for_inprocess_restart = lambda pretrain: (pretrain, None)


def _adapt_training(args: Namespace, tracer: StepTracer) -> None:
    from megatron.core.optimizer.optimizer import MixedPrecisionOptimizer
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.training import initialize

    training: Any = sys.modules["megatron.training.training"]
    initialize._compile_dependencies = nothing
    training.set_jit_fusion_options = training.warmup_training_kernels = nothing
    training.build_train_valid_test_data_iterators = partial(_data_iterators, training, args)
    wrap(training, "train_step", partial(_step, training, args, tracer))
    wrap(TopKRouter, "routing", _balanced_routing)
    # Unknown gradients would pass for an overflow, and FP16 would skip the optimizer's step.
    MixedPrecisionOptimizer._unscale_main_grads_and_check_for_nan = lambda _: False


def _step(
    training: Any,
    args: Namespace,
    tracer: StepTracer,
    train_step: Any,
    *others: Any,
    **options: Any,
) -> Any:
    """Take the step with no more micro-batches than it needs to reach its peak."""
    stated, stages = training.get_num_microbatches(), args.pipeline_model_parallel_size
    if args.virtual_pipeline_model_parallel_size:
        least = getattr(args, "microbatch_group_size_per_vp_stage", None) or stages
        enough = 2 * least + stated % least  # Megatron checks this remainder
    else:
        least, enough = 1, stages - training.mpu.get_pipeline_model_parallel_rank() + 1
    count = min(stated, enough if tracer.step else least)
    with mock.patch.object(training, "get_num_microbatches", lambda: count):
        return tracer.counted_step(train_step, *others, **options)


def _data_iterators(training: Any, args: Namespace, *_: Any, **__: Any) -> tuple[Any, None, None]:
    from megatron.core.rerun_state_machine import RerunDataIterator

    # Releases keep these flags in either place.
    for flags in (args, getattr(training, "get_train_state", Namespace)()):
        flags.do_train, flags.do_valid, flags.do_test = True, False, False
    return RerunDataIterator(_batches(args)), None, None


def _batches(args: Namespace) -> Iterator[dict[str, Tensor]]:
    """Yield made-up micro-batches, with the keys and the shapes of `GPTDataset`'s."""
    rows, length = args.micro_batch_size, args.seq_length
    while True:
        batch = {
            "tokens": torch.zeros(rows, length, dtype=torch.long),
            "labels": torch.zeros(rows, length, dtype=torch.long),
            "loss_mask": torch.ones(rows, length),
            "position_ids": torch.arange(length).repeat(rows, 1),
        }
        if args.create_attention_mask_in_dataloader:
            # As a view of one element, it takes no room on this machine.
            batch["attention_mask"] = torch.tensor(False).expand(rows, 1, length, length)
        yield batch


def _balanced_routing(routing: Any, router: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Give the router's fake choices values, by which each expert gets as many tokens."""
    weights, choices = routing(router, *args, **kwargs)
    tokens, experts = choices.shape
    chosen = balanced_choices(torch.Size([tokens, router.topk]), experts)
    choices.known_values = torch.zeros(tokens, experts, dtype=torch.bool).scatter_(1, chosen, True)
    return weights, choices


def _converted(module: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    """Move or cast a module. Torch would swap fake parameters, and lose their attributes."""
    for part in module.modules() if recurse else [module]:
        for name, parameter in list(part.named_parameters(recurse=False)):
            with torch.no_grad():
                data = convert(parameter)
            if data is not parameter:
                converted = nn.Parameter(data, parameter.requires_grad)
                converted.__dict__ = parameter.__dict__ | converted.__dict__
                setattr(part, name, converted)
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, convert(buffer))
    return module
