"""These are the names that each fine-tuning tool has for the Trainer's settings.

Commands are read and edited from the same table. A setting that a tool lacks is not in its table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Key:
    """A key is one tool's name for a setting."""

    name: str
    default: Any = None
    """The setting's value, in our terms, if the key is not stated."""
    spellings: Mapping[Any, Any] = field(default_factory=dict)
    """The tool's value for each of ours, where they differ."""
    older: "Key | None" = None
    """The key that earlier releases, or a plugin, have in its place."""
    is_known_by_older: bool = False
    """The older key still works and is the one that users know, so it is written and shown."""

    @property
    def best_known(self) -> "Key":
        """The key to use where neither the user's files nor their release call for another."""
        return self.older if self.older and self.is_known_by_older else self

    @property
    def with_older(self) -> list["Key"]:
        """This key, and then the ones that it replaced."""
        return [self, *(self.older.with_older if self.older else [])]

    def spelled(self, value: Any) -> Any:
        """Return our value as the tool writes it."""
        return self.spellings.get(value, value)

    def meaning_of(self, written: Any) -> Any:
        """Return the tool's value in our terms."""
        meanings = (ours for ours, theirs in self.spellings.items() if theirs == written)
        return next(meanings, written)


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A tool drives the Hugging Face Trainer from a config file or from flags."""

    name: str
    programs: tuple[str, ...] = ()
    """The commands and modules that start it."""
    overrides: Literal["--key value", "--dashed-key value", "key=value"] = "--key value"
    """How its command line sets a key."""
    marks: tuple[str, ...] = ()
    """A config file with one of these keys is this tool's."""
    keys: Mapping[str, Key]
    """Its keys, by the names of the fields of `Settings` and a few more for the model and job."""
    sharding_keys: Mapping[str, Key] = field(default_factory=dict)
    """Its own keys in the place of those in `SHARDING_KEYS`."""


FSDP_STRATEGIES = {2: "shard_grad_op", 3: "full_shard"}
RESHARDS = {2: False, 3: True}
OFFLOAD_DEVICES = {True: "cpu", False: "none"}
# DeepSpeed's are in its JSON, and FSDP's among the Trainer's arguments.
SHARDING_KEYS = {
    "deepspeed_stage": Key("zero_optimization.stage"),
    "deepspeed_optimizer": Key("zero_optimization.offload_optimizer.device", None, OFFLOAD_DEVICES),
    "deepspeed_parameters": Key("zero_optimization.offload_param.device", None, OFFLOAD_DEVICES),
    "deepspeed_share": Key("zero_optimization.offload_optimizer.ratio"),
    "deepspeed_overlap": Key("zero_optimization.overlap_comm"),
    "deepspeed_quantised_weights": Key("zero_optimization.zero_quantized_weights"),
    "deepspeed_quantised_gradients": Key("zero_optimization.zero_quantized_gradients"),
    "fsdp1_stage": Key("fsdp", spellings=FSDP_STRATEGIES),
    "fsdp2_stage": Key("fsdp", spellings=FSDP_STRATEGIES),
    "fsdp_version": Key("fsdp_config.version"),
    "fsdp_offload": Key("fsdp_config.cpu_offload"),
    "sync_each_batch": Key("sync_each_batch", False),
}
# These stand for the same in Accelerate's config, under deepspeed_config or fsdp_config.
ACCELERATE_KEYS = {
    "deepspeed_stage": Key("zero_stage"),
    "deepspeed_optimizer": Key("offload_optimizer_device", spellings=OFFLOAD_DEVICES),
    "deepspeed_parameters": Key("offload_param_device", spellings=OFFLOAD_DEVICES),
    "fsdp1_stage": Key("fsdp_sharding_strategy", spellings={2: "SHARD_GRAD_OP", 3: "FULL_SHARD"}),
    "fsdp2_stage": Key("fsdp_reshard_after_forward", spellings=RESHARDS),
    "fsdp_version": Key("fsdp_version"),
    "fsdp_offload": Key("fsdp_offload_params"),
}

EXPERT_KERNELS = {"loop": "eager", "grouped": "grouped_mm"}
CHECKPOINTING = Key(
    "activation_checkpointing", False, older=Key("gradient_checkpointing"), is_known_by_older=True
)
TRAINER_KEYS = {
    "model": Key("model_name_or_path"),
    "max_length": Key("max_length", older=Key("max_seq_length", older=Key("block_size"))),
    "micro_batch": Key("per_device_train_batch_size", 8),
    "accumulation_steps": Key("gradient_accumulation_steps", 1),
    "checkpointing": CHECKPOINTING,
    "compile": Key("torch_compile", False),
    "attn_implementation": Key("attn_implementation", "sdpa"),
    "use_liger_kernel": Key("use_liger_kernel", False),
    "group_by_length": Key(
        "train_sampling_strategy",
        False,
        {True: "group_by_length", False: "random"},
        older=Key("group_by_length"),
    ),
    "optim": Key("optim", "adamw_torch_fused"),
    "dataloader_num_workers": Key("dataloader_num_workers", 0),
    "bf16": Key("bf16", False),
    "fp16": Key("fp16", False),
    "tf32": Key("tf32"),
    "dtype": Key("dtype", "float32", older=Key("torch_dtype")),
    "adapter": Key("use_peft", "none", {"lora": True, "none": False}),
    "quantised": Key("load_in_4bit", False),
    "dora": Key("use_dora", False),
    "lora_rank": Key("lora_r", 16),
    "lora_targets": Key("lora_target_modules", "q_proj,v_proj"),
}

