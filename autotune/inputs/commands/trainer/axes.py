"""Choose what to search for a Trainer's command. Nothing here changes what is learned.

Each switch costs trials, so it is searched only if the first run shows that it can gain.
"""

from collections.abc import Mapping
from typing import Any, get_args

from autotune.frameworks.deepspeed.quantisation import lacks_reduce_scatter
from autotune.frameworks.transformers.settings import FUSED_ADAMW, UNFUSED_ADAMW, has_master_weights
from autotune.inputs.commands.trainer.editor import Editor
from autotune.inputs.commands.trainer.kernels import kernel_refusals
from autotune.inputs.commands.trainer.sharding import (
    has_deepspeed_json,
    library_to_edit,
    turns_off_sharded_loading,
)
from autotune.inputs.config.axes import AUTO
from autotune.inputs.machine import host
from autotune.schema.recipe import AttentionKernel, Choice
from autotune.schema.reports import Settings, Setup

NOTABLE_WAIT_SHARE = 0.03
MOST_WORKERS = 8
FLASH_ATTENTION = "flash_attention_2"


def editable_choices(editor: Editor, settings: Settings) -> dict[str, list[Choice] | None]:
    """Return the recipe fields that the command can change, with their values. None means any."""
    choices: dict[str, list[Choice] | None] = {"precision": ["fp32", "bf16", "fp16"]}
    if not _has_fixed_micro_batch(editor):
        choices["micro_batch"] = None
    for field, setting, values in (
        ("recompute", "checkpointing", ["none", "full"]),
        ("compile", "compile", [False, True]),
        ("fused_loss", "chunked_loss", [False, True]),
        ("expert_kernel", "expert_kernel", ["grouped", "loop"]),
    ):
        if editor.has_key_for(setting):
            choices[field] = list(values)
    if not editor.setup.can_checkpoint:
        choices.pop("recompute", None)

    library = library_to_edit(editor.stated, editor.setup, settings)
    if library == "deepspeed":
        choices |= {"zero": [0, 1, 2, 3], "offload": ["none", "optimizer", "parameters"]}
    elif library != "none":
        choices |= {"zero": [0, 2, 3], "offload": ["none", "parameters"]}
        setup = editor.setup
        if has_master_weights(setup, settings.library) and not has_master_weights(setup, "none"):
            choices["zero"] = [2, 3]  # DDP would train without FSDP's fp32 copy of the weights.
    elif editor.has_key_for("offloads_activations") and not settings.offloads_optimizer:
        choices["offload"] = ["none", "activations"]
    if library != "none" and settings.offloads_activations:
        del choices["offload"]
    choices["sync_each_batch"] = [True, False]
    if library == "deepspeed" and has_deepspeed_json(editor):
        choices["dp_overlap"] = [True, False]
    if library == "deepspeed" and turns_off_sharded_loading(editor):
        choices["sharded_loading"] = [True, False]
    refusals = refused_values(editor, settings)
    kernels = get_args(AttentionKernel)
    choices["attention_kernel"] = [
        kernel for kernel in kernels if kernel not in refusals["attention_kernel"]
    ]
    if "collective_dtype" not in refusals:
        choices["collective_dtype"] = [None, "int8"]
    return choices


def refused_values(editor: Editor, settings: Settings) -> dict[str, dict[Choice, str]]:
    """Return the reason for each kernel and quantisation that the command cannot be told."""
    setup = editor.setup
    refusals = {"attention_kernel": kernel_refusals(editor.stated.tool, setup, settings)}
    if settings.library != "deepspeed" or not has_deepspeed_json(editor):
        reason = "ZeRO++ is set in DeepSpeed's JSON, and the command has none"
        refusals["collective_dtype"] = {"int8": reason}
    elif lacks_reduce_scatter(settings.deepspeed_sizes):
        reason = "quantised gradients need reduce_scatter, which DeepSpeed's JSON turns off"
        refusals["collective_dtype"] = {"int8": reason}
    elif setup.argv and not setup.gpus:
        refusals["collective_dtype"] = {"int8": "DeepSpeed has no quantiser for a CPU"}
    return refusals


