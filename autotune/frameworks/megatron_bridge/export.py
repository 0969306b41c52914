"""Export a run to Megatron Bridge: a script with a ConfigContainer, and overrides for it."""

from autotune.frameworks.hyperparameters import left_to_the_user
from autotune.frameworks.launch import SCRIPT, Launch, describe_batches, steps_of, torchrun
from autotune.frameworks.megatron.export import (
    environment,
    model_warnings,
    packages_to_install,
    training_flags,
)
from autotune.frameworks.megatron_bridge.overrides import override_lines, overrides_of
from autotune.frameworks.megatron_bridge.script import script_source
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run

SCRIPT_FILE = "tuned_model.py"


def export(run: Run) -> Launch:
    """Return the launch, whose overrides have the meaning of the Megatron export's flags."""
    problem, recipe = run.problem, run.recipe
    values = training_flags(problem, recipe)
    overrides = overrides_of(problem, recipe, values)
    example = [] if steps_of(problem) else ["train.train_iters=20"]
    if not problem.job.states("learning_rate"):
        example.append("optimizer.lr=YOUR_RATE")
    return Launch(
        command=[*torchrun(problem.cluster), [SCRIPT], *override_lines(overrides)],
        example=" ".join(example),
        files={SCRIPT_FILE: script_source(problem)},
        config=SCRIPT_FILE,
        default_script=SCRIPT_FILE,
        environment=environment(problem, recipe, values),
        changes=[*_changes(problem, recipe), *packages_to_install(problem, recipe, values)],
        warnings=model_warnings(problem.model),
    )


def _changes(problem: Problem, recipe: Recipe) -> list[str]:
    changes = [
        left_to_the_user(problem.job, writes_dropout=True),
        f"{SCRIPT_FILE} trains on made-up tokens until you add dataset.data_path=PREFIX and your "
        "tokenizer. To use your own Bridge script, name it first: it gets the same overrides.",
        f"If your checkpoint scales RoPE, set that in {SCRIPT_FILE}.",
    ]
    if recipe.grad_dtype == "bf16":  # It is the default here, so the recipe's label leaves it out.
        changes.append(
            "It adds up and reduces gradients in BF16, as NVIDIA's tuned recipes do. If your "
            "training needs fp32 there, export with recipe.grad_dtype=fp32."
        )
    if problem.job.states("seed") and not problem.job.seed:
        changes.append("Add another rng.seed, since it refuses job.seed=0.")
    if problem.job.lengths:
        changes.append(f"Feed it {describe_batches(problem)}.")
    if problem.model.experts:
        changes.append("Add your load balancing, such as model.moe_aux_loss_coeff.")
    return changes


def logging_every_step(launch: Launch) -> Launch:
    """Return the launch with a line logged for every step."""
    return launch.with_lines(override_lines({"logger.log_interval": 1}))
