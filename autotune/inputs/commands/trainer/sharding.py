"""Change a Trainer's sharding stage and offload, wherever its command configures them."""

import copy
from typing import Any

from autotune.frameworks.deepspeed.quantisation import (
    QUANTISED_KEYS,
    quantised_keys,
    quantiser_input,
)
from autotune.frameworks.launch import as_json
from autotune.frameworks.transformers.keys import ACCELERATE_KEYS, FSDP_STRATEGIES, SHARDING_KEYS
from autotune.inputs.commands.documents import Document, value_at
from autotune.inputs.commands.trainer.editor import Editor
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.files import exists, user_path
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.reports import Settings, Setup, ShardingLibrary
from autotune.schema.tuned import Edit

STATE_DICT_VARIABLE, FULL_STATE_DICT = "FSDP_STATE_DICT_TYPE", "FULL_STATE_DICT"
SHARDING_FLAGS = ("use_fsdp", "use_deepspeed", "zero_stage", "fsdp_reshard_after_forward")
SHARDED_LOADING_KEY = "deepspeed_config.zero3_init_flag"  # in Accelerate's config
NEW_DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True},
}


def library_to_edit(stated: Stated, setup: Setup, settings: Settings) -> ShardingLibrary:
    """Return the library whose stage can be changed, or that can be brought in. It may be none."""
    if settings.library == "none":
        if setup.ranks == 1:
            return "none"
        # Accelerate has no FSDP on a CPU, and FSDP cannot shard 4-bit weights as they are stored.
        is_on_a_cpu = setup.has_begun and not setup.gpus
        if not is_on_a_cpu and setup.adapter != "qlora" and setup.tool != "swift":
            return "fsdp2"
        return "deepspeed" if "deepspeed" in setup.installed else "none"
    if setup.arguments.get("deepspeed"):
        return "deepspeed"
    if _has_own_fsdp(stated, setup):
        return "none" if setup.tool == "swift" else settings.library  # It ships its config.
    has_flags = any(flag in stated.launcher_flags for flag in SHARDING_FLAGS)
    return settings.library if stated.accelerate_path and not has_flags else "none"


def has_deepspeed_json(editor: Editor) -> bool:
    """Return whether DeepSpeed has a config of its own, and not only Accelerate's few keys."""
    in_accelerate = value_at(editor.stated.accelerate, "deepspeed_config.deepspeed_config_file")
    return bool(editor.setup.arguments.get("deepspeed") or in_accelerate)


def is_sharded_by_accelerate(editor: Editor, settings: Settings) -> bool:
    """Return whether Accelerate's config is where the stage and the offload are set."""
    if settings.library == "none" or not editor.stated.accelerate_path:
        return False
    if settings.library == "deepspeed":
        return not has_deepspeed_json(editor)
    return not _has_own_fsdp(editor.stated, editor.setup)


def turns_off_sharded_loading(editor: Editor) -> bool:
    """Return whether Accelerate's config has ZeRO-3 load the whole model onto each device."""
    is_off = value_at(editor.stated.accelerate, SHARDED_LOADING_KEY) is False
    return is_off and not editor.setup.arguments.get("deepspeed")


def quantisation_changes(
    problem: Problem, settings: Settings, baseline: Recipe, recipe: Recipe
) -> dict[str, Any]:
    """Return the keys of DeepSpeed's config that must change for the recipe's collectives."""
    if (recipe.zero == 3, recipe.collective_dtype) == (
        baseline.zero == 3,
        baseline.collective_dtype,
    ):
        return {}
    # A key that is left on would start or stop acting with the stage, and no edit would show it.
    are_on = quantised_keys(settings.deepspeed_sizes)
    if recipe.collective_dtype is None:
        return {f"zero_optimization.{key}": False for key in are_on}
    changes = {f"zero_optimization.{key}": True for key in QUANTISED_KEYS if key not in are_on}
    return changes | quantiser_input(problem)


def edit_sharding(
    editor: Editor, old: Settings, new: Settings, quantisation: dict[str, Any]
) -> None:
    """Change the stage and the offload. DeepSpeed's config also gets its batch and quantisation."""
    is_changed = _stage_and_offload(old) != _stage_and_offload(new)
    library = library_to_edit(editor.stated, editor.setup, old)
    if old.library == "deepspeed" or (library == "deepspeed" and is_changed):
        _edit_deepspeed(editor, old, new, quantisation)
    elif is_changed and old.library == "none":
        _add_fsdp(editor, new)
    elif is_changed and editor.setup.tool == "axolotl":
        _edit_axolotl_fsdp(editor, new)
    elif is_changed and _has_own_fsdp(editor.stated, editor.setup):
        _edit_trainer_fsdp(editor, old, new)
    elif is_changed:
        _edit_accelerate_fsdp(editor, old, new)


