"""Name the flags of a Megatron command that may bear on speed or memory, and are not understood."""

import re
from collections.abc import Iterator

from autotune.inputs.commands.megatron.arguments import ARGUMENT_BY_FLAG, DEFAULTS

# These decide what is learned, read, saved or logged, and hardly what a step costs.
HARMLESS = re.compile(
    r"""
    (min_|decoupled_(min_)?)?lr(_.*)? | .*weight_decay.* | adam_.* | .*opt_param_scheduler
    | init_method_.* | .*loss_scale.* | hysteresis | seed
    | (train_|valid_|test_)?data_(args_|cache_)?path | split | mock_data | dataloader_type
    | data_impl | no_mmap_bin_files | num_dataset_builder_threads | eod_mask_loss
    | .*tokenizer.* | tiktoken_.* | vocab_file | merge_file | trust_remote_code
    | make_vocab_size_divisible_by | encoder_(num_layers|seq_length)
    | (no_)?(save|load)(_.*)? | .*ckpt.* | finetune | async_save | pretrained_checkpoint
    | exit_.* | eval_.* | log_(interval|throughput|progress) | logging_level | .*tensorboard.*
    | wandb_.* | .*one_logger.* | distributed_(backend|timeout_.*) | local_rank
    | use_mcore_models | use_flash_attn | .*rope_scaling.* | rotary_scaling_factor
    | rope_type | mscale.* | apply_layernorm_1p | glu_linear_offset
    | moe_(aux|z)_loss_coeff | moe_router_(load_balancing_type|enable_expert_bias|bias_update_rate)
    | mtp_loss_scaling_factor | calculate_per_token_loss | megatron_fsdp_main_grads_dtype
    | rampup_batch_size | step_batch_size_schedule
    """,
    re.VERBOSE,
)


def unknown_flag_notes(flags: dict[str, list[str]]) -> Iterator[str]:
    """Yield a note that names those flags, if there are any."""
    unknown = [f"--{flag.replace('_', '-')}" for flag in flags if not _is_known(flag)]
    if unknown:
        yield (
            "No estimate includes these flags, which may bear on speed or memory: "
            f"{', '.join(unknown)}."
        )


def _is_known(flag: str) -> bool:
    name = ARGUMENT_BY_FLAG.get(flag, flag)
    return name in DEFAULTS or bool(HARMLESS.fullmatch(flag))
