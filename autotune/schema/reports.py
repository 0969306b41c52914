"""The hook in each rank of the user's command reports what it trains, and then each step.

`trainers/attach/` writes these records as JSON. `plan` fills in a `Setup` from config files alone.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from autotune.schema.recipe import ExpertKernel, Precision

ShardingLibrary = Literal["none", "fsdp1", "fsdp2", "deepspeed"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """These are the speed settings of a Hugging Face Trainer, whichever tool drives it."""

    micro_batch: int = 1
    accumulation_steps: int = 1
    checkpointing: bool = False
    compile: bool = False
    chunked_loss: bool = False
    library: ShardingLibrary = "none"
    zero: int = 0
    offloads_optimizer: bool = False
    offloads_parameters: bool = False
    offloads_activations: bool = False
    tp: int = 1
    cp: int = 1
    precision: Precision = "fp32"
    is_mixed: bool = False
    """Whether Accelerate mixes precisions, so that the weights need not be in `precision`."""
    has_fp32_weights: bool = True
    """Whether the trained weights were loaded in fp32."""
    has_fp32_base: bool = False
    """Whether the model's own weights, beneath any adapter, were. Earlier reports lack it."""
    sharded_loading: bool = True
    dp_overlap: bool = True
    """DeepSpeed's `overlap_comm`. The other libraries always overlap."""
    has_fp32_gradients: bool = False
    """Whether DeepSpeed is told to add up its gradients in fp32."""
    deepspeed_sizes: dict[str, Any] = field(default_factory=dict)
    """The keys of DeepSpeed's `zero_optimization`, among which are the sizes of its buffers."""
    in_place_loss: bool = False
    """Whether Liger's cross-entropy runs on the whole logits."""
    expert_kernel: ExpertKernel = "grouped"
    kbit_upcast: bool | None = None
    """Whether a 4-bit model's other weights are in fp32, or None if that is not known."""
    tf32: bool | None = None
    """Whether fp32 matmuls run in TF32, or None if that is not known."""

    # The rest are searched as switches of the same name, such as recipe.extra.packing.
    attn_implementation: str | None = None
    use_liger_kernel: bool = False
    padding_free: bool = False
    packing: bool = False
    group_by_length: bool = False
    optim: str | None = None
    """The optimizer's name, or None if the script or DeepSpeed's config makes its own."""
    dataloader_num_workers: int = 0
    sync_each_batch: bool = False


@dataclass(frozen=True, kw_only=True)
class Origin:
    """This says where the script's TrainingArguments came from."""

    keys: tuple[str, ...] = ()
    """The keys that its parser takes. It has none if the arguments are written in the code."""
    file: str | None = None
    """The file that the parser read, if it did not read the command line."""
    line: str | None = None
    """The user's own line that made them, as FILE:LINE."""
    kind: str | None = None
    """The name of their class, such as SFTConfig."""


