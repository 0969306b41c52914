"""These rules say which jobs a model can run, whatever the recipe."""

from autotune.schema.adapters import DEFAULT_TARGETS, HEAD_PATH, adaptable, target_name
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.tasks import TASKS, tasks_of
from autotune.workload.blocks.experts import EXPERTS_PATH


def check_job(problem: Problem) -> None:
    """Raise BadInput with the first rule that the job breaks."""
    check_task(problem)
    _check_seq_len(problem)
    _check_towers(problem)
    check_targets(problem)
    _check_expert_imbalance(problem)


def check_task(problem: Problem) -> None:
    """Raise BadInput if the model's kind cannot do `job.task`."""
    model, task = problem.model, problem.job.task
    if model.kind not in TASKS[task].kinds:
        raise BadInput(
            f"job.task={task} needs a model of kind {' or '.join(TASKS[task].kinds)}, and "
            f"{model.name} is of kind {model.kind}. It can do {', '.join(tasks_of(model.kind))}."
        )


def _check_seq_len(problem: Problem) -> None:
    positions, seq_len = problem.model.learned_positions, problem.job.seq_len
    if positions and seq_len > positions:
        raise BadInput(
            f"job.seq_len={seq_len} is longer than the model's {positions} learned positions. "
            f"Shorten it, or set model.learned_positions={seq_len}."
        )


def _check_towers(problem: Problem) -> None:
    model, job = problem.model, problem.job
    towers = {layer.tower.reads for layer in model.stack.tower_layers if layer.tower}
    if job.image_tokens and "images" not in towers:
        raise BadInput(
            f"job.image_tokens={job.image_tokens} needs a model with a vision tower, and "
            f"{model.name} has none. Name the config.json of one with model=."
        )
    if job.source_len and "source" not in towers:
        raise BadInput(
            f"job.source_len={job.source_len} needs an encoder-decoder, and {model.name} is none. "
            "Leave it out."
        )


def check_targets(problem: Problem) -> None:
    """Raise BadInput if `job.lora_targets` names a matrix that cannot be adapted."""
    job, workload = problem.job, problem.workload
    known = list(dict.fromkeys(map(target_name, adaptable(workload.stack))))
    if HEAD_PATH in job.lora_targets and workload.has_new_head:
        raise BadInput(
            f"job.lora_targets={HEAD_PATH} does not go with job.task={job.task}, whose head is new "
            "and is trained in full. Leave it out."
        )
    if EXPERTS_PATH in job.lora_targets and job.adapter == "dora":
        raise BadInput(
            f"job.lora_targets={EXPERTS_PATH} does not go with job.adapter=dora, which PEFT has "
            "only for linear layers. Use job.adapter=lora."
        )
    for target in job.lora_targets:
        if target not in (*known, DEFAULT_TARGETS):
            raise BadInput(
                f"job.lora_targets={target} is no matrix that can be adapted here: "
                f"{', '.join(known)}."
            )


def _check_expert_imbalance(problem: Problem) -> None:
    model, imbalance = problem.model, problem.job.expert_imbalance or 1
    if not model.experts:
        return
    most = model.experts / model.experts_per_token
    if imbalance > most:
        raise BadInput(
            f"job.expert_imbalance={imbalance:g} must be at most "
            f"model.experts / model.experts_per_token = {most:g}, "
            "at which the busiest expert has every token."
        )
