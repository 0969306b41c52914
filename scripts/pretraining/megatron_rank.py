"""Megatron's own `pretrain`, with its local layers in place of Transformer Engine's."""

import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn

from pretraining import megatron_kernels
from pretraining.fake_gpu import StepTracer
from pretraining.tracing import Traced

megatron_kernels.install_extensions()

from megatron import training as megatron  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.backends import LocalSpecProvider  # noqa: E402
from megatron.core.optimizer import clip_grads  # noqa: E402
from megatron.core.transformer import multi_latent_attention, multi_token_prediction  # noqa: E402
from megatron.core.transformer.moe import router  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402
from megatron.training import argument_utils, arguments, global_vars, initialize, training  # noqa: E402

ADDED_FLAGS = (
    "--fake-process-group --transformer-impl local --no-persist-layer-norm --no-rope-fusion "
    "--mock-data --tokenizer-type NullTokenizer --no-create-attention-mask-in-dataloader "
    "--train-iters 4 --eval-iters 0 --eval-interval 100 --lr 1e-4 --no-one-logger "
    "--no-check-for-nan-in-loss-and-grad"
)
# These need Transformer Engine.
DROPPED_FLAGS = ("--moe-grouped-gemm", "--moe-permute-fusion", "--moe-router-fusion")


def train(words: list[str]) -> Traced:
    """Train with these flags of pretrain_gpt.py, and return the rank's memory."""
    kept = [word for word in words if word not in DROPPED_FLAGS]
    sys.argv = ["pretrain_gpt.py", *kept, *ADDED_FLAGS.split()]
    if "unfused" not in words:
        LocalSpecProvider.core_attention = lambda _: megatron_kernels.FlashAttention
    WrappedTorchNorm.__new__ = megatron_kernels.fused_norm
    torch.optim.AdamW.__init__ = partialmethod(torch.optim.AdamW.__init__, fused=True)
    clip_grads.l2_norm_impl = megatron_kernels.gradient_norm
    # These ask whether something is of one of Transformer Engine's classes.
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    nn.Module._apply = _converted
    initialize._compile_dependencies = lambda: None
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    training.build_train_valid_test_data_iterators = _no_data_loaders
    router.TopKRouter.routing = _balanced(router.TopKRouter.routing)
    tracer = StepTracer()
    training.train_step = tracer.wrap(training.train_step)
    return tracer.run(_pretrain)


def _pretrain() -> None:
    args = arguments.parse_and_validate_args()
    model_config = argument_utils.gpt_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model_config)
    global_vars.set_run_config(config)
    megatron.pretrain(config, _no_datasets, ModelType.encoder_or_decoder, _forward_step)


def _no_datasets(*_: Any, vp_stage: int | None = None) -> None:
    """Stand in for the provider of datasets, in whose signature Megatron looks for `vp_stage`."""


def _no_data_loaders(*_: Any, **__: Any) -> tuple[None, None, None]:
    for flags in (training.get_train_state(), megatron.get_args()):
        flags.do_train, flags.do_valid, flags.do_test = True, False, False
    return None, None, None


def _forward_step(
    _: None, model: nn.Module, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    """Run one micro-batch of made-up tokens, as the function of that name in pretrain_gpt.py."""
    args = megatron.get_args()
    shape = args.micro_batch_size, args.seq_length
    tokens, positions, labels = (
        torch.zeros(shape, dtype=torch.long, device="cuda") for _ in range(3)
    )
    run = model.build_schedule_plan if return_schedule_plan else model
    return run(tokens, positions, None, labels=labels), _summed_loss


def _summed_loss(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total = losses.float().sum()
    count = torch.full((), losses.numel(), dtype=torch.int, device="cuda")
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def _balanced(routing: Callable[..., Any]) -> Callable[..., Any]:
    """Return a router whose fake choices have values, which give each expert as many tokens."""

    def route(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, choices = routing(module, *args, **kwargs)
        tokens, experts = choices.shape
        turns = (torch.arange(tokens)[:, None] + torch.arange(experts)) % experts
        choices.known_values = turns < module.topk
        return weights, choices

    return route


def _converted(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Move or cast a module. Torch would swap fake parameters, and lose their attributes."""
    for part in module.modules():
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
