"""Find out where the Trainer's arguments come from, and change those that are written in code."""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from .patching import after_import, wrap

CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")
ATTENTION = "attn_implementation"
# A script may assign these after it has made its arguments, and the Trainer reads them later still.
READ_LATE = ("per_device_train_batch_size", "gradient_accumulation_steps", "dataloader_num_workers")
FILE_PARSERS = {"parse_json_file": "json_file", "parse_yaml_file": "yaml_file"}
FLAG_PARSER = "parse_args_into_dataclasses"


def override(
    values: dict[str, Any],
    kind: str | None,
    rows_per_rank: int,
    edited_rows_per_rank: int | None = None,
) -> None:
    """Give these values to the training that was tuned, whatever the script passes.

    A command may train more than once. That training is the process's first, its arguments are of
    this `kind`, and its micro-batch times its accumulation steps is `rows_per_rank`. A memory
    probe's edits make that `edited_rows_per_rank`.
    """
    checkpointing = next((values[name] for name in CHECKPOINTING if name in values), None)
    if checkpointing is not None:  # The newer name outranks the older.
        values = values | dict.fromkeys(CHECKPOINTING, checkpointing)
    has_trained = False

    def is_tuned(arguments: Any) -> bool:
        if has_trained or kind not in (None, type(arguments).__name__):
            return False
        rows = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
        return rows in (rows_per_rank, edited_rows_per_rank)

    def assign(arguments: Any, names: Iterable[str]) -> None:
        if arguments is not None and is_tuned(arguments):
            for name in names:
                if name in values and hasattr(arguments, name):
                    setattr(arguments, name, values[name])

    def post_init(original: Any, arguments: Any) -> None:
        assign(arguments, values)
        original(arguments)

    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        assign(arguments_among(args, kwargs), READ_LATE)
        original(trainer, *args, **kwargs)

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_trained
        if is_tuned(trainer.args):
            # The script, or PEFT, may have turned it on in the model itself.
            if checkpointing is False and hasattr(trainer.model, "gradient_checkpointing_disable"):
                trainer.model.gradient_checkpointing_disable()
            if ATTENTION in values:
                trainer.model.set_attn_implementation(values[ATTENTION])
        has_trained = True
        return original(trainer, *args, **kwargs)

    def patch_trainer(module: ModuleType) -> None:
        wrap(module.Trainer, "__init__", init)
        wrap(module.Trainer, "train", train)

    wrap_post_init(post_init)
    after_import("transformers.trainer", patch_trainer)


def wrap_post_init(wrapper: Any) -> None:
    """Wrap the method in which TrainingArguments derives all else from its fields."""
    after_import(
        "transformers.training_args",
        lambda module: wrap(module.TrainingArguments, "__post_init__", wrapper),
    )


def arguments_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the TrainingArguments in a call of Trainer(model, args), or None if it has none."""
    return args[1] if len(args) > 1 else kwargs.get("args")


def record_origins() -> list[dict[str, Any]]:
    """Return a list, to which each TrainingArguments adds its origin as it is made."""
    origins = []

    def post_init(original: Any, arguments: Any) -> None:
        origins.append(_origin(sys._getframe()) | {"kind": type(arguments).__name__})
        original(arguments)

    wrap_post_init(post_init)
    return origins


def _origin(frame: FrameType | None) -> dict[str, Any]:
    """Return the parser that is making the arguments, or else the user's line that is."""
    origin: dict[str, Any] = {}
    while frame is not None:
        function = frame.f_code.co_name
        if function == FLAG_PARSER or function in FILE_PARSERS:
            sections = frame.f_locals["self"].dataclass_types
            origin["keys"] = [field.name for kind in sections for field in dataclasses.fields(kind)]
            if function in FILE_PARSERS:
                origin["file"] = str(frame.f_locals[FILE_PARSERS[function]])
        if _is_users_code(frame.f_code.co_filename):
            return origin | {"line": f"{frame.f_code.co_filename}:{frame.f_lineno}"}
        frame = frame.f_back
    return origin


def _is_users_code(filename: str) -> bool:
    path = Path(filename)
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.suffix == ".py" and not is_library and path.parent != Path(__file__).parent
