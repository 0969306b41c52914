"""All that can be known before Ray starts: the legal recipes, whether any fits, and whether the devices are here."""

from dataclasses import replace

from autotune.api.observer import Observer
from autotune.api.ranking import rank
from autotune.api.remedies import explain_nothing_fits
from autotune.inputs import machine
from autotune.rules.trainer import check_trainable
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.outcome import Prediction
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.units import counted

DEADLINE_BASE_S = 300  # for building the model and its process groups
DEADLINE_PER_PREDICTED_S = 20


def price_space(request: Request, observer: Observer) -> dict[Recipe, Prediction]:
    """Every recipe that trials can run, with its prediction. Raises NothingFits if none is worth a trial."""
    problem = request.problem
    if problem.framework.name != "native":
        raise BadInput(
            f"Trials run in the built-in trainer, so they say nothing of framework={problem.framework.name}. "
            "Leave it out, or use `autotune plan`."
        )
    check_trainable(problem)
    if request.axes["precision"] == ("fp16",) == (problem.cluster.ordinary_precision,):
        observer.note(f"Trials cannot run fp16, the ordinary format of {problem.cluster.device}, so they use fp32.")
        request = replace(request, axes=request.axes | {"precision": ("fp32",)})
    ranking = rank(problem, request.axes, request.search.min_fit_probability, for_trials=True)
    for note in (*request.notes, *ranking.notes):
        observer.note(note)
    predictions = {recipe: ranking.prices.prediction(problem, row) for row, recipe in enumerate(ranking.recipes)}
    if not count_fitting(request, predictions):
        raise NothingFits(explain_nothing_fits(request, for_trials=True))
    return predictions


def count_fitting(request: Request, predictions: dict[Recipe, Prediction]) -> int:
    return sum(each.fit_probability >= request.search.min_fit_probability for each in predictions.values())


def gang_limit(request: Request) -> int:
    """The most trials that may run at once. Raises BadInput if this machine cannot run even one."""
    wanted = request.search.concurrency or request.search.trials
    if request.ray.address is not None:
        return wanted  # the pool takes what that cluster has free
    cluster = request.problem.cluster
    if cluster.platform == "cpu":
        if cluster.devices > (most := machine.cpu_ranks_with_memory(0)):
            raise BadInput(
                f"cluster.devices={cluster.devices} needs a process for each, and this machine has the memory for "
                f"{most}. Lower it, or use ray.address= for a Ray cluster."
            )
        # One gang always runs, on shared cores if need be.
        ranks = min(machine.cpu_cores(), machine.cpu_ranks_with_memory(cluster.memory_bytes))
        return min(wanted, max(1, ranks // cluster.devices))
    gpus = machine.gpus()
    if len(gpus) < cluster.devices or any(
        (gpu.device, gpu.platform) != (cluster.device, cluster.platform) for gpu in gpus
    ):
        found = f"{counted(len(gpus), 'GPU')} ({gpus[0].device})" if gpus else "no GPU"
        raise BadInput(
            f"Trials need cluster.devices={cluster.devices} of cluster.device={cluster.device}, and torch sees {found} "
            "here. Use cluster=local for this machine, or ray.address= for a Ray cluster that has them."
        )
    return min(wanted, len(gpus) // cluster.devices)


def deadline_s(request: Request, prediction: Prediction) -> float:
    predicted_s = request.trainer.steps * prediction.step_time_s
    return request.trainer.timeout_s or DEADLINE_BASE_S + DEADLINE_PER_PREDICTED_S * predicted_s
