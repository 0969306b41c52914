"""Which jobs a model can run, whatever the recipe."""

from autotune.schema.adapters import adaptable, target_name
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem


def check_job(problem: Problem) -> None:
    model, seq_len = problem.model, problem.job.seq_len
    if model.learned_positions and seq_len > model.learned_positions:
        raise BadInput(
            f"job.seq_len={seq_len} is longer than the model's {model.learned_positions} learned positions. "
            f"Shorten it, or set model.learned_positions={seq_len}."
        )
    check_targets(problem)
    imbalance = problem.job.expert_imbalance or 1
    if model.experts and imbalance > (most := model.experts / model.experts_per_token):
        raise BadInput(
            f"job.expert_imbalance={imbalance:g} must be at most model.experts / model.experts_per_token = {most:g}, "
            "at which the busiest expert has every token."
        )


def check_targets(problem: Problem) -> None:
    known = list(dict.fromkeys(map(target_name, adaptable(problem.model))))
    for target in problem.job.lora_targets:
        if target not in known:
            raise BadInput(
                f"job.lora_targets={target} is no matrix that can be adapted here: {', '.join(known)}."
            )
