"""Change a torchtitan config from one recipe to another, and say which changes are worth trying."""

import math
from typing import Any

from autotune.frameworks.torchtitan import keys
from autotune.frameworks.torchtitan.attention import check_kernel
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.torchtitan import release_0_4
from autotune.inputs.commands.torchtitan.attention import Attention
from autotune.inputs.commands.torchtitan.config import TitanConfig, TomlConfig
from autotune.inputs.commands.torchtitan.recipe import (
    DEFAULT_CHUNKS,
    IMPLEMENTATION,
    IMPLEMENTATIONS,
    named_chunks,
    weighted_layers,
)
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOSSY_FIELDS, Recipe, as_typed
from autotune.schema.tuned import Edit

DEGREES = ("tp", "cp", "pp")
PIPELINE_FIELDS = ("pp", "vpp", "pp_schedule")
SHARDING_KEYS = (keys.REPLICAS, keys.SHARDS, keys.RESHARD)
EDITABLE = frozenset(
    {*keys.KEYS, *PIPELINE_FIELDS, "micro_batch", "offload", "zero", "shard_group", "recompute"}
)
FIELDS_BY_KEY = {
    **{key: (field,) for field, key in keys.KEYS.items()},
    **dict.fromkeys((keys.REPLICAS, keys.SHARDS), (*DEGREES, "zero", "shard_group")),
    keys.KEYS["sequence_parallel"]: ("tp", "sequence_parallel"),
    keys.KEYS["tp_overlap"]: ("tp", "tp_overlap", "compile"),
    keys.RESHARD: ("zero",),
    keys.SCHEDULE: PIPELINE_FIELDS,
    keys.LAYERS_PER_CHUNK: PIPELINE_FIELDS,
    keys.PIPELINE_MICRO_BATCH: ("pp", "micro_batch"),
    keys.LOCAL_BATCH: (*DEGREES, "micro_batch", "vpp"),
    keys.GLOBAL_BATCH: (*DEGREES, "micro_batch"),
    keys.OFFLOAD: ("offload",),
    keys.NO_CUDA_GRAPHS: ("cuda_graphs",),
    IMPLEMENTATION: ("optimizer_state_dtype",),
    keys.RECOMPUTE_MODE: ("recompute",),
    keys.SELECTIVE_OPTION: ("recompute",),
    **release_0_4.FIELDS_BY_KEY,
}
"""A key is edited only if one of these fields changes."""


def editable_fields(
    config: TitanConfig, attention: Attention | None
) -> tuple[frozenset[str], list[str]]:
    """Return the fields that can be edited, and notes on the others."""
    fields, notes = _fields_with_keys(config)
    if attention and attention.is_editable:
        fields |= {"attention_kernel"}
    return fields, notes


def _fields_with_keys(config: TitanConfig) -> tuple[frozenset[str], list[str]]:
    """Return the fields that the user's release has keys for, and notes on the others."""
    if isinstance(config, release_0_4.WrappedConfig):
        return release_0_4.EDITABLE, [release_0_4.NOT_EDITABLE]
    if config.spelling(keys.LOCAL_BATCH) != keys.LOCAL_BATCH:
        note = "Only recompute and compile are searched, since this release cannot accumulate."
        return frozenset({"recompute", "compile"}), [note]
    fields, notes = EDITABLE, []
    if not isinstance(config, TomlConfig):
        fields |= {"cuda_graphs", "optimizer_state_dtype"}
    if named_chunks(config) or config.get("parallelism.pipeline_parallel_schedule_csv"):
        fields -= set(PIPELINE_FIELDS)
        notes.append("The pipeline is not searched, since the config spells out its stages.")
    if config.get(keys.RECOMPUTE_MODE) not in ("none", *keys.RECOMPUTE_CLASSES):
        fields -= {"compile"}  # A memory budget needs it.
    if "model" not in (config.get("compile.components") or ["model"]):
        fields -= {"tp_overlap"}
    return fields, notes


