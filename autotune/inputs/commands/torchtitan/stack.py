"""This is the stack of a torchtitan command."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.frameworks.torchtitan.keys import LOCAL_BATCH
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import launched_ranks, show_every_rank
from autotune.inputs.commands.shell_script import trainer_call
from autotune.inputs.commands.stack import Reading, Stack
from autotune.inputs.commands.torchtitan.attention import Attention
from autotune.inputs.commands.torchtitan.config import (
    CONFIG_FILE,
    TitanConfig,
    TomlConfig,
    is_subcommand,
    python_config,
)
from autotune.inputs.commands.torchtitan.edits import edit_config, editable_fields, search_axes
from autotune.inputs.commands.torchtitan.model import Tree, model_section, preset_section
from autotune.inputs.commands.torchtitan.notes import config_notes
from autotune.inputs.commands.torchtitan.recipe import device_count, job_section, recipe_fields
from autotune.inputs.commands.torchtitan.release_0_4 import WrappedConfig, is_release_0_4
from autotune.inputs.commands.torchtitan.resolve import resolved_config
from autotune.inputs.commands.torchtitan.wrapper import START_IN_0_3, START_IN_0_4, Wrapper
from autotune.inputs.commands.words import UserCommand, flag_values
from autotune.inputs.shell.unresolved import is_unresolved
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS, Recipe

PROGRAMS = re.compile(r"torchtitan\b.*[./]train(\.py)?$")
OFF_IN_TRIALS = (
    *("checkpoint.enable", "checkpoint.create_seed_checkpoint"),
    *("metrics.enable_tensorboard", "metrics.enable_wandb"),
    *("validator.enable", "validation.enable", "validation.enabled", "fault_tolerance.enable"),
    *("profiler.enable_profiling", "profiler.enable_memory_snapshot"),
    *("profiling.enable_profiling", "profiling.enable_memory_snapshot"),
)
# These are inside the dump folder, unless they are absolute paths.
OUTPUT_KEYS = (
    "comm.save_traces_folder",
    "debug.save_config_file",
    "job.save_config_file",
    "parallelism.save_parallelism_folder",
)
# Before 0.3, tp always splits the sequence too.
TOML_NEEDS = {"tp": {"sequence_parallel": [True]}}


def is_torchtitan(command: UserCommand) -> bool:
    """Return whether the command itself, and not a script that it names, runs torchtitan."""
    flags = flag_values(command.arguments)
    return CONFIG_FILE in flags or bool(PROGRAMS.search(command.program))


class TorchtitanStack(Stack):
    """This reads and edits a torchtitan command, or a shell script that runs one."""

    def __init__(self, command: UserCommand) -> None:
        call = trainer_call(command, is_torchtitan)
        if call is None:
            raise BadInput(f"`{' '.join(command.words)}` runs no torchtitan command.")
        in_script = set(call.command.arguments) - set(command.arguments)
        if any(map(is_subcommand, in_script)):  # No flag may follow it.
            call = replace(call, is_editable=False)
        self.command, self._call = command, call

    @staticmethod
    def recognises(command: UserCommand) -> bool:
        """Return whether the command runs torchtitan."""
        with suppress(BadInput):
            return trainer_call(command, is_torchtitan) is not None
        return False

    def read(self) -> Reading:
        """Return what the command trains, and what is worth searching."""
        reading = self.read_baseline()
        editable, notes = editable_fields(self._config_and_tree[0], self._attention)
        axes = search_axes(reading.baseline, editable)
        reading = replace(reading, axes=axes, editable=editable, notes=(*reading.notes, *notes))
        return self._attention.without_repeats(reading) if self._attention else reading

    def read_baseline(self) -> Reading:
        """Return what the config says, with torchtitan's defaults for the rest."""
        config, tree = self._config_and_tree
        if tree:
            model = model_section(tree.get("model_spec") or {})
        else:
            model = preset_section(config.get("model.name"), config.get("model.flavor"))
        ranks = launched_ranks(self._call.command)
        devices = ranks.total or device_count(config)
        fields = recipe_fields(config, tree, model["layers"] if model else None, devices)
        if self._attention and self._attention.is_flex_by_choice(fields):
            fields["attention_kernel"] = "flex"
        dp = devices // (fields["tp"] * fields["cp"] * fields["pp"]) if devices else None
        job = job_section(config, tree, dp)
        job["packing"] = "auto"  # It packs documents into rows, if a job.dataset is given.
        baseline = dict(fields)
        if "global_batch" not in job:
            baseline["accumulation_steps"] = config.get(LOCAL_BATCH) // max(
                1, fields["micro_batch"]
            )
        is_quantised = fields["precision"] in LOW_PRECISIONS
        return Reading(
            framework=_framework(fields, is_toml=tree is None),
            model=model,
            job=job,
            devices=devices,
            devices_per_node=ranks.per_node,
            baseline=baseline,
            notes=(*self._call.notes, *config_notes(config, tree, is_quantised)),
        )

    def edit(self, draft: Draft, problem: Problem, baseline: Recipe, recipe: Recipe) -> None:
        """Change the keys of the fields that differ, and those that must follow."""
        config, _ = self._config_and_tree
        with self._call.editing(draft) as edited:
            edit_config(edited, config, self._attention, problem, baseline, recipe)

    def isolate(self, draft: Draft, scratch: Path) -> None:
        """Make the draft a trial's. It starts from random weights."""
        self._call.require_editable()
        config, tree = self._config_and_tree
        if isinstance(config, WrappedConfig):
            config.isolate(draft, str(scratch))
        else:
            config.set(draft, "dump_folder" if tree else "job.dump_folder", str(scratch))
        if tree and draft.files:
            _require_wrapped(draft)
        config.set(draft, "metrics.log_freq", 1)
        # A key that is on is one that the user's release has.
        for key in filter(config.get, OFF_IN_TRIALS):
            config.set(draft, key, False)
        for key in filter(config.get, OUTPUT_KEYS):
            if (path := Path(config.get(key))).is_absolute():
                config.set(draft, key, path.name)
        show_every_rank(draft)

    def end_after(self, draft: Draft, steps: int) -> None:
        """Shorten the training, since torchtitan has no other way to stop early."""
        config, _ = self._config_and_tree
        config.set(draft, "training.steps", steps)

    @cached_property
    def _config_and_tree(self) -> tuple[TitanConfig, Tree | None]:
        """The command's config, and the whole tree of one that is Python code."""
        command = self._call.command
        if "module" not in flag_values(command.arguments):
            return TomlConfig(self._call), None
        tree = resolved_config(command)
        if not is_release_0_4(tree):
            return python_config(tree), tree
        config = WrappedConfig(tree, Wrapper(command, START_IN_0_4))
        return config, config.tree

    @cached_property
    def _attention(self) -> Attention | None:
        """The attention of a config that is Python code."""
        config, tree = self._config_and_tree
        if tree is None:
            return None
        is_0_4 = isinstance(config, WrappedConfig)
        wrapper = Wrapper(self._call.command, START_IN_0_4 if is_0_4 else START_IN_0_3)
        return Attention(tree, wrapper, is_release_0_4=is_0_4)


def _require_wrapped(trial: Draft) -> None:
    """Raise BadInput if the user's script would undo the edits that are in a wrapping module."""
    call = trainer_call(trial.command, is_torchtitan)
    assert call is not None, "the edits leave it a torchtitan command"
    place = call.script or "the command"
    search_path = call.command.program_environment["PYTHONPATH"]
    if str(trial.folder) not in search_path and not is_unresolved(search_path):
        raise BadInput(
            f"A trial's edits are in a module on PYTHONPATH, which {place} replaces. Add to it "
            "there, as in PYTHONPATH=yours:$PYTHONPATH, or export it before you run autotune."
        )
    if "resume_step" in flag_values(call.command.arguments):
        raise BadInput(
            f"A trial loads no checkpoint, and cannot take --resume-step out of {place}. "
            "Move that flag to the script's arguments."
        )


def _framework(fields: dict[str, Any], *, is_toml: bool) -> dict[str, Any]:
    section: dict[str, Any] = {"extends": "torchtitan"}
    if is_toml:
        section["needs"] = TOML_NEEDS
    # The limits of the export to 0.3 would refuse every recipe with the user's own precision.
    if fields.get("scaling") == "tensorwise" or not fields.get("master_weights", True):
        section["target"] = None
    return section
