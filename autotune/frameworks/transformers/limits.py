"""These are the recipes and jobs that the Hugging Face Trainer cannot be told to run."""

from autotune.frameworks.deepspeed.quantisation import QUANTISATION_LIMITS
from autotune.frameworks.limits import NO_FLASH_1, STREAMING_NEEDS_ZERO_3, Limit
from autotune.frameworks.transformers.adapters import targets_unknown_to_peft
from autotune.frameworks.transformers.libraries import is_deepspeed, library_of
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS


def can_offload_activations(problem: Problem) -> bool:
    """Return whether the tool has `activation_offloading`, which the Trainer itself lacks."""
    return problem.framework.tool in ("trl", "axolotl") and problem.job.task != "grpo"


def _can_offload(problem: Problem, sharding_backend: str | None, offload: str) -> bool:
    parts = offloaded(offload)
    if is_deepspeed(problem, sharding_backend):
        return "activations" not in parts
    if can_offload_activations(problem):
        parts -= {"activations"}
    return parts in (set(), {"optimizer", "parameters"})


def _can_shard_in_groups(
    problem: Problem, sharding_backend: str | None, shard_group: int | None
) -> bool:
    cluster, library = problem.cluster, library_of(problem, sharding_backend)
    if library == "fsdp2" or shard_group in (None, cluster.devices):
        return True
    return library == "fsdp1" and shard_group == cluster.devices_on_a_node


def _can_recompute(
    problem: Problem, sharding_backend: str | None, zero: int, recompute: str
) -> bool:
    has_fsdp = zero > 0 and not is_deepspeed(problem, sharding_backend)
    profile = problem.model.profiled
    return recompute == "none" or has_fsdp or profile is None or profile.can_checkpoint


def _can_attend_in_packed_rows(problem: Problem, attention_kernel: str) -> bool:
    if not problem.job.packing:
        return True
    # SDPA would work through a mask of the whole row, and ms-swift refuses FlexAttention here.
    is_swifts_flex = attention_kernel == "flex" and problem.framework.tool == "swift"
    return attention_kernel != "cudnn" and not is_swifts_flex


def _has_that_loss(problem: Problem, loss_kernel: str | None) -> bool:
    return loss_kernel is None or problem.job.task == "lm"


def _lacks_torchao(problem: Problem, sharding_backend: str | None, zero: int) -> bool:
    """Return whether the library is one that torchao's tensors cannot be sharded by."""
    library = library_of(problem, sharding_backend)
    return library == "deepspeed" or (library == "fsdp1" and zero > 0)


def _has_those_gradients(
    problem: Problem,
    sharding_backend: str | None,
    zero: int,
    precision: str,
    master_weights: bool,
    grad_dtype: str,
) -> bool:
    if is_deepspeed(problem, sharding_backend):
        return zero > 0 or grad_dtype == precision
    return grad_dtype == "fp32" or not master_weights


