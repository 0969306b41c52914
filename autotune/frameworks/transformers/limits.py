"""These are the recipes and jobs that the Hugging Face Trainer cannot be told to run."""

from autotune.frameworks.limits import NO_FLASH_1, STREAMING_NEEDS_ZERO_3, Limit
from autotune.frameworks.transformers.adapters import targets_unknown_to_peft
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS


def _can_checkpoint(problem: Problem) -> bool:
    profile = problem.model.profiled
    return profile is None or profile.can_checkpoint


LIMITS = (
    Limit(
        "FSDP offloads the parameters together with their optimizer, and nothing else",
        lambda _, offload: offloaded(offload) in (set(), {"optimizer", "parameters"}),
    ),
    Limit("DDP is zero=0, and FSDP is 2 or 3", lambda _, zero: zero != 1),
    STREAMING_NEEDS_ZERO_3,
    NO_FLASH_1,
    Limit(
        "this model's class has no checkpointing, so only FSDP's own can recompute it",
        lambda problem, zero, recompute: recompute == "none" or zero or _can_checkpoint(problem),
    ),
    Limit(
        "GaLore needs zero=0",
        lambda _, zero, optimizer: not (zero and optimizer.startswith("galore")),
    ),
    Limit(
        "8-bit AdamW is not offloaded",
        lambda _, offload, optimizer: optimizer == "adamw" or offload == "none",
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
        "gradients have the dtype of the weights that are stepped",
        lambda _, master_weights, grad_dtype: grad_dtype == "fp32" or not master_weights,
    ),
)


def unsupported_settings(problem: Problem) -> dict[str, object]:
    """Return the settings that the export cannot describe, each true if the problem has it."""
    unknown = targets_unknown_to_peft(problem)
    return {
        f"adapters on this model's {', '.join(unknown)}": unknown,
        "multi-token prediction (model.mtp_layers)": problem.workload.stack.mtp_layers,
    }
