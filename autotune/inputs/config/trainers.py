"""Choose the default framework, and whose code runs the trials."""

import os
from dataclasses import replace
from typing import Any

from autotune.frameworks.native.limits import left_to_transformers, untrainable
from autotune.frameworks.transformers.trials import check_trainable_in_transformers
from autotune.inputs.config.compose import Composed
from autotune.inputs.config.frameworks import build_framework, named_framework
from autotune.inputs.config.keys import Config
from autotune.inputs.config.presets import Presets
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.schema.environment import EXPANDABLE_SEGMENTS_KEY, states_expandable_segments
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.problem import Problem
from autotune.schema.sweep_files import CONFIG
from autotune.schema.trainer import FULL_ENTRY, TRANSFORMERS_ENTRIES, TrainerSettings


def framework_for(
    composed: Composed, problem: Problem, presets: Presets
) -> tuple[Framework, list[str]]:
    """Return the framework and its notes. Unless one is named, it is one that runs the problem."""
    framework = build_framework(composed.config["framework"])
    if composed.names_framework or not framework.built_in:
        return framework, []
    beyond = left_to_transformers(problem)
    if not beyond:
        return framework, []
    is_pretraining = problem.model.kind == "decoder" and problem.job.task == "lm"
    # Transformers does not build multi-token prediction, and no other task uses it.
    name = "megatron" if problem.model.mtp_layers and is_pretraining else "transformers"
    note = f"The built-in trainer cannot run {' or '.join(beyond)}, so this takes framework={name}."
    if name == "transformers" and is_pretraining:
        note += " For tensor, pipeline and expert parallelism, plan with framework=megatron."
    return named_framework(name, presets) or framework, [note]


def with_own_allocator(framework: Framework, composed: Composed) -> Framework:
    """Return the framework with the allocator setting of this environment, unless one was typed."""
    expandable = states_expandable_segments(os.environ)
    if expandable is None or EXPANDABLE_SEGMENTS_KEY in composed.typed:
        return framework
    return replace(framework, expandable_segments=expandable)


def with_its_trainer(
    problem: Problem, trainer: TrainerSettings, config: Config
) -> tuple[Problem, TrainerSettings]:
    """Return both with the Hugging Face Trainer chosen, if it is to run the trials."""
    section = config["trainer"]
    entry, own_entry = section.get("entry"), TRANSFORMERS_ENTRIES["entry"]
    if trainer.capabilities.runs_own_command:
        return problem, trainer
    if problem.framework.target != "transformers":
        if entry == own_entry:
            raise BadInput(
                f"trainer.entry={entry} needs framework=transformers, and not "
                f"framework={problem.framework.name}. Set trainer.entry=null."
            )
        return problem, trainer
    if entry is None and (_began_with_the_stand_in(config["out"]) or _needs_the_stand_in(problem)):
        return problem, trainer
    if entry in (None, own_entry):
        unstated = {key: name for key, name in TRANSFORMERS_ENTRIES.items() if not section.get(key)}
        trainer = replace(trainer, **unstated)  # type: ignore[arg-type]
    elif entry == FULL_ENTRY or not left_to_transformers(problem):
        return problem, trainer
    return replace(problem, trials_in_transformers=True), trainer


def _began_with_the_stand_in(out: Any) -> bool:
    """Return whether `out` holds a sweep whose trials ran in the built-in trainer."""
    if out is None or not exists(stored := user_path(str(out)) / CONFIG):
        return False
    match read_mapping(stored):
        case {"trainer": {"entry": str(entry)}, "framework": {"target": "transformers"}}:
            return entry == FULL_ENTRY
    return False


def _needs_the_stand_in(problem: Problem) -> bool:
    """Return whether the built-in trainer can run a job that the Trainer's trials cannot."""
    try:
        check_trainable_in_transformers(problem)
    except BadInput:
        return not untrainable(problem)
    return False


def stand_in_for(problem: Problem, trainer: TrainerSettings, presets: Presets) -> Framework | None:
    """Return the built-in trainer's profile, if it runs the trials for another framework."""
    runs_itself = problem.framework.built_in or problem.trials_in_transformers
    if runs_itself or trainer.capabilities.runs_own_command:
        return None
    return named_framework("native", presets)
