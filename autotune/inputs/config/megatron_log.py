"""Read a baseline from the arguments that Megatron-LM prints at the start of a run."""

import re
from pathlib import Path
from typing import Any

from autotune.frameworks.megatron.arguments import ARGUMENT_BY_FIELD, recipe_fields
from autotune.frameworks.megatron.kept import with_kept_settings
from autotune.inputs.files import read_log
from autotune.schema.errors import BadInput
from autotune.schema.units import MIB

SEARCHED_BYTES = 16 * MIB  # at the start of a log
# Megatron prints an argument as "  micro_batch_size ........ 2".
ARGUMENT = re.compile(r" (\w+) \.{3,} (.*)")
LITERALS = {"True": True, "False": False, "None": None}
DTYPES = {
    "torch.float32": "fp32",
    "torch.bfloat16": "bf16",
    "torch.float16": "fp16",
    "torch.uint8": "fp8",
}
# A member of an enumeration is printed as AttnBackend.flash, or in a list as <Scope.attn: 2>.
ENUM_MEMBER = re.compile(r"<?[A-Z]\w+\.([a-z_]\w*)(?:: [^>]+>)?")


def megatron_arguments(path: Path) -> dict[str, Any]:
    """Return the arguments that are printed in a log, or none if it is not Megatron's."""
    try:
        text = read_log(path, SEARCHED_BYTES)
    except OSError:
        return {}  # the reader of config files comes next, and it reports the error
    return printed_arguments(text)


def printed_arguments(text: str) -> dict[str, Any]:
    """Return the arguments in the text of a log, or none if it is not Megatron's."""
    arguments = {name: _literal(value.strip()) for name, value in ARGUMENT.findall(text)}
    return arguments if ARGUMENT_BY_FIELD["tp"] in arguments else {}


def _literal(text: str) -> Any:
    """Return a printed value in the form that its flag takes."""
    if re.fullmatch(r"\d{1,18}", text):
        return int(text)
    if re.fullmatch(r"\d{1,18}\.\d+", text):
        return float(text)
    if text.startswith("[") and text.endswith("]"):
        items = (item.strip(" '") for item in text[1:-1].split(","))
        return [_member_name(item) for item in items if item]
    return (LITERALS | DTYPES).get(text, _member_name(text))


def _member_name(text: str) -> str:
    member = ENUM_MEMBER.fullmatch(text)
    return member[1] if member else text


def from_megatron(path: Path, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the recipe fields and the job settings that the arguments in this log stand for."""
    if arguments.get("deepspeed") is True:
        raise BadInput(
            f"{path} is the log of a run under DeepSpeed, whose JSON has the ZeRO stage and the "
            "offload. Name that file, and add the layout, such as baseline.tp=2."
        )
    try:
        fields = with_kept_settings(recipe_fields(arguments), arguments)
        job = {"seq_len": arguments["seq_length"], "global_batch": arguments["global_batch_size"]}
    except KeyError as error:
        raise BadInput(
            f"{path} has some of Megatron's arguments, but lacks {error}. Give the whole dump."
        ) from error
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise BadInput(
            f"{path} has Megatron's arguments, but with a value that it would not print."
        ) from error
    return fields, job
