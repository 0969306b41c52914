"""Describe the model and the job of a set-up, as sections of our config."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.jobs import parse_lora_targets
from autotune.inputs.config.models import build_model
from autotune.inputs.config.typed import convert
from autotune.inputs.huggingface.models import read_model_config, section_of
from autotune.schema.adapters import DEFAULT_TARGETS, adaptable, adapted_by_default, target_name
from autotune.schema.errors import BadInput
from autotune.schema.lengths import Lengths
from autotune.schema.reports import Setup
from autotune.schema.tasks import TASKS

STAND_IN = "a decoder of about its size stands in for it, so only the measurements can be trusted"
STAND_IN_ERROR = 0.5  # of the logarithm of its time and of its memory
# The stand-in takes each size from the first of these keys that the config has.
SIZE_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "ffn_hidden": ("intermediate_size", "n_inner", "d_ff"),
    "vocab": ("vocab_size",),
}
MATRICES_IN_A_LAYER = 12  # of hidden x hidden, in a plain transformer
HEAD_DIM = 64
UNREADABLE_MODEL = "The command's model cannot be read."


def model_section(setup: Setup) -> tuple[dict[str, Any] | None, list[str]]:
    """Return the `model` section, or None if the set-up names no model, and notes for the user."""
    name = Path(setup.model_name).name or "model"
    config = setup.model_config
    if setup.parameters is None:  # Nothing has run.
        if not setup.model_name:
            return None, []
        try:
            config, name = read_model_config(setup.model_name)
        except BadInput as error:
            return None, [f"{UNREADABLE_MODEL} {error}"]
    try:
        section, notes = section_of(config, name, setup.model_name)
        build_model(section)
    except BadInput:
        return _stand_in(name, config, setup.parameters), []
    # The notes are on what an estimate leaves out, and a run has all of that.
    return section, notes if setup.parameters is None else []


def framework_section(model: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys of the `framework` section that any hooked command has.

    It has no target, since the limits of our export say nothing of the user's own command.
    """
    section: dict[str, Any] = {"target": None}
    if model and model.get("approximate") == STAND_IN:
        section |= {"time_error": STAND_IN_ERROR, "memory_error": STAND_IN_ERROR}
    return section


def job_section(
    setup: Setup,
    model: dict[str, Any] | None,
    max_length: Any,
    task_keys: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the `job` settings. `max_length` is where the tool cuts or packs rows, if known.

    `task_keys` are `job.task` with its own keys. They are left out if the model cannot do that
    task, as the decoder that stands in for an unknown model may not.
    """
    job = dict(task_keys or {})
    if job and model and build_model(model).kind not in TASKS[job["task"]].kinds:
        job = {}
    if setup.global_batch:
        job["global_batch"] = setup.global_batch
    lengths = _sequence_lengths(setup, TASKS[job.get("task", "lm")].sequences, max_length)
    is_packed = setup.settings is not None and setup.settings.packing
    if len(set(lengths)) > 1 and not is_packed:
        job |= {
            "seq_len": max(lengths),
            "lengths": asdict(Lengths.of_sample([max(1, n) for n in lengths])),
        }
    elif "seq_len" not in job and (seq_len := _row_length(setup, lengths, max_length)):
        job["seq_len"] = convert("the command's sequence length", seq_len, int)
    if "seq_len" in job and setup.settings and setup.settings.cp > 1:
        multiple = 2 * setup.settings.cp  # The tools pad the rows to split them.
        job["seq_len"] = math.ceil(job["seq_len"] / multiple) * multiple
    if model and model.get("learned_positions") and "seq_len" in job:
        job["seq_len"] = min(job["seq_len"], model["learned_positions"])
        if job.get("prompt_len", 0) >= job["seq_len"]:
            job["prompt_len"] = job["seq_len"] // 2
    # These two matter only if `job.dataset` is given.
    if setup.model_name:
        job["tokenizer"] = setup.model_name
    if is_packed:
        job["packing"] = AUTO
    if setup.adapter != "none":
        job |= {"adapter": setup.adapter, "lora_rank": setup.lora_rank}
        job["lora_targets"] = _lora_targets(setup, model)
    return job


def _sequence_lengths(setup: Setup, sequences_per_row: int, max_length: Any) -> tuple[int, ...]:
    lengths = setup.longest_rows.sequence_lengths(sequences_per_row) if setup.longest_rows else ()
    if sequences_per_row > 1 and isinstance(max_length, int):  # TRL cuts a pair as it collates it.
        return tuple(min(length, max_length) for length in lengths)
    return lengths


def _row_length(setup: Setup, lengths: tuple[int, ...], max_length: Any) -> Any:
    is_packed = setup.settings is not None and setup.settings.packing
    if is_packed and max_length:
        return max_length
    return max(lengths, default=0) or setup.tokens_per_example or max_length


def _lora_targets(setup: Setup, model: dict[str, Any] | None) -> list[str]:
    """Return those of the adapted matrices that the prior has names for. None stands for all."""
    targets = parse_lora_targets(list(setup.lora_targets))
    if model is None:
        return list(targets)
    stack = build_model(model).stack_in("transformers")
    by_default = set(map(target_name, adapted_by_default(stack)))
    known = {*map(target_name, adaptable(stack)), DEFAULT_TARGETS}
    if setup.method is None:  # The release that stored this set-up knew no other targets.
        known = by_default
    chosen = [name for name in targets if name in known]
    return [] if set(chosen) - {DEFAULT_TARGETS} == by_default else chosen


def _stand_in(name: str, config: dict[str, Any], parameters: int | None) -> dict[str, Any] | None:
    """Return a plain decoder with the config's sizes and the counted parameters, if known."""
    config = config.get("text_config") or config
    sizes = {}
    for size, keys in SIZE_KEYS.items():
        stated = [
            config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0
        ]
        if stated:
            sizes[size] = stated[0]
    layers, vocab = sizes.get("layers", 1), sizes.get("vocab", 1)
    if parameters is None and "hidden" not in sizes:
        return None
    hidden = sizes.get("hidden") or max(
        2, math.isqrt((parameters or 0) // (MATRICES_IN_A_LAYER * layers))
    )
    hidden += hidden % 2  # RoPE turns pairs.
    ffn_hidden = sizes.get("ffn_hidden", 4 * hidden)
    if parameters:
        in_a_layer = (parameters - vocab * hidden) / layers
        ffn_hidden = max(1, round((in_a_layer - 4 * hidden**2) / (2 * hidden)))
    return {
        "name": name,
        "approximate": STAND_IN,
        "layers": layers,
        "hidden": hidden,
        "heads": hidden // HEAD_DIM if hidden % HEAD_DIM == 0 else 1,
        "ffn_hidden": ffn_hidden,
        "vocab": vocab,
        "gated_mlp": False,
        "activation": "gelu",
        "tied_embeddings": True,
    }
