"""Megatron's log begins with all its arguments, and so states a whole run but for the device."""

import re
from pathlib import Path
from typing import Any

from autotune.frameworks.megatron.keys import Arguments
from autotune.inputs.commands.megatron.arguments import DEFAULTS
from autotune.inputs.commands.megatron.model import REQUIRED, model_section
from autotune.inputs.config.megatron_log import from_megatron, printed_arguments
from autotune.inputs.history.records import Columns, RunRecord
from autotune.schema.errors import BadInput

# The tokenizer is built after the arguments are printed.
VOCAB_LINE = re.compile(r"padded vocab \(size: (\d{1,9})\)")
START_LINE = re.compile(r"-{8} arguments -{8}")  # before them, each time that the job starts
MEMORY_LINE = re.compile(r"\(after (\d{1,12}) iterations\) memory")


def megatron_record(path: Path, text: str) -> RunRecord | None:
    """Return what the arguments in a log state, or None if it does not have Megatron's."""
    arguments = printed_arguments(text)
    if not arguments:
        return None
    fields, job = from_megatron(path, arguments)
    model = _model(arguments, text)
    columns = {"framework": "megatron", "devices": arguments.get("world_size")}
    record = RunRecord(columns=columns | model | job | fields, has_recipe=True)
    if model.get("approximate"):
        record.notes.append(f"Its model is approximate: {model['approximate']}.")
    return record


def has_settled_peak(text: str) -> bool:
    """Return False if memory is logged only for step 1, when the optimizer had no state yet."""
    return set(MEMORY_LINE.findall(text)) != {"1"}


def _model(printed: Arguments, text: str) -> Columns:
    """Return the model's columns, or none if the log was cut before its sizes."""
    if not all(map(printed.get, REQUIRED)):
        return {}
    arguments = DEFAULTS | printed | _as_flags(printed)
    if vocab := VOCAB_LINE.search(text):
        arguments["vocab_size"] = int(vocab[1])
    try:
        model = model_section(arguments, program="")
    except (TypeError, ValueError) as error:
        raise BadInput("It has a model's argument that Megatron would not print.") from error
    if model is None:
        raise BadInput("Its model has layers that the model.* keys cannot describe.")
    return model


def _as_flags(printed: Arguments) -> dict[str, Any]:
    """Return the arguments that a flag gives under another name, or in another form."""
    flags: dict[str, Any] = {
        "disable_bias_linear": not printed.get("add_bias_linear", True),
        "no_bias_gelu_fusion": not printed.get("bias_gelu_fusion", True),
    }
    if "layernorm_epsilon" in printed:
        flags["norm_epsilon"] = printed["layernorm_epsilon"]
    for name in ("moe_layer_freq", "window_attn_skip_freq"):
        if isinstance(printed.get(name), list):
            flags[name] = f"[{','.join(printed[name])}]"
    return flags
