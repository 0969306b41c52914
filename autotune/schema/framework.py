"""A framework's profile says what is legal in it, how it works, and what its overheads are."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Choice, Recipe

Choices = dict[str, tuple[Choice, ...]]
"""The values that are allowed for some recipe fields."""
FusedLoss = Literal["overwrite", "in_place", "chunked", "chunked_backward", "liger", "tiled"]
ModelCode = Literal["generic", "native", "transformers"]
ToolName = Literal["transformers", "trl", "axolotl", "llamafactory", "swift"]

OVERHEADS = (
    "kernel_factor",
    "traffic_factor",
    "launch_us",
    "network_factor",
    "exposed_share",
    "activation_factor",
)
DEEPSPEED_SIZES = (
    "deepspeed_reduce_bucket",
    "deepspeed_prefetch_bucket",
    "deepspeed_max_live_parameters",
    "deepspeed_max_reuse_distance",
    "deepspeed_sub_group",
)
LABELS = ("name", "aliases", "version", "tool", "command_keys")
NOT_HOW_IT_WORKS = (*LABELS, "choices", "needs", "usual", *OVERHEADS, "time_error", "memory_error")


@dataclass(frozen=True, kw_only=True)
class Framework:
    """This is the `framework` section: the profile of the software that will run a recipe.

    The defaults describe a textbook implementation that can do everything. A profile's YAML file
    may say `extends: megatron`, and then states only the keys in which it differs from that one.
    """

    name: str = "generic"
    """The label in summaries and run tables. It changes no estimate, rule or export."""
    aliases: tuple[str, ...] = ()
    """Other names by which `framework=` and run tables find the profile. They are not inherited."""
    version: str | None = None
    """The release that the profile describes. It is a label, like the name."""
    tool: ToolName | None = None
    """The fine-tuning tool in whose keys recipes are shown. Null shows autotune's short names."""
    command_keys: tuple[str, ...] = ()
    """The keys that your command uses for settings that have several, such as `max_seq_length`.
    Recipes are shown in them. They are read from a command after `--`."""
    target: str | None = None
    """The framework that recipes are exported to, and whose release's limits they must keep to.

    Null means no export and no such limits, which suits another release or a patched framework.
    """

    # What is legal, and what is meant where nothing is said.
    choices: Choices = field(default_factory=dict, hash=False)
    """The values that the framework has, for each recipe field in which it lacks some."""
    needs: dict[str, Choices] = field(default_factory=dict, hash=False)
    """The values that later recipe fields must have once a field is on, as in pp: {zero: [0]}."""
    usual: dict[str, Choice] = field(default_factory=dict, hash=False)
    """The framework's default for each recipe field in which that is not the simplest value."""
    stage_split: Literal["even", "layers", "blocks", "weights", "flops"] = "layers"
    """How layers are dealt out to pipeline stages.

    `even` allows only equal stages. `layers` gives equal stages where it can, and otherwise counts
    the embedding and the head as a layer each, as `blocks` always does. `weights` balances the
    parameters, and `flops` makes the slowest stage as quick as it can be. The built-in trainer
    always splits by `flops`.
    """
    tied_pipelines: bool = True
    """A model with tied embeddings can be pipelined, with a copy on the first and last stage."""
    tp_across_nodes: bool = True
    """A tensor-parallel group may span several nodes."""
    replicates_kv: bool = False
    """Key and value heads can be copied to several ranks, so tp may be above model.kv_heads."""

    # The mechanisms that it is made of. The prior has a cost module for each.
    model_code: ModelCode = "generic"
    """Whose layers run. Those of the built-in trainer are known tensor by tensor, and so are those
    of transformers for a model that was read from a config.json."""
    layer_library: Literal["torch", "megatron", "transformer_engine"] = "torch"
    """Whose matmuls the layers are made of. Megatron's own share a scratch buffer. Transformer
    Engine's have workspaces, and in FP8 or FP4 they keep quantised inputs and copies of weights."""
    sharding: Literal["generic", "flat_buffers", "fsdp1", "fsdp2", "deepspeed"] = "generic"
    """The library that gathers weights and reduces gradients, unless `recipe.sharding_backend`
    names another. `flat_buffers` is textbook ZeRO, as in Megatron, and `generic` means the same."""
    pipeline_runtime: Literal["generic", "torch"] = "generic"
    """What runs the pipeline's schedule. `torch` is torch.distributed.pipelining."""
    context_parallel: Literal["ring", "all_to_all"] = "ring"
    """Whether cp passes keys and values round a ring, or trades sequence for heads like Ulysses."""
    loss_kernel: FusedLoss = "overwrite"
    """What `recipe.fused_loss` does, where `recipe.loss_kernel` is null.

    `overwrite` writes the logits' gradient over the logits, as Transformer Engine does. `in_place`
    works on an fp32 copy, as Megatron does. The others hold a part of the logits, and are also what
    `recipe.loss_kernel=chunked` means: `chunked` makes them in chunks and again in backward,
    `chunked_backward` runs forward and backward on each of eight chunks, `liger` takes the
    gradients in forward, and `tiled` is TRL's.
    """
    offload_runtime: Literal["generic", "per_tensor"] = "generic"
    """How state is offloaded. `per_tensor` sends each gradient to the host once it is ready."""
    rl_sharding: Literal["deepspeed", "fsdp1", "fsdp2"] = "deepspeed"
    """The library with which TRL shards a reference model, and gathers weights to generate,
    unless `recipe.sharding_backend` names another."""

    # How it works, from its source code.
    vocab_multiple: int = 1
    """Each rank's share of the vocabulary is padded to a multiple of this many tokens."""
    casts_weights: bool = False
    """As in FSDP, the master weights are the parameters, and each step casts its own copy."""
    keeps_16_bit_gradients: bool = False
    """It keeps 16-bit gradients beside the fp32 ones."""
    keeps_gathered_inputs: bool = False
    """Sequence parallelism saves a matmul's whole input for backward, and not this rank's shard."""
    fused_elementwise: bool = False
    """RoPE, the activation and casts are fused kernels, even without `recipe.compile`."""
    vendor_attention: bool = False
    """Attention runs the kernel that was written for the device, and not FlashAttention-2."""
    in_place_loss: bool = False
    """The unfused cross-entropy works in place on the logits, and so holds fewer copies of them."""
    fused_gradient_accumulation: bool = False
    """Below ZeRO-2, matmuls add their weights' gradients straight to one flat buffer."""
    shards_logits: bool = True
    """Under tp, each rank takes the loss of its share of the vocabulary, and gathers no logits."""
    expandable_segments: bool = False
    """Torch's allocator runs with `expandable_segments:True`, and so reserves less.

    An allocator setting in your environment, such as `PYTORCH_CUDA_ALLOC_CONF`, overrules this.
    """
    fused_optimizer: bool = True
    """The optimizer's step is a fused kernel, with no temporary copy of its state."""
    reentrant_recompute: bool = False
    """Checkpointing is torch's reentrant kind, and wraps each of FSDP's units from outside, as in
    Transformers 4. FSDP1 then keeps the input of every frozen layer until backward is over."""
    late_zero1_sum: bool = False
    """ZeRO-1 all-reduces the whole gradient, and only once backward is over."""
    kbit_upcast: bool = False
    """Under `qlora` it casts the weights that are not quantised to fp32, unless the job says."""
    tf32: bool = False
    """Its fp32 matmuls run in TF32, unless the job says."""

    # DeepSpeed's own settings. Sizes count elements.
    deepspeed_reduce_bucket: int | None = None
    """DeepSpeed's `reduce_bucket_size`. Null is the Trainer's "auto", the hidden size squared."""
    deepspeed_prefetch_bucket: int | None = None
    """Its `stage3_prefetch_bucket_size`. Null is "auto", 0.9 of the hidden size squared."""
    deepspeed_max_live_parameters: int = 10**9
    """Its `stage3_max_live_parameters`: it prefetches no more once so many are gathered."""
    deepspeed_max_reuse_distance: int = 10**9
    """Its `stage3_max_reuse_distance`: a weight stays gathered if its next use is so near."""
    deepspeed_sub_group: int = 10**9
    """Its `sub_group_size`: ZeRO-3 steps so many of a rank's parameters at a time."""

    # The overheads, which scripts/fit_priors.py fits.
    kernel_factor: float = 1.0
    """The factor on the time of matmuls and attention, against the same kernels run alone."""
    traffic_factor: float = 1.0
    """The factor on the time of memory-bound work."""
    launch_us: float = 25.0
    """The host's time to issue one operator, in microseconds."""
    network_factor: float = 1.0
    """The factor on the time of collectives."""
    exposed_share: float = 0.5
    """The share of a step's gradient reduction that could overlap with compute, and does not."""
    activation_factor: float = 1.0
    """A factor on the bytes of activations and logits, for your own profile. It is not fitted."""

    # The errors that remain, from the same script.
    time_error: float = 0.2
    """The standard deviation of log(measured / predicted) for a step that only computes.

    Waiting for links or for the host adds to it, as does what no published run covers.
    """
    memory_error: float = 0.15
    """The standard deviation of log(measured / predicted) for a peak that is all activations.

    Weights and optimizer state are known better, so they narrow the interval.
    """

    def __post_init__(self) -> None:
        factors = [name for name in OVERHEADS if name != "exposed_share"]
        positive = (*factors, "time_error", "memory_error", "vocab_multiple")
        require_positive("framework", **{name: getattr(self, name) for name in positive})
        if not 0 <= self.exposed_share <= 1:
            raise BadInput(f"framework.exposed_share={self.exposed_share} must be from 0 to 1.")
        for name in DEEPSPEED_SIZES:
            if (getattr(self, name) or 0) < 0:
                raise BadInput(f"framework.{name}={getattr(self, name)} must not be negative.")
        self._check_recipe_fields()

    def _check_recipe_fields(self) -> None:
        needs: list[tuple[str, str]] = []
        for switch, choices in self.needs.items():
            needs += [(switch, needed) for needed in choices]
        for name in (*self.choices, *self.usual, *self.needs, *(needed for _, needed in needs)):
            if name not in RECIPE_FIELDS:
                raise BadInput(
                    f"framework={self.name}: {name} is not a recipe field. "
                    f"{suggest(name, RECIPE_FIELDS)}"
                )
        for switch, needed in needs:
            if RECIPE_FIELDS.index(needed) <= RECIPE_FIELDS.index(switch):
                raise BadInput(
                    f"framework.needs: {switch} can need only later fields, "
                    f"and {needed} is chosen before it."
                )

    @property
    def is_unsharded_command(self) -> bool:
        """Whether it describes a user's own Trainer command, which as yet shards nothing."""
        return bool(self.tool) and self.target is None and self.usual.get("zero") == 0

    @property
    def built_in(self) -> bool:
        """Return whether this is the built-in trainer, which runs the trials."""
        return self.target == "native"

    @property
    def implementation(self) -> tuple[object, ...]:
        """Return what profiles of the same software share, whatever their names and overheads.

        That is the target, where Bridge is one more way to configure Megatron. A profile without
        one is known by how it works.
        """
        if self.target:
            return (self.target.removesuffix("-bridge"),)
        names = (field.name for field in fields(self))
        return tuple(getattr(self, name) for name in names if name not in NOT_HOW_IT_WORKS)

    @property
    def default_recipe(self) -> Recipe:
        """Return the recipe that the framework runs where nothing is said."""
        defaults: dict[str, Any] = self.usual
        if defaults.get("optimizer") != "muon":  # A usual balancing waits for Muon to be chosen.
            defaults = defaults | {"balanced_muon": False}
        return replace(SIMPLEST, **defaults)
