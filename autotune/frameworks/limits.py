"""What the release of a framework that is exported to cannot be told to do.

Its profile may allow more, since published runs of other releases and of patched ones are priced by it too.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache

from autotune.rules.recipes import micro_batches_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Choice, offloaded


class Limit:
    """Of the field that is the test's last parameter. Those between it and the problem name earlier fields."""

    def __init__(
        self, rule: str, test: Callable[..., object], *, export_only: bool = False
    ) -> None:
        """`export_only` says that the framework can run it, and only our export cannot write it."""
        self.rule, self._test, self.export_only = rule, test, export_only
        _, *self.reads, self.field = inspect.signature(test).parameters

    def allows(self, problem: Problem, earlier: Mapping[str, Choice], value: Choice) -> bool:
        return bool(self._test(problem, *(earlier[name] for name in self.reads), value))


def needs_whole_sequences(model: Model) -> bool:
    """A ring of keys and values has no place for these."""
    return bool(model.sliding_window) or model.attention_sinks


NO_FLASH_1 = Limit(
    "FlashAttention-1 is gone", lambda _, attention_kernel: attention_kernel != "flash1"
)
STREAMS_UNDER_ZERO_3 = Limit(
    "streaming from the host or the disk needs zero=3",
    lambda _, offload, zero: zero == 3 or not offloaded(offload) & {"parameters", "disk"},
)

MEGATRON = (
    Limit(
        "with a window or sinks, cp deals out the heads, so tp x cp must divide model.kv_heads",
        lambda problem, tp, cp: (
            cp == 1
            or not needs_whole_sequences(problem.model)
            or problem.model.kv_heads % (tp * cp) == 0
        ),
    ),
    Limit(
        "experts with biases cannot be split by tp, so ep must be at least tp",
        lambda problem, tp, ep: ep >= tp or not (problem.model.experts and problem.model.mlp_bias),
    ),
    Limit(
        "experts under tp need sequence parallelism",
        lambda problem, tp, sequence_parallel: (
            sequence_parallel or tp == 1 or not problem.model.experts
        ),
    ),
    Limit(
        "a pipeline cannot offload activations",
        lambda _, pp, offload: pp == 1 or "activations" not in offload,
    ),
    Limit(
        "an offloaded optimizer needs zero=1",
        lambda _, offload, zero: zero == 1 or "optimizer" not in offload,
    ),
    Limit(
        "experts are sharded over all their ranks",
        lambda problem, shard_group: not (shard_group and problem.model.experts),
    ),
    NO_FLASH_1,
    Limit(
        "cp needs a fused attention kernel",
        lambda _, cp, attention_kernel: cp == 1 or attention_kernel == "flash",
    ),
    Limit(
        "offloaded activations cannot also be recomputed",
        lambda _, offload, recompute: recompute == "none" or "activations" not in offload,
    ),
    Limit(
        "only recompute=full takes a share of the layers",
        lambda _, recompute, recompute_share: recompute == "full" or recompute_share == 1,
    ),
    Limit("norms are always fused", lambda _, fused_norm: fused_norm),
    Limit(
        "Muon runs on the device, under zero=0 or 1, without a shard group",
        lambda _, offload, zero, shard_group, optimizer: (
            optimizer == "adamw" or (zero <= 1 and not shard_group and "optimizer" not in offload)
        ),
    ),
    Limit(
        "Muon does not run in fp16",
        lambda _, optimizer, precision: (optimizer, precision) != ("muon", "fp16"),
    ),
    Limit(
        "the layers in BF16 must all be on the last stage",
        lambda problem, pp, bf16_last_layers: bf16_last_layers <= problem.model.layers // pp,
    ),
)