LIMITS = (
    Limit(
        "only DeepSpeed offloads a share of the optimizer",
        lambda _, sharding_backend, offload_share: (
            offload_share == 1 or sharding_backend == "deepspeed"
        ),
    ),
    Limit(
        "FSDP offloads the parameters together with their optimizer, and nothing else. "
        "With sharding_backend=deepspeed, all but the activations can be offloaded",
        _can_offload,
    ),
    Limit(
        "the export does not write activation_offloading=true, so add that to your own config",
        lambda _, offload: "activations" not in offloaded(offload),
        export_only=True,
    ),
    Limit(
        "DDP is zero=0, and FSDP is 2 or 3. Only sharding_backend=deepspeed has zero=1",
        lambda problem, sharding_backend, zero: (
            zero != 1 or is_deepspeed(problem, sharding_backend)
        ),
    ),
    STREAMING_NEEDS_ZERO_3,
    Limit(
        "only a sharded optimizer is offloaded",
        lambda _, offload, zero: zero > 0 or offload in ("none", "activations"),
    ),
    Limit(
        "only FSDP2 shards in groups of any size, and FSDP1's group is a node", _can_shard_in_groups
    ),
    Limit(
        "the export has no setting that loads the whole model onto each device",
        lambda _, zero, sharded_loading: sharded_loading or zero < 2,
        export_only=True,
    ),
    Limit(
        "only DeepSpeed can be told not to overlap its reductions",
        lambda problem, sharding_backend, dp_overlap: (
            dp_overlap or is_deepspeed(problem, sharding_backend)
        ),
    ),
    Limit(
        "Transformers casts the logits to fp32, and has no setting to stop that",
        lambda _, loss_kernel: loss_kernel != "bf16",
        export_only=True,
    ),
    Limit("only job.task=lm has a choice of loss kernels", _has_that_loss, export_only=True),
    NO_FLASH_1,
    Limit(
        "no key chooses cuDNN's attention. Only a script of your own can, under "
        "framework=transformers or trl",
        lambda problem, attention_kernel: (
            attention_kernel != "cudnn"
            or problem.framework.tool not in ("axolotl", "llamafactory", "swift")
        ),
    ),
    Limit(
        "flash_attn takes only disabled, sdpa and fa2 for any model",
        lambda problem, attention_kernel: (
            problem.framework.tool != "llamafactory"
            or attention_kernel not in ("flash3", "flash4", "flex")
        ),
    ),
    Limit("packed rows need FlashAttention", _can_attend_in_packed_rows),
    Limit(
        "SDPA, through which cuDNN is called, has no attention sinks",
        lambda problem, attention_kernel: (
            attention_kernel != "cudnn" or not problem.model.attention_sinks
        ),
    ),
    Limit(
        "this model's class has no checkpointing, so only FSDP's own can recompute it",
        _can_recompute,
    ),
    Limit(
        "GaLore needs zero=0",
        lambda _, zero, optimizer: not (zero and optimizer.startswith("galore")),
    ),
    Limit(
        "under FSDP1 and DeepSpeed, the export writes only AdamW",
        lambda problem, sharding_backend, zero, optimizer: (
            optimizer == "adamw" or not _lacks_torchao(problem, sharding_backend, zero)
        ),
        export_only=True,
    ),
    Limit(
        "fp8 goes with DDP and FSDP2 only",
        lambda problem, sharding_backend, zero, precision: (
            precision != "fp8" or not _lacks_torchao(problem, sharding_backend, zero)
        ),
        export_only=True,
    ),
    Limit(
        "DeepSpeed always keeps master weights",
        lambda problem, sharding_backend, master_weights: (
            master_weights or not is_deepspeed(problem, sharding_backend)
        ),
    ),
    Limit(
        "8-bit AdamW is not offloaded",
        lambda _, offload, optimizer: optimizer == "adamw" or offload in ("none", "activations"),
    ),
    Limit(
        "only GaLore steps in backward, and only on one device",
        lambda problem, optimizer, optimizer_in_backward: (
            not optimizer_in_backward
            or (optimizer.startswith("galore") and problem.cluster.devices == 1)
        ),
    ),
    Limit(
        "adapters do not train in fp8",
        lambda problem, precision: precision not in LOW_PRECISIONS or problem.job.adapter == "none",
    ),
    Limit("fp8 is scaled by tensor", lambda _, scaling: scaling in (None, "tensorwise")),
    Limit("fp8 is for all layers alike", lambda _, bf16_last_layers: not bf16_last_layers),
    Limit(
        "only bf16 trains without master weights",
        lambda _, precision, master_weights: master_weights or precision == "bf16",
    ),
    Limit(
        "gradients have the dtype of the weights that are stepped. DeepSpeed's may have the one "
        "that computes, and under zero=0 they must",
        _has_those_gradients,
    ),
    *QUANTISATION_LIMITS,
)


def unsupported_settings(problem: Problem) -> dict[str, object]:
    """Return the settings that the export cannot describe, each true if the problem has it."""
    unknown = targets_unknown_to_peft(problem)
    return {
        f"adapters on this model's {', '.join(unknown)}": unknown,
        "multi-token prediction (model.mtp_layers)": problem.workload.stack.mtp_layers,
    }