TRANSFORMERS = Tool(name="transformers", keys=TRAINER_KEYS)
TRL = Tool(
    name="trl",
    programs=(
        "trl",
        "trl.scripts.sft",
        "trl.scripts.dpo",
        "trl.scripts.grpo",
        "trl.scripts.reward",
    ),
    marks=("model_name_or_path", "per_device_train_batch_size"),
    keys=TRAINER_KEYS
    | {
        "max_length": Key("max_length", 1024, older=Key("max_seq_length")),
        "checkpointing": replace(CHECKPOINTING, default=True),
        "chunked_loss": Key("loss_type", True, {True: "chunked_nll", False: "nll"}),
        "offloads_activations": Key("activation_offloading", False),
        "padding_free": Key("padding_free", False),
        "packing": Key("packing", False),
        "bf16": Key("bf16", True),
    },
)


def _axolotl_attention_key() -> Key:
    """Return its key, with the older switches in the order in which Axolotl prefers them."""
    eager = Key("eager_attention", spellings={"eager": True})
    sdpa = Key("sdp_attention", spellings={"sdpa": True}, older=eager)
    flash = Key("flash_attention", spellings={"flash_attention_2": True}, older=sdpa)
    flex = Key("flex_attention", spellings={"flex_attention": True}, older=flash)
    return Key("attn_implementation", "sdpa", older=flex)


AXOLOTL = Tool(
    name="axolotl",
    programs=("axolotl", "axolotl.cli.train"),
    overrides="--dashed-key value",
    marks=("base_model",),
    keys=TRAINER_KEYS
    | {
        "model": Key("base_model"),
        "max_length": Key("sequence_len", 512),
        "micro_batch": Key("micro_batch_size", 1),
        "checkpointing": Key("gradient_checkpointing", False),
        "chunked_loss": Key("chunked_cross_entropy", False, older=Key("cut_cross_entropy")),
        "in_place_loss": Key("liger_cross_entropy", False),
        "fused_norm": Key("liger_rms_norm", False),
        "expert_kernel": Key("experts_implementation", "grouped", EXPERT_KERNELS),
        "offloads_activations": Key("activation_offloading", False),
        "attn_implementation": _axolotl_attention_key(),
        "use_liger_kernel": Key("liger_fused_linear_cross_entropy", False),
        "padding_free": Key("batch_flattening", False),
        "packing": Key("sample_packing", False),
        "group_by_length": Key("group_by_length", False),
        "optim": Key("optimizer", "adamw_torch_fused"),
        "bf16": Key("bf16", True),
        "dtype": Key("dtype", "auto"),
        "adapter": Key("adapter", "none"),
        "dora": Key("peft_use_dora", False),
        "lora_targets": Key("lora_target_modules", "all"),
    },
    sharding_keys={
        "fsdp2_stage": Key("fsdp_config.reshard_after_forward", spellings=RESHARDS),
        "fsdp_version": Key("fsdp_version"),
        "fsdp_offload": Key("fsdp_config.offload_params"),
    },
)
LLAMAFACTORY = Tool(
    name="llamafactory",
    programs=("llamafactory-cli", "lmf", "llamafactory.cli"),
    overrides="key=value",
    marks=("finetuning_type", "stage", "cutoff_len"),
    keys=TRAINER_KEYS
    | {
        "max_length": Key("cutoff_len", 2048),
        "checkpointing": Key("disable_gradient_checkpointing", True, {True: False, False: True}),
        "attn_implementation": Key(
            "flash_attn", "sdpa", {"eager": "disabled", "flash_attention_2": "fa2"}
        ),
        "use_liger_kernel": Key("enable_liger_kernel", False),
        "packing": Key("packing", False),
        "dtype": Key("pure_bf16", "float32", {"bfloat16": True, "float32": False}),
        "adapter": Key("finetuning_type", "lora", {"none": "full"}),
        "quantised": Key("quantization_bit", False, {True: 4}),
        "lora_rank": Key("lora_rank", 8),
        "lora_targets": Key("lora_target", "all"),
    },
)
SWIFT = Tool(
    name="swift",
    programs=("swift",),
    marks=("tuner_type", "train_type"),
    keys=TRAINER_KEYS
    | {
        "model": Key("model"),
        "micro_batch": Key("per_device_train_batch_size", 1),
        "checkpointing": Key("gradient_checkpointing", True),
        "attn_implementation": Key("attn_impl", "sdpa", {"flash_attention_2": "flash_attn"}),
        "padding_free": Key("padding_free", False),
        "packing": Key("packing", False),
        "group_by_length": Key("group_by_length", False),
        "bf16": Key("bf16", True),
        "expert_kernel": Key("experts_impl", "grouped", EXPERT_KERNELS),
        "dtype": Key("torch_dtype", "auto"),
        "adapter": Key(
            "tuner_type", "lora", {"none": "full"}, Key("train_type", None, {"none": "full"})
        ),
        "quantised": Key("quant_bits", False, {True: 4}),
        "lora_rank": Key("lora_rank", 8),
        "lora_targets": Key("target_modules", "all"),
    },
    # Its `deepspeed` and `fsdp` name a config that it ships, or a file.
    sharding_keys={
        "deepspeed_stage": Key("deepspeed", spellings={n: f"zero{n}" for n in range(4)}),
        "fsdp1_stage": Key("fsdp_config.reshard_after_forward", spellings=FSDP_STRATEGIES),
        "fsdp2_stage": Key("fsdp", spellings={2: "fsdp2 without resharding", 3: "fsdp2"}),
    },
)
TOOLS = {tool.name: tool for tool in (AXOLOTL, LLAMAFACTORY, SWIFT, TRL, TRANSFORMERS)}
"""The tools by their names. A file that has the marks of several is the first one's."""
