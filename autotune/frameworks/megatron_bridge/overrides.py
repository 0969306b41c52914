"""Turn Megatron-LM's flags into overrides of a ConfigContainer, in Hydra's syntax.

A technique that is off is written too, since the config beneath may be a tuned one.
"""

import math
import re

from autotune.frameworks.launch import CommandLine
from autotune.frameworks.megatron.keys import MUON_LAYOUT, VIRTUAL_STAGES, Flags
from autotune.frameworks.megatron.limits import names_muon_layout
from autotune.schema.formats import computing_format
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

Overrides = dict[str, object]
"""Values by their dotted keys."""

KEYS = {
    "micro-batch-size": ("train.micro_batch_size",),
    "global-batch-size": ("train.global_batch_size",),
    "train-iters": ("train.train_iters",),
    "seq-length": ("model.seq_length", "dataset.seq_length"),
    "seed": ("rng.seed",),
    "ckpt-format": ("checkpoint.ckpt_format",),
    VIRTUAL_STAGES: ("model.virtual_pipeline_model_parallel_size",),
    "use-distributed-optimizer": (
        "optimizer.use_distributed_optimizer",
        "ddp.use_distributed_optimizer",
    ),
    "overlap-param-gather": ("optimizer.overlap_param_gather", "ddp.overlap_param_gather"),
    "use-torch-fsdp2": ("dist.use_torch_fsdp2",),
    "bf16": ("model.bf16", "optimizer.bf16"),
    "fp16": ("model.fp16", "optimizer.fp16"),
    "accumulate-allreduce-grads-in-fp32": ("ddp.grad_reduce_in_fp32",),
    "fp8-format": ("model.fp8",),
    "fp8-recipe": ("model.fp8_recipe", "optimizer.fp8_recipe"),
    "fp8-param-gather": ("model.fp8_param", "ddp.fp8_param_gather"),
    "fp4-format": ("model.fp4",),
    "te-rng-tracker": ("model.use_te_rng_tracker", "rng.te_rng_tracker"),
}
"""The keys of each flag that is not simply a field of its name."""
SECTIONS = {
    **dict.fromkeys(("optimizer", "lr", "adam-eps", "clip-grad"), "optimizer"),
    **dict.fromkeys(("optimizer-cpu-offload", "optimizer-offload-fraction"), "optimizer"),
    **dict.fromkeys(("use-precision-aware-optimizer", "muon-extra-scale-factor"), "optimizer"),
    **dict.fromkeys(("exp-avg-dtype", "exp-avg-sq-dtype"), "optimizer"),
    **dict.fromkeys(("overlap-grad-reduce", "num-distributed-optimizer-instances"), "ddp"),
    **dict.fromkeys(("use-megatron-fsdp", "data-parallel-sharding-strategy"), "ddp"),
}
"""The section of each other flag's field, unless that is `model`."""
NEGATED_KEYS = {
    "no-create-attention-mask-in-dataloader": "dataset.create_attention_mask",
    "no-gradient-accumulation-fusion": "model.gradient_accumulation_fusion",
}
# Other keys say the same as the first four, and a limit keeps the last off.
UNNEEDED_FLAGS = (
    *("no-moe-grouped-gemm", "grad-reduce-in-bf16", "megatron-fsdp-main-grads-dtype"),
    MUON_LAYOUT,
    "torch-fsdp2-no-reshard-after-forward",
)
WHEN_ABSENT: Flags = {
    **dict.fromkeys((VIRTUAL_STAGES, "pipeline-model-parallel-layout", "fp8-format", "fp4-format")),
    **dict.fromkeys(("recompute-granularity", "recompute-method", "recompute-num-layers")),
    **dict.fromkeys(("num-layers-in-first-pipeline-stage", "num-layers-in-last-pipeline-stage")),
    "account-for-embedding-in-pipeline-split": False,
    "account-for-loss-in-pipeline-split": False,
    "use-distributed-optimizer": False,
    "overlap-param-gather": False,
    "use-megatron-fsdp": False,
    "use-torch-fsdp2": False,
    "optimizer-cpu-offload": False,
    "exp-avg-dtype": "fp32",
    "exp-avg-sq-dtype": "fp32",
    "no-gradient-accumulation-fusion": False,
    "first-last-layers-bf16": False,
    "cross-entropy-fusion-impl": "native",
    "attention-backend": "auto",
    "cuda-graph-impl": "none",
    "cuda-graph-modules": [],
}
"""What the absence of each of these flags means."""
TORCH_DTYPES = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
PLAIN_WORD = re.compile(r"[A-Za-z][\w.]*")


