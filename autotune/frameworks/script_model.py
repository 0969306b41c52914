"""Say what an export's own files leave out of the model: what a script must build, or a tower."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.frameworks.launch import Launch, as_json
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.problem import Problem

MODEL_CONFIG = "config.json"


def with_the_scripts_model(launch: Launch, problem: Problem) -> Launch:
    """Return the launch of a target whose script builds the model, told which one to build."""
    profile, files = problem.model.profiled, launch.files
    if profile and profile.is_resized:
        files = files | {MODEL_CONFIG: as_json(profile.config)}
    return replace(launch, files=files, changes=[*launch.changes, *_changes(problem)])


def without_towers(launch: Launch, problem: Problem) -> Launch:
    """Return the launch of a target that writes the model, with a warning if that drops a tower."""
    model = problem.model
    in_towers = sum(layer.parameters for layer in model.stack.tower_layers)
    if not in_towers:
        return launch
    warning = (
        f"It trains the language model alone, of {model.parameters - in_towers:,} parameters. "
        "The estimate also counts the weights of the vision tower, which it cannot express."
    )
    return replace(launch, warnings=[*launch.warnings, warning])


def _changes(problem: Problem) -> Iterator[str]:
    job, profile, workload = problem.job, problem.model.profiled, problem.workload
    if profile and profile.is_resized:
        yield f"Build the model from {MODEL_CONFIG}, which has the sizes that you set."
    if workload.has_new_head:
        kind = "Image" if problem.model.kind == "vision" else "Sequence"
        labels = workload.stack.head.vocab
        yield f"Load it with AutoModelFor{kind}Classification, and num_labels={labels}."
    if job.image_tokens:
        yield f"The estimate is for images that take {job.image_tokens:,} tokens of a sequence."
    if job.image_tokens and job.freeze_vision:
        yield "Freeze the vision tower with requires_grad_(False), and put no adapter on it."
    if STATED_DROPOUT in job.stated:
        yield f"Set the model's dropout to {problem.model.dropout:g}."
    if job.source_len:
        yield f"The estimate is for sources of {job.source_len:,} tokens."