@dataclass(frozen=True, kw_only=True)
class LongestRows:
    """This is what a scan of the training data found."""

    rows: int
    rows_seen: int
    indices: tuple[int, ...]
    """The longest rows, the longest first."""
    lengths: tuple[int, ...]
    """An even sample of the rows' lengths in tokens, with the longest. Prompts have none."""
    lengths_in_pairs: tuple[int, ...] = ()
    """The same for each sequence on its own, if the rows are pairs that could be told apart."""

    def sequence_lengths(self, sequences_per_row: int) -> tuple[int, ...]:
        """Return the sample for a task whose rows have so many sequences."""
        if sequences_per_row > 1 and self.lengths_in_pairs:
            return self.lengths_in_pairs
        return tuple(math.ceil(length / sequences_per_row) for length in self.lengths)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A set-up is what a command trains, on what, and with which settings."""

    tool: str
    """It is transformers, trl, axolotl, llamafactory or swift, or else `script`."""
    tool_version: str | None = None
    """The tool's release, or "" if that is not known. Earlier releases of ours report None."""
    settings: Settings | None = None
    """A script that does not use the Trainer has none that can be read."""
    script_precision: Precision | None = None
    """The format that such a script's model computes in."""
    has_begun: bool = False
    """Whether the training had begun, so that all the settings were in force."""

    model_name: str = ""
    model_config: dict[str, Any] = field(default_factory=dict)
    """The content of its config.json, if it has one."""
    parameters: int | None = None
    """The model's parameters as counted, without its adapters."""
    adapter: Literal["none", "lora", "qlora", "dora"] = "none"
    lora_rank: int = 16
    lora_targets: tuple[str, ...] = ()
    method: str | None = None
    """The tool's name for its method, such as `dpo`, or "" for plain training.

    It is None in the reports of a release that knew no tasks, whose sweeps keep their job.
    """
    task_arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments that belong to that method, under TRL's names."""
    attention_backends: tuple[str, ...] = ()
    """The values of `attn_implementation` that the model has, beside `eager`."""
    can_checkpoint: bool = True
    """Whether the model has activation checkpointing."""
    dropout: float = 0.0
    """The highest rate in the model or its adapters."""

    longest_rows: LongestRows | None = None
    planned_steps: int | None = None
    """The optimizer steps of the user's whole training."""
    steps_per_cycle: int = 1
    """The steps after which the work repeats. GRPO may generate for several steps at once."""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """Those of the Trainer's arguments that may be edited, if this release has them."""
    origin: Origin = field(default_factory=Origin)
    argv: tuple[str, ...] = ()
    installed: tuple[str, ...] = ()
    """The optional packages that are there, such as `liger_kernel`."""

    ranks: int | None = None
    ranks_per_node: int | None = None
    replicas_per_rank: int = 1
    """It is above 1 if one process drives several GPUs, with DataParallel."""
    gpus: tuple[dict[str, Any], ...] = ()
    """Every GPU that the rank sees, as `trainers/probe.py` describes it."""
    visible_gpus: tuple[str | None, ...] = ()
    """The rank's CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES."""
    resident_bytes: int = 0
    """The host memory of the process before it trains."""

    # The driver adds these from the steps of the first run.
    data_wait_share: float = 0.0
    examples_per_step: int | None = None
    tokens_per_example: int | None = None
    gpus_per_rank: int = 1
    peak_bytes: int = 0
    ran_out_of_memory: bool = False

    @property
    def is_of_earlier_release(self) -> bool:
        """Whether a release without the tools' profiles stored it. Its sweep keeps its settings."""
        return self.tool_version is None

    @property
    def devices(self) -> int | None:
        """The devices that each hold a rank, or a replica of DataParallel."""
        return self.ranks and self.ranks * self.replicas_per_rank

    @property
    def global_batch(self) -> int | None:
        """The rows in one optimizer step, if they are known."""
        settings = self.settings
        if settings is None or self.devices is None:
            return self.examples_per_step
        dp = self.devices // (settings.tp * settings.cp)
        return settings.micro_batch * settings.accumulation_steps * dp


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """This is one optimizer step, of one rank or of all of them together."""

    time_s: float
    peak_bytes: int
    wait_s: float = 0.0
    """The part of its time that was spent waiting for data."""
    examples: int
    tokens: int
    """The real tokens, without padding."""
    padded: int
    """All the tokens that the model was given."""
    targets: int
    """The terms of which the loss is a mean."""
    checksum: int
    """The sum of the real tokens' ids. Two steps on the same examples have the same."""
    loss: float | None
    token_loss: float | None = None
    """The loss with equal weight on each token, if the Trainer weighs each micro-batch alike."""
    gpus_used: int = 1


@dataclass(frozen=True, kw_only=True)
class EndReport:
    """This ends a rank's report, after the step on the worst batch."""

    peak_bytes: int = 0
    memory_caveat: str = ""
    """What the memory was measured on, if that was not the worst batch."""
    error: str = ""
    """Why the hook cannot watch this command."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    """This is what the hook saw of a run that was timed, beyond its time and its memory."""

    tokens_per_step: float
    padded_tokens_per_step: float
    data_wait_share: float
    planned_steps: int | None
    memory_caveat: str
    """What the memory was measured on, if that was not the worst batch."""
    loss_difference: float | None
    """Its mean loss less the baseline's on the same batches, or None if they do not compare."""
    reweights_tokens: bool
    """Whether its micro-batch moves the loss, since the Trainer weighs each micro-batch alike."""
