"""Name the keys of a torchtitan config that may bear on speed or memory, and are not understood."""

import re
from collections.abc import Iterator

from autotune.frameworks.torchtitan import keys
from autotune.inputs.commands.torchtitan.config import DEFAULTS, OLDER_KEYS, TitanConfig
from autotune.inputs.commands.torchtitan.model import Tree, parts_of
from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.inputs.commands.torchtitan.recipe import (
    FLOAT8_RECIPE_KEYS,
    IMPLEMENTATION,
    IMPLEMENTATIONS,
)
from autotune.inputs.commands.torchtitan.release_0_4 import DEFAULT_REMAT, REMAT
from autotune.inputs.shell.unresolved import shown

READ = {
    *DEFAULTS,
    *(name for names in OLDER_KEYS.values() for name in names),
    *FLOAT8_RECIPE_KEYS,
    *(keys.NO_CUDA_GRAPHS, "float8.enable_float8_linear", "optimizer.param_groups"),
    keys.MODULES_BY_CHUNK,
}
# These decide what is learned, read, saved or logged, and hardly what a step costs.
HARMLESS = re.compile(
    r"""
    (job|profiling|profiler|metrics|checkpoint|lr_scheduler|validation|validator|tokenizer)\..*
    | (model\.)?(hf_assets_path|tokenizer_path) | dump_folder | model\.print_after_conversion
    | (training|dataloader)\.(dataset.*|infinite|warmup_steps) | optimizer\.(beta.*|weight_decay)
    | comm\.(.*timeout.*|trace.*|save.*) | debug\.(print_config|save_config_file)
    | loss\..*vocab_size
    """,
    re.VERBOSE,
)
# TOML files often state these defaults.
USUAL = {
    "compile.components": ["model", "loss"],
    "compile.backend": "inductor",
    "model.norm_type": "rmsnorm",
    "parallelism.expert_tensor_parallel_degree": 1,
    "training.mixed_precision_reduce": "float32",
    "training.gc_freq": 50,
}
ON_BY_DEFAULT = ("activation_checkpoint.preserve_rng_state",)
UNUSED_WITHOUT_A_CONVERTER = ("float8.", "mx.", "quantize.")
SPECIAL_PARTS = re.compile(r"AsyncEP|AllGather(?!KV)", re.IGNORECASE)


def config_notes(config: TitanConfig, tree: Tree | None, is_quantised: bool) -> Iterator[str]:
    """Yield notes on the settings that no estimate includes, or that one only approximates."""
    unknown = [
        f"{key}={shown(str(value))}"
        for key, value in config.stated.items()
        if _is_unknown(key, value)
        and (is_quantised or not key.startswith(UNUSED_WITHOUT_A_CONVERTER))
    ]
    if tree:
        types = {part.get(TYPE, "") for part in parts_of(tree.get("model_spec"))}
        unknown += sorted(filter(SPECIAL_PARTS.search, types))
        if any("LoRA" in name for name in types):
            yield "LoRA is estimated on every matrix. If it has fewer, add job.lora_targets=."
    if unknown:
        yield (
            "No estimate includes these settings, which may bear on speed or memory: "
            f"{', '.join(unknown)}."
        )

    mode, option = config.get(keys.RECOMPUTE_MODE), config.get(keys.SELECTIVE_OPTION)
    if mode == "selective" and tree is None and option != "op":
        yield f"{keys.SELECTIVE_OPTION}={option} is estimated as if it were op."
    elif config.get(REMAT) == DEFAULT_REMAT:
        yield f"{DEFAULT_REMAT} is estimated as no recompute, so it may take less memory."
    elif mode not in ("none", *keys.RECOMPUTE_CLASSES):
        yield f"The activation checkpointing by {mode} is estimated as selective."
    schedule = config.get(keys.SCHEDULE)
    if config.get(keys.KEYS["pp"]) > 1 and schedule not in keys.SCHEDULES.values():
        yield f"{keys.SCHEDULE}={schedule} is estimated as the most similar known schedule."


def _is_unknown(key: str, value: object) -> bool:
    if key in READ or HARMLESS.fullmatch(key) or value == USUAL.get(key):
        return False
    if key == IMPLEMENTATION:
        return value not in IMPLEMENTATIONS.values()
    return bool(value) or key in ON_BY_DEFAULT