def search_axes(fields: dict[str, Any], editable: frozenset[str]) -> dict[str, Any]:
    """Return the lossless choices to search around these fields."""
    axes: dict[str, Any] = dict.fromkeys(editable, "auto") | {
        "vpp": [1, DEFAULT_CHUNKS],  # No layers_per_stage need give any other number.
        "pp_schedule": sorted({"1f1b", "interleaved", fields["pp_schedule"]}),
    }
    # Another kernel may need a package, so that too is searched only if the user asks.
    searched = editable - {*LOSSY_FIELDS, "attention_kernel"}
    return {field: axes[field] for field in sorted(searched)}


def edit_config(
    draft: Draft,
    config: TitanConfig,
    attention: Attention | None,
    problem: Problem,
    baseline: Recipe,
    recipe: Recipe,
) -> None:
    """Change the keys of the fields that differ, and those that must follow."""
    changes = recipe.changes_from(baseline)
    editable, _ = editable_fields(config, attention)
    if others := [field for field in changes if field not in editable and "." not in field]:
        raise BadInput(
            f"This torchtitan config has no key for recipe.{others[0]}="
            f"{as_typed(changes[others[0]])}. Leave it as the config has it."
        )
    if attention and "attention_kernel" in changes:
        check_kernel(problem, recipe)
        attention.edit(draft, recipe)
    for key, value in _wanted_values(config, problem, baseline, recipe).items():
        old = config.get(key)
        if value != old and not changes.keys().isdisjoint(FIELDS_BY_KEY[key]):
            place = config.set(draft, key, value)
            draft.edits.append(Edit(key=config.spelling(key), old=old, new=value, place=place))


def _wanted_values(
    config: TitanConfig, problem: Problem, baseline: Recipe, recipe: Recipe
) -> dict[str, object]:
    """Return the keys that the recipe needs, without those whose present value does as well."""
    values = keys.recipe_keys(problem, recipe) | {keys.RECOMPUTE_MODE: recipe.recompute}
    if config.get(keys.SHARDS) < 1:  # It takes the ranks that the others leave.
        del values[keys.SHARDS]
    if not recipe.zero or (recipe.zero == 3 and config.get(keys.RESHARD) != "never"):
        del values[keys.RESHARD]
    if isinstance(config, release_0_4.WrappedConfig):
        sharding = {key: values[key] for key in SHARDING_KEYS if key in values}
        return sharding | config.wanted_values(problem, recipe)
    if recipe.tp == 1:
        del values[keys.KEYS["sequence_parallel"]]
    if recipe.pp > 1 and recipe.pp_schedule == baseline.pp_schedule and baseline.pp > 1:
        del values[keys.SCHEDULE]
    if recipe.pp > 1:
        values[keys.LAYERS_PER_CHUNK] = _layers_per_chunk(config, problem, recipe)

    loaded = keys.local_batch_size(problem, recipe) * problem.dp(recipe)
    if config.get(keys.GLOBAL_BATCH) < 1 and loaded != problem.job.global_batch:
        values[keys.GLOBAL_BATCH] = problem.job.global_batch
    if isinstance(config, TomlConfig):
        if recipe.recompute == "selective":
            values[keys.SELECTIVE_OPTION] = "op"
    else:
        values[keys.NO_CUDA_GRAPHS] = not recipe.cuda_graphs
        values[IMPLEMENTATION] = IMPLEMENTATIONS[recipe.optimizer_state_dtype]
    return values


def _layers_per_chunk(config: TitanConfig, problem: Problem, recipe: Recipe) -> int | None:
    """Return the layers_per_stage that gives the recipe's chunks, or None if the default does."""
    is_looped = recipe.pp_schedule not in ("1f1b", "gpipe")
    if recipe.vpp == (DEFAULT_CHUNKS if is_looped else 1):
        return None
    layers, chunks = weighted_layers(config, problem.model.layers), recipe.pp * recipe.vpp
    size = math.ceil(layers / chunks)
    if math.ceil(layers / size) != chunks:
        raise BadInput(
            f"No {keys.LAYERS_PER_CHUNK} cuts {problem.model.layers} layers into the {chunks} "
            f"chunks of recipe.pp={recipe.pp} recipe.vpp={recipe.vpp}. Use recipe.vpp=1,2."
        )
    return size