def overrides_of(problem: Problem, recipe: Recipe, values: Flags) -> Overrides:
    """Return the overrides that stand for a recipe's flags."""
    stated = {flag: value for flag, value in values.items() if value is not None}
    # Bridge would lay these two sections over the fields below.
    overrides: Overrides = {"mixed_precision": None, "comm_overlap": None}
    for flag, value in (WHEN_ABSENT | stated).items():
        if flag in NEGATED_KEYS:
            overrides[NEGATED_KEYS[flag]] = not value
        elif flag not in UNNEEDED_FLAGS:
            own_key = f"{SECTIONS.get(flag, 'model')}.{flag.replace('-', '_')}"
            overrides |= dict.fromkeys(KEYS.get(flag, (own_key,)), value)
    return dict(sorted((overrides | _derived(problem, recipe, values)).items()))


def _derived(problem: Problem, recipe: Recipe, values: Flags) -> Overrides:
    """Return what Megatron-LM works out from its flags, and Bridge must be told."""
    dtype, is_interleaved = computing_format(recipe.precision), recipe.vpp > 1
    vocab_multiple = problem.framework.vocab_multiple * recipe.tp
    reuses_buffer = recipe.precision == "mxfp8" and recipe.fp8_param_gather and recipe.zero < 2
    derived: Overrides = {
        "model.vocab_size": math.ceil(problem.model.vocab / vocab_multiple) * vocab_multiple,
        "model.params_dtype": dtype,
        "model.pipeline_dtype": dtype,
        "optimizer.params_dtype": dtype,
        "model.virtual_pipeline_model_parallel_size": recipe.vpp if is_interleaved else None,
        "model.overlap_p2p_comm": is_interleaved,
        "model.batch_p2p_comm": not is_interleaved,
        "ddp.align_param_gather": is_interleaved,
        "model.cpu_offloading": "cpu-offloading-num-layers" in values,
        "optimizer.reuse_grad_buf_for_mxfp8_param_ag": reuses_buffer,
        "ddp.reuse_grad_buf_for_mxfp8_param_ag": reuses_buffer,
    }
    if values.get("use-megatron-fsdp"):
        # Bridge reads a name as a dtype only in a field that holds one, and this one is null.
        gradients = {"_target_": TORCH_DTYPES[recipe.grad_dtype], "_call_": False}
        derived["ddp.megatron_fsdp_main_grads_dtype"] = gradients
        if recipe.cuda_graphs:
            derived["ddp.megatron_fsdp_cuda_graph_mode"] = True
    if recipe.optimizer == "muon" and recipe.zero == 1 and names_muon_layout(problem):
        derived["optimizer.use_layer_wise_param_layout"] = recipe.balanced_muon
    if problem.model.experts:
        derived["model.moe_shared_expert_overlap"] = False
    return derived


def override_lines(overrides: Overrides) -> list[CommandLine]:
    """Return a line of the command for each override."""
    return [[f"{key}={_in_hydra(value)}"] for key, value in overrides.items()]


def _in_hydra(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydra, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_in_hydra(part)}' for key, part in value.items())}}}"
    if isinstance(value, str) and not PLAIN_WORD.fullmatch(value):
        return f'"{value}"'
    return str(value)