def default_axes(
    editor: Editor, settings: Settings, choices: Mapping[str, list[Choice] | None]
) -> dict[str, Any]:
    """Return the `recipe` section that is searched unless the user says otherwise."""
    setup = editor.setup
    is_on_a_cpu = bool(setup.argv) and not setup.gpus
    fields = ["micro_batch", "recompute"]
    # On a CPU, the ranks share the host's memory and its cores.
    if not is_on_a_cpu or settings.library != "none" or setup.ran_out_of_memory:
        fields.append("zero")
    if not is_on_a_cpu:
        fields.append("offload")
    if setup.adapter != "qlora" and not _generates(setup):
        fields.append("compile")
    if setup.tool == "axolotl" and not settings.use_liger_kernel:
        fields.append("fused_loss")

    axes: dict[str, Any] = {field: AUTO for field in fields if field in choices}
    if "offload" in axes and (setup.ran_out_of_memory or settings.offloads_optimizer):
        axes["offload"] = choices["offload"]  # `auto` would wait for the prior to see the need.
    if "compile" in axes and settings.compile:
        axes["compile"] = choices["compile"]
    is_promising = {
        "sync_each_batch": "zero" in axes or settings.library != "none",
        "dp_overlap": not (settings.dp_overlap or is_on_a_cpu),
        "sharded_loading": not settings.sharded_loading,
        # A release that has only the loop has no key for it.
        "expert_kernel": editor.stated.setting("expert_kernel") == "loop",
    }
    axes |= {field: choices[field] for field in choices if is_promising.get(field)}
    if switches := _promising_switches(editor, settings, may_shard="zero" in axes):
        axes["extra"] = switches
    return axes


def _promising_switches(
    editor: Editor, settings: Settings, *, may_shard: bool
) -> dict[str, list[Choice]]:
    """Return the switches to search, each with the command's own value first."""
    setup = editor.setup
    better: dict[str, Choice] = {}
    attention = _best_attention(setup, settings)
    if attention != settings.attn_implementation:
        better["attn_implementation"] = attention
    if setup.gpus and "liger_kernel" in setup.installed and not settings.use_liger_kernel:
        better["use_liger_kernel"] = True
    # Only FlashAttention skips the work between the sequences of one row.
    is_padded = _has_varied_lengths(setup) and not (settings.padding_free or settings.packing)
    if is_padded and str(attention).startswith("flash"):
        better["padding_free"] = True
    if settings.optim == UNFUSED_ADAMW:
        better["optim"] = FUSED_ADAMW
    workers = min(MOST_WORKERS, max(1, host.cpu_cores() // (setup.ranks_per_node or 1) - 1))
    # Workers would read a stream in another order.
    if setup.data_wait_share > NOTABLE_WAIT_SHARE and setup.longest_rows:
        better["dataloader_num_workers"] = max(workers, settings.dataloader_num_workers)

    better = {name: value for name, value in better.items() if editor.has_key_for(name)}
    library = library_to_edit(editor.stated, setup, settings) if may_shard else settings.library
    if setup.is_of_earlier_release and setup.argv and library.startswith("fsdp"):
        better["sync_each_batch"] = not settings.sync_each_batch
    return {
        name: [getattr(settings, name), value]
        for name, value in better.items()
        if value != getattr(settings, name)
    }


def _best_attention(setup: Setup, settings: Settings) -> str | None:
    if settings.attn_implementation not in ("eager", "sdpa"):
        return settings.attn_implementation
    can_flash = setup.gpus and "flash_attn" in setup.installed and settings.precision != "fp32"
    if can_flash and FLASH_ATTENTION in setup.attention_backends:
        return FLASH_ATTENTION
    return "sdpa" if "sdpa" in setup.attention_backends else settings.attn_implementation


def _has_varied_lengths(setup: Setup) -> bool:
    return setup.longest_rows is not None and len(set(setup.longest_rows.lengths)) > 1


def _generates(setup: Setup) -> bool:
    return "generation_batch_size" in setup.hyperparameters


def _has_fixed_micro_batch(editor: Editor) -> bool:
    """Return whether another micro-batch would change the examples in a step."""
    accelerator = editor.setup.arguments.get("accelerator_config", {})
    return bool(accelerator.get("split_batches")) or "steps_per_generation" in editor.stated.values
