"""These are the checks of the contract that every plug-in must keep."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import pytest

from autotune.frameworks.legality import check_recipe, completed
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes, as_float
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.run import Failure
from support.parity import curve
from support.problems import make_run

SMALL = (
    "model=tiny model.layers=4 model.hidden=64 model.ffn_hidden=128 model.vocab=320 "
    "job.seq_len=32 job.global_batch=4"
)
ON_A_CPU = f"{SMALL} cluster=cpu cluster.devices=1"
ON_A_GPU = f"{SMALL} cluster=h100 cluster.devices=1"
FOR_MEMORY = "model=tiny cluster=cpu cluster.devices=1 job.seq_len=256 job.global_batch=2"
# Each has its ranks and its fields.
LAYOUTS = {
    "ddp": (2, {}),
    "fsdp": (2, {"zero": 3}),
    "pipeline": (2, {"pp": 2}),
    "tp": (2, {"tp": 2}),
    "recompute": (1, {"recompute": "full"}),
}
MORE_LAYOUTS = {
    "cp": (2, {"cp": 2}),
    "zero1": (2, {"zero": 1}),
    "hsdp": (4, {"zero": 3, "shard_group": 2}),
    "zero_bubble": (2, {"pp": 2, "pp_schedule": "zero_bubble"}),
    "selective": (1, {"recompute": "selective"}),
    "activations": (1, {"offload": "activations"}),
    "parameters": (1, {"offload": "parameters"}),
    "fused_loss": (1, {"fused_loss": True}),
    "compile": (1, {"compile": True}),
}


@dataclass(frozen=True)
class Subject:
    """This is the plug-in under test, with any settings that its jobs need."""

    file: Path
    settings: str = ""

    @property
    def name(self):
        return self.file.stem

    def words(self, job):
        return f"{job} {self.settings} recipe.technique={self.name}".split()

    def run(self, job, *choices):
        """Return a run of the job, with the first of these choices of fields that is legal."""
        problem = _problem(self, job)
        for fields in choices or ({},):
            try:
                return make_run(problem, **asdict(self._recipe(problem, fields)))
            except BadInput as error:
                refusal = error
        pytest.fail(
            f"The suite cannot test {self.name}. {refusal}\n"
            "If another model or job would do, give its settings with --technique-settings."
        )

    def varied(self, run, **fields):
        """Return the run with these fields, or skip the test if the technique rules them out."""
        try:
            return replace(run, recipe=self._recipe(run.problem, fields))
        except BadInput as refusal:
            pytest.skip(str(refusal))

    def _recipe(self, problem, fields):
        recipe = completed(problem, {"technique": self.name, **fields})
        check_recipe(problem, recipe, for_trials=True)
        return recipe


@cache
def _problem(plugin, job):
    return load_request(plugin.words(job), config_dir=plugin.file.parent).problem


def _curve(ranks, run):
    return curve(ranks, run.problem, **asdict(run.recipe))


@cache
def curve_alone(plugin, ranks):
    """Return the losses and the gradient norms of the technique in one process."""
    return _curve(ranks, plugin.run(ON_A_CPU))


def check_estimate(plugin):
    run = plugin.run(ON_A_GPU)
    estimates = estimate_recipes(run.problem, Recipes.of([run.recipe]))
    assert 0 < as_float(estimates.step_time_s) < float("inf")
    assert 0 < as_float(estimates.allocated_bytes) < float("inf")


def check_trace(plugin, ranks):
    run = plugin.run(ON_A_CPU)
    if not run.problem.technique(plugin.name).cost.has_backward:
        pytest.skip("a step without backward is never traced")
    [[traced]] = ranks.events(run, "autotune.trainers.proxies.trace.trace")
    assert not isinstance(traced, Failure), f"{traced.message}\n{traced.traceback}"


def check_lossy(plugin, ranks):
    run = plugin.run(ON_A_CPU)
    losses, norms = curve_alone(plugin, ranks)
    plain_losses, plain_norms = _curve(
        ranks, replace(run, recipe=replace(run.recipe, technique=None))
    )
    # Adam hides a wrong gradient scale from the losses.
    has_same_norms = norms == pytest.approx(plain_norms, rel=1e-4)
    is_the_same = has_same_norms and losses == pytest.approx(plain_losses, abs=1e-5)
    lossy = run.problem.technique(plugin.name).lossy
    assert lossy != is_the_same, (
        f"It says {lossy=}, but has the losses {losses} and the gradient norms {norms}, "
        f"where plain training has {plain_losses} and {plain_norms}."
    )


def check_layout(plugin, ranks, layout):
    devices, fields = (LAYOUTS | MORE_LAYOUTS)[layout]
    expected_losses, expected_norms = curve_alone(plugin, ranks)
    run = make_run(_problem(plugin, f"{SMALL} cluster=cpu cluster.devices={devices}"))
    losses, norms = _curve(ranks, plugin.varied(run, **fields))
    # Sums in another order can tip a rounding or a mask, so this is looser than plain training's.
    advice = f"Mend it under {fields}, or rule that out in `needs`."
    assert losses == pytest.approx(expected_losses, abs=1e-3), advice
    if None not in expected_norms:  # a step without backward has none
        assert norms == pytest.approx(expected_norms, rel=2e-2), advice


def check_memory(plugin, ranks, **fields):
    run = plugin.run(FOR_MEMORY, {"micro_batch": 2, "precision": "bf16"}, {})
    if fields:
        recipe = run.recipe
        run = plugin.varied(
            run, micro_batch=recipe.micro_batch, precision=recipe.precision, **fields
        )
    measured_bytes = ranks.last_warm_up_step(run).peak_bytes
    estimates = estimate_recipes(run.problem, Recipes.of([run.recipe]))
    predicted_bytes = as_float(estimates.allocated_bytes)
    assert predicted_bytes == pytest.approx(measured_bytes, rel=0.1), (
        f"Its cost predicts {predicted_bytes:,.0f} bytes, and a step took {measured_bytes:,}."
    )