TORCHTITAN = (
    Limit(
        "1F1B needs as many micro-batches as stages, and zero_bubble needs a vpp above 1",
        lambda problem, tp, cp, pp, micro_batch, vpp, pp_schedule: {
            "1f1b": micro_batches_of(problem, tp, cp, pp, micro_batch) >= pp,
            "zero_bubble": vpp > 1,
        }.get(pp_schedule, True),
    ),
    Limit("an ep above 1 must be at least tp", lambda _, tp, ep: ep == 1 or ep >= tp),
    Limit(
        "with cp, sequence parallelism needs 2 x cp x tp to divide job.seq_len",
        lambda problem, tp, cp, sequence_parallel: (
            cp == 1 or not sequence_parallel or problem.job.seq_len % (2 * cp * tp) == 0
        ),
    ),
    Limit(
        "cp, and an ep above tp, shard the weights",
        lambda _, tp, cp, ep, zero: zero or (cp == 1 and ep <= tp),
    ),
    Limit(
        "a shard group must hold whole groups of cp and of ep",
        lambda _, tp, cp, ep, shard_group: (
            not shard_group or (shard_group % cp == 0 and shard_group * tp % ep == 0)
        ),
    ),
    Limit(
        "the export has no layout for Muon's matrices",
        lambda _, optimizer: optimizer == "adamw",
        export_only=True,
    ),
    Limit(
        "experts have no NVFP4",
        lambda problem, precision: precision != "nvfp4" or not problem.model.experts,
    ),
    Limit("fp8 is scaled by row", lambda _, scaling: scaling != "tensorwise"),
    Limit(
        "the experts of all layers are quantised alike",
        lambda problem, bf16_last_layers: not (bf16_last_layers and problem.model.experts),
    ),
    Limit(
        "gradients are summed in fp32, which needs master weights",
        lambda _, master_weights: master_weights,
    ),
    Limit("gradients are summed in fp32", lambda _, grad_dtype: grad_dtype == "fp32"),
)

DEEPSPEED = (
    Limit(
        "cp deals out the heads, and does not go with tp",
        lambda problem, tp, cp: cp == 1 or (tp == 1 and problem.model.kv_heads % cp == 0),
    ),
    Limit("ZeRO-3 takes no experts", lambda problem, zero: zero < 3 or not problem.model.experts),
    STREAMS_UNDER_ZERO_3,
    NO_FLASH_1,
    Limit(
        "only the activations that recompute=full keeps can be offloaded",
        lambda _, offload, recompute: recompute == "full" or "activations" not in offload,
    ),
    Limit(
        "Muon scales its steps otherwise, and needs another learning rate",
        lambda _, optimizer: optimizer != "muon",
        export_only=True,
    ),
    Limit(
        "under zero=0, gradients have the dtype that computes",
        lambda _, zero, precision, grad_dtype: zero or grad_dtype == precision,
    ),
)

TRANSFORMERS = (
    Limit(
        "FSDP offloads the parameters together with their optimizer, and nothing else",
        lambda _, offload: offloaded(offload) in (set(), {"optimizer", "parameters"}),
    ),
    Limit("DDP is zero=0, and FSDP is 2 or 3", lambda _, zero: zero != 1),
    STREAMS_UNDER_ZERO_3,
    NO_FLASH_1,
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

LIMITS = {
    "megatron": MEGATRON,
    "torchtitan": TORCHTITAN,
    "deepspeed": DEEPSPEED,
    "transformers": TRANSFORMERS,
}


# The fields that each export's config and flags cannot carry: the user's script has to set them.
LEFT_TO_THE_SCRIPT = {
    "native": (),
    "megatron": (),
    "torchtitan": (),
    "deepspeed": (
        *("tp", "cp", "pp", "ep", "tp_overlap", "recompute", "recompute_share"),
        *("attention_kernel", "fused_norm", "fused_loss"),
    ),
    "transformers": ("attention_kernel", "fused_norm", "fused_loss"),
}


@cache
def limits_of(framework: str, field: str) -> tuple[Limit, ...]:
    return tuple(limit for limit in LIMITS.get(framework, ()) if limit.field == field)
