"""What the built-in trainer runs. The prior prices more than this."""

from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import PLAIN, RECIPE_FIELDS, Choice, Recipe

TRAINER_RUNS: dict[str, tuple[Choice, ...] | None] = {field: (getattr(PLAIN, field),) for field in RECIPE_FIELDS} | {
    "tp": None,  # every legal value
    "micro_batch": None,
    "sequence_parallel": None,
    "zero": None,
    "recompute": ("none", "selective", "full"),
    "precision": ("fp32", "bf16"),
}


def beyond_the_trainer(recipe: Recipe) -> list[str]:
    """The recipe's fields whose values trials cannot run."""
    return [field for field, runs in TRAINER_RUNS.items() if runs is not None and getattr(recipe, field) not in runs]


def check_trainable(problem: Problem) -> None:
    model, job = problem.model, problem.job
    if model.sliding_window and job.seq_len > model.sliding_window:
        raise BadInput(
            f"job.seq_len={job.seq_len} is longer than model.sliding_window={model.sliding_window}, and the trainer "
            "runs only full attention. Shorten it, or set model.sliding_window=null to tune for full attention."
        )
    lacking = {
        f"model.experts={model.experts}": model.experts,
        f"model.kv_lora_rank={model.kv_lora_rank}": model.kv_lora_rank,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "model.post_norms=true": model.post_norms,
        "model.attention_sinks=true": model.attention_sinks,
        f"job.adapter={job.adapter}": job.adapter != "none",
        f"cluster.platform={problem.cluster.platform}": problem.cluster.platform in ("hpu", "mps"),
    }
    if settings := [setting for setting, needed in lacking.items() if needed]:
        raise BadInput(f"Trials cannot run {' or '.join(settings)}. `autotune plan` predicts such a job.")
