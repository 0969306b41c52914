"""Read the recipe and the job from a torchtitan config."""

import math
from typing import Any

from autotune.frameworks.torchtitan import keys
from autotune.inputs.commands.torchtitan.config import TitanConfig
from autotune.inputs.commands.torchtitan.model import Tree, parts_of
from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.schema.errors import BadInput
from autotune.schema.stages import stages_text

# Each schedule that no recipe names is read as the most similar one that does.
FIELD_BY_SCHEDULE = {
    **{name.lower(): field for field, name in keys.SCHEDULES.items()},
    "loopedbfs": "interleaved",
    "zbvzerobubble": "zero_bubble",
    "dualpipev": "zero_bubble",
}
DEFAULT_CHUNKS = 2  # on each stage, in a schedule that takes several
PRECISION_BY_LINEAR = {"Float8": "fp8", "MXFP8": "mxfp8", "NVFP4": "nvfp4"}
FLOAT8_RECIPE_KEYS = ("quantize.linear.float8.recipe_name", "float8.recipe_name")
IMPLEMENTATION = "optimizer.implementation"
IMPLEMENTATIONS = {"fp32": "fused", "bf16": "fused_opt_states_bf16"}
"""The optimizer's implementation for each `optimizer_state_dtype`."""


def device_count(config: TitanConfig) -> int | None:
    """Return the ranks that the degrees multiply to, unless the sharding takes whatever is left."""
    sizes = [config.get(key) for key in (keys.REPLICAS, keys.SHARDS)]
    sizes += [config.get(keys.KEYS[field]) for field in ("tp", "cp", "pp")]
    return math.prod(sizes) if min(sizes) > 0 else None


def recipe_fields(
    config: TitanConfig, tree: Tree | None, layers: int | None, devices: int | None
) -> dict[str, Any]:
    """Return the recipe. `tree` is the whole config, if that was Python code."""
    fields = {field: config.get(key) for field, key in keys.KEYS.items()}
    for key in (*map(keys.KEYS.__getitem__, ("tp", "cp", "pp")), keys.REPLICAS, keys.LOCAL_BATCH):
        if config.get(key) < 1:
            raise BadInput(f"torchtitan's {config.spelling(key)} must be at least 1.")
    fields["sequence_parallel"] &= fields["tp"] > 1
    fields["tp_overlap"] &= fields["sequence_parallel"]
    mode = config.get(keys.RECOMPUTE_MODE)
    loss = (tree or {}).get("loss") or {}
    return fields | {
        **_pipeline(config, fields["pp"], layers),
        **_sharding(config, fields, devices),
        **_precision(config, tree),
        "offload": "parameters" if config.get(keys.OFFLOAD) else "none",
        "recompute": mode if mode in ("none", "full") else "selective",
        "fused_loss": "Chunked" in loss.get(TYPE, ""),
        "moe_dispatcher": _dispatcher(tree, fields["ep"]),
        # Releases that take a TOML file have no CUDA graphs.
        "cuda_graphs": tree is not None and not config.get(keys.NO_CUDA_GRAPHS),
        "optimizer": "muon" if "Muon" in str(config.get("optimizer.name")) else "adamw",
        "optimizer_state_dtype": _state_dtype(config),
        # Up to 0.2 the flavor names the attention, as in 8B_flex.
        **({"attention_kernel": "flex"} if "_flex" in str(config.get("model.flavor")) else {}),
    }


def job_section(config: TitanConfig, tree: Tree | None, dp: int | None) -> dict[str, Any]:
    """Return the job. It lacks the global batch if that follows from a `dp` that is not known."""
    batch, seq_len = config.get(keys.GLOBAL_BATCH), config.get("training.seq_len")
    if batch < 1:
        batch = config.get(keys.LOCAL_BATCH) * (dp or 0)
    job = {
        "seq_len": seq_len,
        "global_batch": batch,
        "tokens": batch * seq_len * config.get("training.steps"),
        "learning_rate": config.get("optimizer.lr"),
        "adam_eps": config.get("optimizer.eps"),
        "seed": config.get("debug.seed"),
    }
    for part in parts_of((tree or {}).get("model_spec")):
        if "LoRA" in part.get(TYPE, "") and "rank" in part:
            job |= {"adapter": "lora", "lora_rank": part["rank"]}
    max_norm = config.get("training.max_norm")
    grad_clip = max_norm if 0 < max_norm < math.inf else None
    return {name: value for name, value in job.items() if value} | {"grad_clip": grad_clip}


def weighted_layers(config: TitanConfig, layers: int) -> int:
    """Return the layers that are dealt out to stages, of which the embedding and head are some."""
    return layers + sum(int(config.get(key)) for key in keys.LAYERS_AT_THE_ENDS)


