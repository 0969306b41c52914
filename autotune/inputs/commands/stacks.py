"""Pick the stack of a command, or of a config file that is given as a baseline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.transformers.keys import TOOLS, TRAINER_KEYS, TRANSFORMERS
from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.megatron.stack import MegatronStack, is_megatron
from autotune.inputs.commands.script import ScriptStack
from autotune.inputs.commands.shell_script import TrainerCall, is_shell_script, trainer_call
from autotune.inputs.commands.stack import WHERE_LEGAL, Reading, Stack
from autotune.inputs.commands.torchtitan.config import CONFIG_FILE
from autotune.inputs.commands.torchtitan.stack import TorchtitanStack, is_torchtitan
from autotune.inputs.commands.trainer.from_files import ASSUMED_BATCH
from autotune.inputs.commands.trainer.stack import TrainerStack, tool_named_by
from autotune.inputs.commands.words import UserCommand, flag_values
from autotune.inputs.config.deepspeed_json import is_deepspeed_config
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.reports import Setup
from autotune.schema.trainer import TrainerSettings

LOGGING_STACKS = (MegatronStack, TorchtitanStack)
TORCHTITAN_MARKS = ("training", "parallelism", "activation_checkpoint")
ACCELERATE_MARKS = ("distributed_type", "compute_environment")


def logging_stack(command: UserCommand) -> MegatronStack | TorchtitanStack | None:
    """Return the command's stack if it needs no hook, since its log has the steps."""
    return next((kind(command) for kind in LOGGING_STACKS if kind.recognises(command)), None)


def logging_call(command: UserCommand) -> TrainerCall | None:
    """Return the Megatron-LM or torchtitan command that this is, or that its shell script runs."""
    return trainer_call(command, is_megatron) or trainer_call(command, is_torchtitan)


def unrun_stack(command: UserCommand) -> Stack:
    """Return the command's stack, as its flags and files alone show it."""
    if stack := logging_stack(command):
        return stack
    call = trainer_call(command, _is_a_trainer)  # It may be inside a shell script.
    return (
        TrainerStack(call.command, None, notes=call.notes) if call else TrainerStack(command, None)
    )


def _is_a_trainer(command: UserCommand) -> bool:
    has_its_flag = TRAINER_KEYS["micro_batch"].name in flag_values(command.arguments)
    return has_its_flag or tool_named_by(command) is not None


def stack_for(command: UserCommand, setup: Setup | None, trainer: TrainerSettings) -> Stack:
    """Return the command's stack. `setup` is what the hook saw of a run, if there has been one."""
    if setup is None:
        return unrun_stack(command)
    if setup.settings is None:
        return ScriptStack(command, setup, trainer)
    return TrainerStack(command, setup)


def edited(stack: Stack, folder: Path, problem: Problem, baseline: Recipe, recipe: Recipe) -> Draft:
    """Return the stack's command, changed to run the recipe, with its copies in the folder."""
    draft = Draft(stack.command, folder)
    stack.edit(draft, problem, baseline, recipe)
    before = dict(baseline.extra)
    for name, value in recipe.extra:
        if value != before[name]:
            stack.set_switch(draft, name, before[name], value)
    return draft


def read_launch_file(path: Path) -> Reading | None:
    """Return what a shell script or torchtitan's TOML says, or None for any other file."""
    if path.suffix.lower() == ".toml":
        if read_config(path).keys().isdisjoint(TORCHTITAN_MARKS):
            raise BadInput(f"{path} is not a torchtitan config: it has no [training] section.")
        command = UserCommand(program="torchtitan.train", arguments=(f"--{CONFIG_FILE}={path}",))
        return TorchtitanStack(command).read_baseline()
    if not is_shell_script(path):
        return None
    command = UserCommand(program="bash", arguments=(str(path),))
    if stack := logging_stack(command):
        return stack.read_baseline()
    if trainer_call(command, _is_a_trainer) is None:
        raise BadInput(
            f"{path} starts no trainer that can be read, as far as can be told without "
            "running it. Name a config file or a log, or give fields such as baseline.zero=3."
        )
    return _as_a_baseline(unrun_stack(command).read())


def read_config_file(path: Path, document: dict[str, Any]) -> Reading | None:
    """Return what a tool's config file says, or None if its `document` is no tool's."""
    if "recipe" in document or is_deepspeed_config(document):
        return None
    if not document.keys().isdisjoint(ACCELERATE_MARKS):
        command = UserCommand(
            launcher="accelerate", launcher_options=("--config_file", str(path)), program="train.py"
        )
        reading = TrainerStack(command, None, TRANSFORMERS).read()
        # The file leaves all else to the script.
        stated = {field: reading.baseline[field] for field in ("zero", "offload", "precision")}
        if reading.baseline["recompute"] != "none":
            stated["recompute"] = reading.baseline["recompute"]
        in_the_file = reading.trainer_fields - {"sync_each_batch", "expert_kernel"}
        stated |= {field: reading.baseline[field] for field in in_the_file}
        notes = tuple(note for note in reading.notes if note != ASSUMED_BATCH)
        return Reading(baseline=stated, trainer_fields=in_the_file, notes=notes)
    for tool in TOOLS.values():
        if not document.keys().isdisjoint(tool.marks):
            command = UserCommand(program=tool.name, arguments=("--config", str(path)))
            return _as_a_baseline(TrainerStack(command, None, tool).read())
    return None


def _as_a_baseline(reading: Reading) -> Reading:
    """Return a file's reading with FlashAttention 2 as `flash`, which needs no package."""
    named = dict(reading.baseline.get(WHERE_LEGAL, {}))
    if named.get("attention_kernel") != "flash2":
        return reading
    del named["attention_kernel"]
    fields = {"attention_kernel": "flash", WHERE_LEGAL: named}
    return replace(reading, baseline=reading.baseline | fields)