def stop_fsdp_checkpointing(editor: Editor) -> bool:
    """Turn off FSDP's own activation checkpointing, and return whether it was on."""
    accelerate_key = "fsdp_config.fsdp_activation_checkpointing"
    if value_at(editor.stated.accelerate, accelerate_key):
        editor.set_in(editor.accelerate_copy(), accelerate_key, False)
        return True
    if not _fsdp_config(editor).keys() & {
        "activation_checkpointing",
        "fsdp_activation_checkpointing",
    }:
        return False
    return _set_fsdp_options(editor, {"activation_checkpointing": False})


def _stage_and_offload(settings: Settings) -> tuple[int, bool, bool]:
    offloads_parameters = settings.offloads_parameters and settings.zero == 3
    return settings.zero, settings.offloads_optimizer, offloads_parameters


def _has_own_fsdp(stated: Stated, setup: Setup) -> bool:
    return bool(setup.arguments.get("fsdp") or stated.values.get("fsdp_config"))


def _edit_deepspeed(
    editor: Editor, old: Settings, new: Settings, quantisation: dict[str, Any]
) -> None:
    changes: dict[str, Any] = {}
    if new.zero != old.zero:
        changes[SHARDING_KEYS["deepspeed_stage"].name] = new.zero
    for key, was_on, is_on in (
        (SHARDING_KEYS["deepspeed_optimizer"], old.offloads_optimizer, new.offloads_optimizer),
        (SHARDING_KEYS["deepspeed_parameters"], old.offloads_parameters, new.offloads_parameters),
    ):
        if is_on != was_on:
            changes[key.name] = key.spelled(is_on)
    if new.zero == 3 and old.zero != 3:  # Otherwise the script would save no weights.
        changes["zero_optimization.stage3_gather_16bit_weights_on_model_save"] = True
    if new.dp_overlap != old.dp_overlap:
        changes[SHARDING_KEYS["deepspeed_overlap"].name] = new.dp_overlap
    changes |= quantisation
    loads_in_shards = new.zero == 3 and new.sharded_loading
    if (
        loads_in_shards
        and (old.zero != 3 or not old.sharded_loading)
        and turns_off_sharded_loading(editor)
    ):
        editor.set_in(editor.accelerate_copy(), SHARDED_LOADING_KEY, True)

    stated = editor.stated
    own = stated.values.get("deepspeed") or editor.setup.arguments.get("deepspeed")
    in_accelerate = value_at(stated.accelerate, "deepspeed_config.deepspeed_config_file")
    if isinstance(own, str) and exists(user_path(own)):
        _edit_deepspeed_file(editor, editor.draft.copy_of(own), changes, new)
        editor.point("deepspeed", editor.draft.path_of_copy(own))
    elif own or old.library == "none":
        _write_deepspeed_file(editor, own, changes, new)
    elif in_accelerate:
        _edit_deepspeed_file(editor, editor.draft.copy_of(in_accelerate), changes, new)
        path = editor.draft.path_of_copy(in_accelerate)
        editor.accelerate_copy().set("deepspeed_config.deepspeed_config_file", path)
    elif stated.accelerate_path:
        _edit_accelerate_deepspeed(editor, changes, new)


def _batch_changes(config: Any, new: Settings) -> dict[str, int]:
    """Return the batch sizes that the config states as numbers. DeepSpeed refuses a mismatch."""
    sizes = {
        "train_micro_batch_size_per_gpu": new.micro_batch,
        "gradient_accumulation_steps": new.accumulation_steps,
    }
    stated = {key: config.get(key) for key in sizes}
    return {key: size for key, size in sizes.items() if stated[key] not in (None, "auto", size)}


def _edit_deepspeed_file(
    editor: Editor, document: Document, changes: dict[str, Any], new: Settings
) -> None:
    for key, value in (changes | _batch_changes(document, new)).items():
        editor.set_in(document, key, value)


def _write_deepspeed_file(editor: Editor, own: Any, changes: dict[str, Any], new: Settings) -> None:
    """Replace a config that is written in place or shipped with the tool, or add a first one."""
    parsed = editor.setup.arguments.get("deepspeed")
    config = copy.deepcopy(parsed if isinstance(parsed, dict) else NEW_DEEPSPEED_CONFIG)
    changes = changes | _batch_changes(config, new)
    if not changes:
        return
    for key, value in changes.items():
        *parents, name = key.split(".")
        section: Any = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    editor.set("deepspeed", own, editor.draft.add_file("deepspeed.json", as_json(config)))


def _edit_accelerate_deepspeed(editor: Editor, changes: dict[str, Any], new: Settings) -> None:
    names = {SHARDING_KEYS[setting].name: key.name for setting, key in ACCELERATE_KEYS.items()}
    names["zero_optimization.stage3_gather_16bit_weights_on_model_save"] = "zero3_save_16bit_model"
    section = editor.stated.accelerate.get("deepspeed_config") or {}
    for key, value in (changes | _batch_changes(section, new)).items():
        editor.set_in(editor.accelerate_copy(), f"deepspeed_config.{names.get(key, key)}", value)