def named_chunks(config: TitanConfig) -> int | None:
    """Return how many chunks the config names the layers of, if it does so."""
    for section in ("parallelism", "experimental"):
        if split_points := config.get(f"{section}.pipeline_parallel_split_points"):
            is_text = isinstance(split_points, str)
            return len(split_points.split(",") if is_text else split_points) + 1
    return len(config.get(keys.MODULES_BY_CHUNK) or ()) or None


def _state_dtype(config: TitanConfig) -> str:
    # Without master weights the moments have 16 bits anyway, which `master_weights` says.
    has_master = config.get("training.dtype") == "float32"
    is_narrow = has_master and config.get(IMPLEMENTATION) == IMPLEMENTATIONS["bf16"]
    return "bf16" if is_narrow else "fp32"


def _stage_layers(config: TitanConfig, layers: int | None) -> str | None:
    """Return the layers of each chunk, if the config names their modules."""
    chunks = config.get(keys.MODULES_BY_CHUNK) or ()
    sizes = [sum(str(name).startswith("layers.") for name in chunk) for chunk in chunks]
    return stages_text(sizes) if sizes and sum(sizes) == layers else None


def _dispatcher(tree: Tree | None, ep: int) -> str:
    if tree is None or ep == 1:
        return "alltoall"
    types = " ".join(part.get(TYPE, "") for part in parts_of(tree.get("model_spec"))).lower()
    return next((name for name in ("deepep", "hybridep") if name in types), "alltoall")


def _pipeline(config: TitanConfig, pp: int, layers: int | None) -> dict[str, Any]:
    if pp == 1:
        return {"micro_batch": config.get(keys.LOCAL_BATCH), "vpp": 1, "pp_schedule": "1f1b"}
    name = str(config.get(keys.SCHEDULE))
    schedule = FIELD_BY_SCHEDULE.get(name.lower().replace("_", ""))
    if schedule is None:
        raise BadInput(
            f"{keys.SCHEDULE}={name} is not known. Use one of {', '.join(keys.SCHEDULES.values())}."
        )
    vpp: object = 1 if schedule in ("1f1b", "gpipe") else DEFAULT_CHUNKS
    layers_per_chunk = config.get(keys.LAYERS_PER_CHUNK)
    if chunks := named_chunks(config):
        vpp = chunks // pp
    elif layers_per_chunk and vpp != 1:
        vpp = "auto"  # The user is asked for it if the model is not known.
        if layers:
            vpp = math.ceil(weighted_layers(config, layers) / layers_per_chunk) // pp
    micro_batch = config.get(keys.PIPELINE_MICRO_BATCH)
    return {
        "micro_batch": micro_batch,
        "vpp": vpp,
        "pp_schedule": schedule,
        "stage_layers": _stage_layers(config, layers),
    }


def _sharding(config: TitanConfig, fields: dict[str, Any], devices: int | None) -> dict[str, Any]:
    replicas, shards, cp = config.get(keys.REPLICAS), config.get(keys.SHARDS), fields["cp"]
    if shards < 1 and devices:
        shards = devices // (replicas * fields["tp"] * cp * fields["pp"])
    if shards * cp == 1 and replicas > 1:
        return {"zero": 0}
    zero = 2 if config.get(keys.RESHARD) == "never" else 3
    if replicas == 1:
        return {"zero": zero}
    return {"zero": zero, "shard_group": shards * cp if shards > 0 else "auto"}


def _precision(config: TitanConfig, tree: Tree | None) -> dict[str, Any]:
    has_master = config.get("training.dtype") == "float32"
    if has_master and config.get("training.mixed_precision_param") == "float32":
        return {"precision": "fp32", "grad_dtype": "fp32"}
    fields = {"precision": "bf16", "master_weights": has_master}
    fields["grad_dtype"] = "fp32" if has_master else "bf16"
    return fields | (_quantised_layers(tree) if tree else _converters(config))


def _converters(config: TitanConfig) -> dict[str, Any]:
    converters = str(config.get("model.converters"))
    if "mx" in converters:
        return {"precision": "mxfp8"}
    if "float8" in converters or config.get("float8.enable_float8_linear"):
        is_rowwise = any("rowwise" in str(config.get(key)) for key in FLOAT8_RECIPE_KEYS)
        return {"precision": "fp8", "scaling": "rowwise" if is_rowwise else "tensorwise"}
    return {}


def _quantised_layers(tree: Tree) -> dict[str, Any]:
    layers = ((tree.get("model_spec") or {}).get("model") or {}).get("layers") or []
    for bf16_layers, layer in enumerate(reversed(layers)):
        types = " ".join(part.get(TYPE, "") for part in parts_of(layer))
        for prefix, precision in PRECISION_BY_LINEAR.items():
            if prefix in types:
                scaling = None
                if precision == "fp8":
                    scaling = "rowwise" if "AXISWISE" in str(layer) else "tensorwise"
                return {"precision": precision, "scaling": scaling, "bf16_last_layers": bf16_layers}
    return {}
