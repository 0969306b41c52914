"""Who will run a recipe: what is legal there, how it holds its tensors, and its fitted overheads."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Choice, Recipe

Choices = dict[str, tuple[Choice, ...]]


@dataclass(frozen=True, kw_only=True)
class Framework:
    """The defaults describe a textbook implementation that can do everything."""

    name: str = "generic"
    aliases: tuple[str, ...] = ()
    target: str | None = None
    """The folder of `autotune.frameworks` that holds its limits, its export and its log format."""

    # What is legal, and what is meant where nothing is said.
    choices: Choices = field(default_factory=dict, hash=False)  # for the fields that it narrows
    needs: dict[str, Choices] = field(
        default_factory=dict, hash=False
    )  # of later fields, once a field is on
    usual: dict[str, Choice] = field(
        default_factory=dict, hash=False
    )  # where that is not the plainest
    stage_split: Literal["even", "layers", "blocks", "weights", "flops"] = "layers"
    """How layers are dealt out to pipeline stages. `even` allows only equal stages. `layers` gives
    equal stages where it can, and otherwise counts the embedding and the head as a layer each, as
    `blocks` always does. `weights` balances parameters, and `flops` makes the slowest stage quickest."""
    tied_pipelines: bool = True  # a tied embedding may lie on the first stage and the last
    tp_across_nodes: bool = True
    replicates_kv: bool = False  # so that tp may be above kv_heads

    # The mechanisms that it is made of. Each value other than `generic` is a cost module of the prior.
    model_code: Literal["generic", "native"] = "generic"
    """Whose layers run. Those of the built-in trainer are known tensor by tensor."""
    sharding: Literal["generic", "fsdp2"] = "generic"
    """The library that gathers weights and reduces gradients."""
    pipeline_runtime: Literal["generic", "torch"] = "generic"
    """Who runs the pipeline's schedule. `torch` is torch.distributed.pipelining."""
    context_parallel: Literal["ring", "all_to_all"] = "ring"
    """Whether cp passes keys and values round a ring, or trades sequence for heads as Ulysses does."""
    loss_kernel: Literal["overwrite", "chunked"] = "overwrite"
    """What `recipe.fused_loss` does: write the gradient over the logits, or make them chunk by chunk."""
    offload_runtime: Literal["generic", "per_tensor"] = "generic"
    """How state is offloaded. `per_tensor` sends each gradient to the host as soon as it is ready."""

    # How it works, from its source code.
    vocab_multiple: int = 1  # it pads each rank's share of the vocabulary to this
    casts_weights: bool = (
        False  # as FSDP: the master weights are the parameters, and each step builds its own copy
    )
    keeps_16_bit_gradients: bool = False  # beside the fp32 ones
    keeps_gathered_inputs: bool = (
        False  # sequence parallelism saves a matmul's whole input, not this rank's shard
    )
    fused_elementwise: bool = False  # RoPE, the activation and casts, even without `compile`
    vendor_attention: bool = (
        False  # the kernel that was written for the device, not FlashAttention-2
    )
    in_place_loss: bool = False
    fused_optimizer: bool = True
    late_zero1_sum: bool = (
        False  # ZeRO-1 all-reduces the whole gradient, and only once backward is over
    )

    # Fitted by scripts/fit_priors.py.
    kernel_factor: float = (
        1.0  # on the time of matmuls and attention, against the same kernels alone
    )
    traffic_factor: float = 1.0  # on the time of memory-bound work
    launch_us: float = 25.0  # the host's time to issue one operator
    network_factor: float = 1.0  # on the time of collectives
    exposed_share: float = (
        0.5  # of a step's one gradient sum that could hide behind compute, and does not
    )
    activation_factor: float = 1.0  # on the bytes of activations and logits

    # Standard deviations of log(measured / predicted), from the same script.
    time_error: float = 0.2
    memory_error: float = (
        0.15  # of a peak that is all activations; weights and optimizer state are surer
    )

    def __post_init__(self) -> None:
        positive = (
            *(name for name in OVERHEADS if name != "exposed_share"),
            "time_error",
            "memory_error",
        )
        require_positive(
            "framework", **{name: getattr(self, name) for name in (*positive, "vocab_multiple")}
        )
        if not 0 <= self.exposed_share <= 1:
            raise BadInput(f"framework.exposed_share={self.exposed_share} must be from 0 to 1.")
        needed = [(switch, name) for switch, names in self.needs.items() for name in names]
        for name in (*self.choices, *self.usual, *self.needs, *(name for _, name in needed)):
            if name not in RECIPE_FIELDS:
                raise BadInput(
                    f"framework={self.name}: {name} is not a recipe field. {suggest(name, RECIPE_FIELDS)}"
                )
        for switch, name in needed:
            if RECIPE_FIELDS.index(name) <= RECIPE_FIELDS.index(switch):
                raise BadInput(
                    f"framework.needs: {switch} can need only later fields, and {name} is chosen before it."
                )

    @property
    def built_in(self) -> bool:
        """It is the trainer that runs the trials, so its limits and its ways are known exactly."""
        return self.target == "native"

    @property
    def implementation(self) -> tuple[object, ...]:
        """What profiles of the same software have in common, whatever their names and overheads."""
        return self.target, self.stage_split, self.casts_weights, self.keeps_16_bit_gradients

    @property
    def default_recipe(self) -> Recipe:
        usual: dict[str, Any] = self.usual
        return replace(SIMPLEST, **usual)


OVERHEADS = (
    "kernel_factor",
    "traffic_factor",
    "launch_us",
    "network_factor",
    "exposed_share",
    "activation_factor",
)
