"""Say what a sweep learned of the cluster and the framework, and how a plan can use it."""

from dataclasses import fields

from autotune.display.text.launch import NextCommand
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.paths import shown_path
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.schema.model import Model
from autotune.schema.recipe import as_typed
from autotune.schema.result import SweepResult
from autotune.storage.learned import (
    CLUSTER_FILE,
    LEARNED,
    PROFILE_FILE,
    PROFILE_NAME,
    learned_files,
)


def lesson_lines(result: SweepResult) -> list[Line]:
    """Return a line for each lesson, and one that says what they rest on."""
    if not result.lessons:
        return []
    sentences = [lesson.sentence for lesson in result.lessons]
    return under_heading("Learned", [*sentences, "(inferred from the trials, and not measured)"])


def lesson_commands(result: SweepResult, autotune: str = "autotune") -> list[NextCommand]:
    """Return the command that plans with the lessons, if the sweep has written them to files."""
    files = learned_files(result.out)
    if result.out / CLUSTER_FILE not in files:
        return []
    presets = find_presets()
    problem = result.problem
    words = [autotune, "plan"]
    purpose = "plan with what was learned"
    is_users_command = result.request.trainer.capabilities.edits_command
    if is_users_command:
        purpose += "; add -- and your command, or model= and a job"
    elif problem.model.name not in presets["model"]:
        purpose += "; add your model= and job"
    else:
        purpose += ", for any model= and job"
        words += _preset_words(problem.model)
        job = problem.job
        words += [f"job.seq_len={job.seq_len}", f"job.global_batch={job.global_batch}"]
        if job.adapter != "none":
            words.append(f"job.adapter={job.adapter}")
    words.append(f"cluster={shown_path(result.out / CLUSTER_FILE)}")
    if result.out / PROFILE_FILE in files:
        words += [f"framework={PROFILE_NAME}", "--config-dir", shown_path(result.out / LEARNED)]
    elif problem.framework.name in presets["framework"]:
        words.append(f"framework={problem.framework.name}")
    return [(purpose, " ".join(words))]


def _preset_words(model: Model) -> list[str]:
    """Return the settings that name the model's preset, and the sizes in which it departs."""
    words = [f"model={model.name}"]
    preset = load_request([*words, "cluster=h100"], reads_text=False).problem.model
    for field in fields(model):
        value = getattr(model, field.name)
        if isinstance(value, int | float) and value != getattr(preset, field.name):
            words.append(f"model.{field.name}={as_typed(value)}")
    return words
