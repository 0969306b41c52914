"""Torchtitan's log states a whole run, if it was asked to print its config."""

import json
import math
import re

from autotune.frameworks.torchtitan import keys
from autotune.inputs.commands.torchtitan.config import EarlierConfig, python_config
from autotune.inputs.commands.torchtitan.model import Tree, model_section, preset_section
from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.inputs.commands.torchtitan.recipe import device_count, job_section, recipe_fields
from autotune.inputs.history.records import Columns, RunRecord
from autotune.schema.errors import BadInput

CONFIG_MARK = "Running with configs: "
RANK_PREFIX = re.compile(r"^\[(?:rank|default)\d+\]:", re.MULTILINE)
DEVICE_LINE = re.compile(r"(?:CUDA|XPU) capacity: (.{1,80}?) with [\d.]+GiB")
MESH_LINE = re.compile(r"Building device mesh with parallelism: (.*)")
MESH_SIZE = re.compile(r"\b(?:pp|dp_replicate|dp_shard|cp|tp)=(\d{1,7})")
EARLIER_MESH_LINE = re.compile(r"Building \d-D device mesh with \[.*?\], \[([\d, ]{1,60})\]")
FLOAT8_LINE = re.compile(r"Float8 training active with recipe (\w+)")
LOW_PRECISION_LINE = re.compile(r"Converted Linear layers to (MXFP8|NVFP4)Linear")
LORA_LINE = re.compile(r"LoRA training active with rank=(\d{1,6})")
MODEL_CLASSES = {
    "llama3": "Llama3Model",
    "qwen3": "Qwen3Model",
    "deepseek_v3": "DeepSeekV3Model",
    "gpt_oss": "GptOssModel",
}


def torchtitan_record(text: str) -> RunRecord | None:
    """Return what a log states of its run, or None if it has none of torchtitan's first lines."""
    device, devices = DEVICE_LINE.search(text), _devices(text)
    if not (device or devices or CONFIG_MARK in text):
        return None
    columns = {"framework": "torchtitan", "device": device and device[1], "devices": devices}
    if CONFIG_MARK not in text:
        return RunRecord(columns=columns)
    try:
        columns |= _config_columns(_printed_config(text), devices)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadInput(
            "Its config is cut short, or mixed with other lines. Give the log of one rank."
        ) from error
    return RunRecord(columns=columns | _converted_layers(text), has_recipe=True)


def _devices(text: str) -> int | None:
    if mesh := MESH_LINE.search(text):
        return math.prod(map(int, MESH_SIZE.findall(mesh[1])))
    if mesh := EARLIER_MESH_LINE.search(text):
        return math.prod(map(int, re.findall(r"\d+", mesh[1])))
    return None


def _printed_config(text: str) -> Tree:
    """Return the config that the first rank printed. torchrun puts its name before each line."""
    start = text.rfind("\n", 0, text.index(CONFIG_MARK)) + 1
    lines = text[start:].split("\n")
    if rank := RANK_PREFIX.match(lines[0]):
        lines = [line.removeprefix(rank[0]) for line in lines if line.startswith(rank[0])]
    config: Tree = json.JSONDecoder().raw_decode("\n".join(lines).partition(CONFIG_MARK)[2])[0]
    return config


def _config_columns(printed: Tree, devices: int | None) -> Columns:
    tree = _with_types(printed) if "model_spec" in printed else None
    config = python_config(tree) if tree else EarlierConfig(printed)
    if tree:
        model = model_section(tree["model_spec"])
    else:
        model = preset_section(config.get("model.name"), config.get("model.flavor"))
    devices = devices or device_count(config)
    fields = recipe_fields(config, tree, model["layers"] if model else None, devices)
    dp = devices // (fields["tp"] * fields["cp"] * fields["pp"]) if devices else None
    return {"devices": devices, **(model or {}), **job_section(config, tree, dp), **fields}


def _with_types(printed: Tree) -> Tree:
    """Return the config with the names of its classes, which only their fields show."""
    spec, recompute = printed["model_spec"], printed.get("activation_checkpoint")
    spec["model"][TYPE] = MODEL_CLASSES.get(spec["name"])
    if recompute:
        is_selective = recompute.keys() & {"force_recompute_mm_shapes_by_fqns", "memory_budget"}
        recompute[TYPE] = (
            f"{keys.RECOMPUTE_CLASSES['selective' if is_selective else 'full']}.Config"
        )
    if "num_chunks" in printed.get("loss", {}):
        printed["loss"][TYPE] = "ChunkedLoss"
    return printed


def _converted_layers(text: str) -> Columns:
    """Return the number format and the adapter, which lines of their own announce."""
    columns: Columns = {}
    if recipe := FLOAT8_LINE.search(text):
        scaling = "rowwise" if "rowwise" in recipe[1] else "tensorwise"
        columns |= {"precision": "fp8", "scaling": scaling}
    if precision := LOW_PRECISION_LINE.search(text):
        columns["precision"] = precision[1].lower()
    if rank := LORA_LINE.search(text):
        columns |= {"adapter": "lora", "lora_rank": rank[1]}
    return columns
