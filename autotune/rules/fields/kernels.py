"""The rules of what a rank runs: recompute, the loss's kernel, compilation and CUDA graphs."""

from typing import get_args

from autotune.rules.fields.table import RuleTable, is_gpu
from autotune.rules.legal import Legal
from autotune.schema.layer_pattern import MLP
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOSS_KERNELS_EITHER_WAY, LossKernel, Recompute
from autotune.schema.recompute_modules import combinations_of, joined_modules, modules_of

RULES = RuleTable()


@RULES.add
def _recompute_modules(problem: Problem) -> Legal:
    model = problem.model
    modules = modules_of(
        latent_attention=model.kv_lora_rank,
        experts=model.experts,
        shared_experts=model.shared_expert_ffn_hidden,
    )
    # recompute=attention stands for core_attn.
    singly = [name for name in modules if name != "core_attn" and (name != "mlp" or model.has(MLP))]
    # These cost little to work out again, so they are also tried together.
    cheap = joined_modules(set(modules) & {"mla_up_proj", "moe_act", "layernorm"})
    searched = dict.fromkeys((None, *singly, cheap))
    # Transformer Engine runs a norm inside the next matmul, except before experts and in MLA.
    has_norms_apart = model.experts or model.kv_lora_rank
    if problem.framework.layer_library == "transformer_engine" and not has_norms_apart:
        del searched["layernorm"]
    return Legal(
        (None, *combinations_of(modules)),
        f"the model has only the modules {', '.join(modules)}",
        searched=tuple(searched),
        is_long=True,
    )


@RULES.add
def _recompute(problem: Problem, attention_kernel: str, recompute_modules: str | None) -> Legal:
    if recompute_modules:
        rule = f"recompute_modules={recompute_modules} is what recompute=selective works out again"
        return Legal(("selective",), rule, implied=True)
    if attention_kernel == "math":
        return Legal(get_args(Recompute), searched=("none", "attention", "selective", "full"))
    # A fused kernel keeps no scores, so recomputing attention alone saves nothing.
    return Legal(get_args(Recompute), searched=("none", "selective", "full"))


@RULES.add
def _recompute_share(problem: Problem, recompute: str) -> Legal:
    if recompute == "none":
        return Legal((1.0,), "a share of the layers needs a recompute mode")
    return Legal((1.0, 0.75, 0.5, 0.25), allows_any=True)


@RULES.add
def _loss_kernel(problem: Problem) -> Legal:
    kernels = get_args(LossKernel)
    offered = problem.framework.choices.get("loss_kernel", kernels)
    # Where a framework has torch's own loss, that is what null stands for.
    return Legal((None, *kernels), searched=kernels if "fp32" in offered else None)


@RULES.add
def _fused_loss(problem: Problem, loss_kernel: str | None) -> Legal:
    if loss_kernel in LOSS_KERNELS_EITHER_WAY:
        return Legal((False, True))
    is_fused = loss_kernel == "chunked"
    rule = f"loss_kernel={loss_kernel} is {'a' if is_fused else 'no'} fused loss"
    return Legal((is_fused,), rule, implied=True)


@RULES.add
def _compile(problem: Problem) -> Legal:
    return Legal((False, True), searched=None if is_gpu(problem) else (False,))


@RULES.add
def _cuda_graphs(problem: Problem) -> Legal:
    if not is_gpu(problem):
        return Legal((False,), "CUDA graphs need a GPU")
    # A graph has one shape, so every micro-batch would have to be padded to the longest.
    return Legal((False, True), searched=(False,) if problem.job.padded else None)