def _add_fsdp(editor: Editor, new: Settings) -> None:
    if editor.setup.tool == "axolotl":
        editor.set("fsdp_version", None, 2)
        config = {
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "reshard_after_forward": new.zero == 3,
            "offload_params": new.offloads_optimizer,
            "state_dict_type": FULL_STATE_DICT,
        }
        editor.set("fsdp_config", None, config)
        return
    # Every release of transformers takes these words, and only the latest take `true`.
    offload = " offload" if new.offloads_optimizer else ""
    editor.set("fsdp", None, f"{FSDP_STRATEGIES[new.zero]} auto_wrap{offload}")
    editor.set("fsdp_config", None, {"version": 2})
    # With Accelerate's default, some releases of transformers save no final model.
    _set_variable(editor, STATE_DICT_VARIABLE, FULL_STATE_DICT)


def _set_variable(editor: Editor, name: str, value: str) -> None:
    old = editor.draft.command.environment.get(name)
    editor.draft.set_variable(name, value)
    editor.draft.edits.append(Edit(key=name, old=old, new=value, place="the environment"))


def _edit_axolotl_fsdp(editor: Editor, new: Settings) -> None:
    if new.zero:
        options = {"reshard_after_forward": new.zero == 3, "offload_params": new.offloads_optimizer}
        _set_fsdp_options(editor, options)
        return
    for key in ("fsdp", "fsdp_version", "fsdp_config"):
        if key in editor.stated.values:
            editor.set(key, editor.stated.values[key], None)


def _edit_trainer_fsdp(editor: Editor, old: Settings, new: Settings) -> None:
    words = editor.stated.values.get("fsdp", editor.setup.arguments.get("fsdp"))
    if not new.zero:
        editor.set("fsdp", words, None)
        return
    strategy: Any = FSDP_STRATEGIES[new.zero]
    options = {"reshard_after_forward": strategy if old.library == "fsdp1" else new.zero == 3}
    if old.library == "fsdp1" and new.zero != old.zero:  # Accelerate reads only this.
        _set_variable(editor, "FSDP_SHARDING_STRATEGY", strategy.upper())
    if new.offloads_optimizer != old.offloads_optimizer:
        options["cpu_offload"] = new.offloads_optimizer
    if isinstance(words, str | list):
        offload = " offload" if new.offloads_optimizer else ""
        editor.set("fsdp", words, f"{strategy} auto_wrap{offload}")
        # The config must not contradict the words.
        config = _fsdp_config(editor)
        options = {key: options[key] for key in options if {key, f"fsdp_{key}"} & config.keys()}
    _set_fsdp_options(editor, options)


def _edit_accelerate_fsdp(editor: Editor, old: Settings, new: Settings) -> None:
    document = editor.accelerate_copy()
    if not new.zero:
        editor.set_in(document, "distributed_type", "MULTI_GPU")
        document.set("fsdp_config", None)
        return
    key = "fsdp_config.fsdp_reshard_after_forward"
    if old.library == "fsdp2":
        editor.set_in(document, key, new.zero == 3)
    else:  # Under FSDP1 the older key wins, even with its default value.
        strategy = FSDP_STRATEGIES[new.zero].upper()
        editor.set_in(document, "fsdp_config.fsdp_sharding_strategy", strategy)
        if document.get(key):
            editor.set_in(document, key, strategy)
    if new.offloads_optimizer != old.offloads_optimizer:
        editor.set_in(document, "fsdp_config.fsdp_offload_params", new.offloads_optimizer)


def _fsdp_config(editor: Editor) -> dict[str, Any]:
    """Return the Trainer's `fsdp_config` as the user wrote it."""
    config = editor.stated.values.get("fsdp_config", editor.setup.arguments.get("fsdp_config"))
    if isinstance(config, str):
        return editor.draft.copy_of(config).values
    return config or {}


def _set_fsdp_options(editor: Editor, options: dict[str, Any]) -> bool:
    """Set options of the Trainer's `fsdp_config`, and return whether any of them changed."""
    config = _fsdp_config(editor)
    spelled = {f"fsdp_{key}" if f"fsdp_{key}" in config else key: options[key] for key in options}
    changes = {key: value for key, value in spelled.items() if config.get(key) != value}
    written = editor.stated.values.get("fsdp_config")
    if isinstance(written, str):
        for key, value in changes.items():
            editor.set_in(editor.draft.copy_of(written), key, value)
        editor.point("fsdp_config", editor.draft.path_of_copy(written))
    elif editor.stated.config_path and "fsdp_config" in editor.stated.in_file:
        for key, value in changes.items():
            editor.set_in(
                editor.draft.copy_of(editor.stated.config_path), f"fsdp_config.{key}", value
            )
    elif changes:
        editor.set("fsdp_config", config or None, config | changes)
    return bool(changes)
