"""When nothing fits: the smallest memory that would do, and other changes that the prior says would."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

from autotune.priors.memory import memory_to_fit_bytes
from autotune.priors.predict import predict
from autotune.rules.recipes import as_typed
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Request
from autotune.schema.units import GIB, MIB, format_bytes
from autotune.search.space import legal_space

CONFIDENCE = 0.9  # that a change we suggest really fits
MOST_DEVICES = 4096
SHORTEST_SEQ_LEN = 64


def explain_nothing_fits(request: Request, predictions: dict[Recipe, Prediction]) -> str:
    cluster = request.problem.cluster
    recipe = min(predictions, key=lambda each: predictions[each].peak_bytes)
    peak_bytes = predictions[recipe].peak_bytes
    confidence = max(CONFIDENCE, request.search.min_fit_probability)
    enough = _rounded_up(memory_to_fit_bytes(cluster, peak_bytes, confidence))
    remedies = [
        f"cluster.memory={enough}, the smallest memory that would do",
        *_other_recipe(request, confidence),
        *_more_devices(request, confidence),
        *_shorter_sequences(request, confidence),
    ]
    return "\n".join(
        [
            f"Nothing fits in {format_bytes(cluster.memory_bytes)} a device. The leanest recipe asked for, "
            f"{recipe.label}, is predicted to peak at {format_bytes(peak_bytes)}.",
            "What would help:",
            *(f"  {remedy}" for remedy in remedies),
            "To run it despite the prediction, add search.min_fit_probability=0.",
        ]
    )


def _rounded_up(size_bytes: float) -> str:
    if size_bytes < GIB:
        return f"{math.ceil(size_bytes / MIB)}MiB"
    return f"{math.ceil(size_bytes / GIB * 10) / 10:.1f}GiB"


def _fastest_that_fits(problem: Problem, axes: Axes, confidence: float) -> Recipe | None:
    try:
        predictions = predict(problem, legal_space(problem, axes).recipes)
    except BadInput:
        return None
    fitting = (recipe for recipe, each in predictions.items() if each.fit_probability >= confidence)
    return min(fitting, key=lambda recipe: predictions[recipe].step_time_s, default=None)


def _other_recipe(request: Request, confidence: float) -> Iterator[str]:
    axes: Axes = dict.fromkeys(request.axes) | {"precision": request.axes["precision"]}
    if recipe := _fastest_that_fits(request.problem, axes, confidence):
        changes = [
            f"recipe.{field}={as_typed(value)}"
            for field, value in asdict(recipe).items()
            if value not in (request.axes[field] or [value])
        ]
        yield f"{' '.join(changes)}, a leaner recipe"


def _more_devices(request: Request, confidence: float) -> Iterator[str]:
    problem = request.problem
    cluster, job = problem.cluster, problem.job
    devices = 2 * cluster.devices
    while devices <= MOST_DEVICES:
        # Fill whole nodes, and grow the batch only once it is too small to go round.
        if devices > cluster.devices_per_node:
            devices = math.ceil(devices / cluster.devices_per_node) * cluster.devices_per_node
        for batch in dict.fromkeys([job.global_batch, math.ceil(job.global_batch / devices) * devices]):
            larger = replace(problem, cluster=replace(cluster, devices=devices), job=replace(job, global_batch=batch))
            if _fastest_that_fits(larger, request.axes, confidence):
                more_batch = f" job.global_batch={batch}" if batch != job.global_batch else ""
                yield f"cluster.devices={devices}{more_batch}, with as much memory each"
                return
        devices *= 2


def _shorter_sequences(request: Request, confidence: float) -> Iterator[str]:
    problem = request.problem
    seq_len = problem.job.seq_len // 2
    while seq_len >= SHORTEST_SEQ_LEN:
        if _fastest_that_fits(replace(problem, job=replace(problem.job, seq_len=seq_len)), request.axes, confidence):
            yield f"job.seq_len={seq_len}, which changes the training"
            return
        seq_len //= 2
