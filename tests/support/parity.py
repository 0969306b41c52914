"""These helpers check that a layout trains as one process does.

Adam hides a wrong gradient scale, so the norms are compared as well as the losses.
"""

from dataclasses import asdict, replace
from functools import cache

import pytest

from autotune.frameworks.legality import check_recipe, completed, legal_values
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.run import Run
from support.problems import make_problem, make_run

# The clip is below every norm here, and the rate is so high that a wrong update shows in the next
# loss. With a large epsilon the update follows the gradient's size, and Adam does not blow up the
# rounding of tiny gradients.
JOB = {"grad_clip": 0.25, "learning_rate": 1e-2, "adam_eps": 1e-3}

# Each technique has the fewest ranks that it needs, and its recipe fields.
TECHNIQUES = {
    "tp": (2, {"tp": 2}),
    "sp": (2, {"tp": 2, "sequence_parallel": True}),
    "cp": (2, {"cp": 2}),
    "gpipe": (2, {"pp": 2, "pp_schedule": "gpipe"}),
    "1f1b": (2, {"pp": 2, "pp_schedule": "1f1b"}),
    "interleaved": (2, {"pp": 2, "vpp": 2, "pp_schedule": "interleaved"}),
    "zero_bubble": (2, {"pp": 2, "pp_schedule": "zero_bubble"}),
    "ep": (2, {"ep": 2}),
    "zero1": (2, {"zero": 1}),
    "zero2": (2, {"zero": 2}),
    "zero3": (2, {"zero": 3}),
    "hybrid_zero1": (4, {"zero": 1, "shard_group": 2}),
    "hybrid_zero3": (4, {"zero": 3, "shard_group": 2}),
    "hpz": (4, {"zero": 3, "secondary_shard_group": 2}),
    "selective": (1, {"recompute": "selective"}),
    "full": (1, {"recompute": "full"}),
    "bf16": (1, {"precision": "bf16"}),
    "compile": (1, {"compile": True}),
}

# These memory strategies leave the training as it is.
LOSSLESS = {
    "share": {"recompute": "full", "recompute_share": 0.5},
    "mlp": {"recompute": "mlp"},
    "attention": {"recompute": "attention", "attention_kernel": "math"},
    "fused_loss": {"fused_loss": True},
    "unfused_norm": {"fused_norm": False},
    "in_backward": {"optimizer_in_backward": True, "zero": 3},
    "activations": {"offload": "activations"},
    "optimizer": {"offload": "optimizer"},
    "parameters": {"offload": "parameters"},
    "disk": {"offload": "disk"},
    "disk_in_backward": {"offload": "disk", "optimizer_in_backward": True},
    "state_on_disk": {"offload": "optimizer+disk"},
    "everything": {"offload": "activations+parameters", "recompute": "full", "fused_loss": True},
}


def parity_problem(model, devices, **job):
    problem = make_problem(model, devices=devices, **{**JOB, "expert_imbalance": 1.5, **job})
    return with_cluster(problem, disk_bytes=2**30)


def with_cluster(problem, **changes):
    return replace(problem, cluster=replace(problem.cluster, **changes))


def legal_recipe(problem, fields):
    recipe = completed(problem, {"micro_batch": 2, **fields})
    check_recipe(problem, recipe, for_trials=True)
    return recipe


def drawn_recipe(problem, generator, at_default=("compile",), **fixed):
    """Return a legal recipe that is drawn field by field, except for those `at_default` or `fixed`.

    Compiling takes half a minute, so it is left to the pairwise cases.
    """
    # The first two change what is learned, and the third has its own draws.
    fixed = {"technique": None, "collective_dtype": None, "balanced_muon": False} | fixed
    while True:
        values = {}
        for field in RECIPE_FIELDS:
            legal = legal_values(problem, field, values, for_trials=True).values
            if field in fixed:
                legal = [value for value in legal if value == fixed[field]]
            if not legal:
                break
            is_drawn = field not in at_default and field not in fixed
            values[field] = generator.choice(legal) if is_drawn else legal[0]
        else:
            return Recipe(**values)


class CurveRun(Run):
    """This run's peak is not read, so it may have just one of the slow, watched warm-up steps."""

    def __post_init__(self):
        pass


def curve(ranks, problem, **recipe):
    """Return the losses and the gradient norms of a short run."""
    outcome = ranks.train(CurveRun(**vars(make_run(problem, **recipe)) | {"warmup_steps": 1}))
    assert outcome.status == "ok", f"{problem}\n{recipe}\n{outcome.traceback or outcome.message}"
    return [step.loss for step in outcome.steps], [step.grad_norm for step in outcome.steps]


@cache
def _one_process(ranks, problem, micro_batch, token_rounding, optimizer):
    losses, norms = curve(
        ranks, problem, micro_batch=micro_batch, token_rounding=token_rounding, optimizer=optimizer
    )
    assert losses[-1] < losses[0] - 0.05
    assert min(norms) > (problem.job.grad_clip or 0)
    return losses, norms


def assert_trains_as_one_process(ranks, problem, recipe):
    losses, norms = curve(ranks, problem, **asdict(recipe))
    alone = replace(problem, cluster=replace(problem.cluster, devices=1, devices_per_node=1))
    # Token rounding sees one micro-batch at a time.
    micro_batch = recipe.micro_batch if recipe.token_rounding else problem.job.global_batch
    expected_losses, expected_norms = _one_process(
        ranks, alone, micro_batch, recipe.token_rounding, recipe.optimizer
    )
    if recipe.precision == "fp32":
        assert losses == pytest.approx(expected_losses, abs=1e-5), recipe
        assert norms == pytest.approx(expected_norms, rel=1e-4), recipe
    else:
        assert losses != pytest.approx(expected_losses, abs=1e-5)
        assert losses == pytest.approx(expected_losses, abs=1e-2), recipe
        assert norms == pytest.approx(expected_norms, rel=3e-2), recipe
