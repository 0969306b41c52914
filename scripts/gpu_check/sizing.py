"""The prior sizes each job to the device: the largest that fits with ease and has short steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from autotune.frameworks.legality import completed
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes, predict
from autotune.schema.cluster import Cluster
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.run import Run
from autotune.schema.text import read_training_text
from gpu_check.hardware import framework_preset, model_preset

# The prior may be wrong, which is one thing that the check is there to find.
MOST_MEMORY_SHARE = 0.6
MOST_HOST_SHARE = 0.4
LONGEST_STEP_S = 1.5
OVERFLOW = 2  # times the memory, for the trial that must not fit
MICRO_BATCH = 2
GLOBAL_BATCH = 8
GPU_SEQ_LENS = (4096, 2048, 1024, 512)
CPU_SEQ_LENS = (16,)
GPU_STEPS = 8
CPU_STEPS = 3
WARMUP_STEPS = 2


def dense_models(cluster: Cluster) -> list[Model]:
    """Return dense models from the largest down.

    On a GPU, each has more layers than torch allows recompiles.
    """
    if cluster.platform == "cpu":
        return [model_preset("tiny", layers=2, vocab=512)]
    return [
        model_preset("llama3.2-1b"),
        model_preset("llama3.2-1b", layers=10, vocab=32_000),
        model_preset("smollm2-135m"),
        model_preset("smollm2-135m", layers=10, vocab=8192),
    ]


def expert_models(cluster: Cluster) -> list[Model]:
    """Return mixtures of experts from the largest down."""
    if cluster.platform == "cpu":
        experts = {"experts": 4, "experts_per_token": 2, "expert_ffn_hidden": 64}
        return [model_preset("tiny", layers=1, vocab=512, **experts)]
    return [
        model_preset("olmoe-1b-7b", layers=2),
        model_preset(
            "olmoe-1b-7b",
            layers=2,
            hidden=1024,
            heads=8,
            vocab=8192,
            experts=8,
            experts_per_token=2,
        ),
    ]


def windowed_models(cluster: Cluster) -> list[Model]:
    """Return models with attention sinks, a windowed layer and a full one."""
    two_layers = {"layers": 2, "full_attention_layers": 1}
    if cluster.platform == "cpu":
        windowed = model_preset("tiny", **two_layers, vocab=512, sliding_window=4)
        return [replace(windowed, attention_sinks=True)]
    return [
        model_preset("gpt-oss-20b", **two_layers, vocab=32_000, experts=8),
        model_preset(
            "gpt-oss-20b",
            **two_layers,
            hidden=1024,
            heads=16,
            vocab=8192,
            experts=8,
            expert_ffn_hidden=512,
        ),
    ]


def largest_run(cluster: Cluster, models: Sequence[Model], **fields: Any) -> Run:
    """Return the first run that suits the machine with these recipe fields, or else the last."""
    runs = [with_recipe(run, **fields) for run in _runs(cluster, models)]
    for run in runs:
        predicted = prediction_of(run)
        fits_device = predicted.peak_bytes <= MOST_MEMORY_SHARE * cluster.memory_bytes
        if fits_device and fits_host(run) and predicted.step_time_s <= LONGEST_STEP_S:
            return run
    return runs[-1]


def fits_host(run: Run) -> bool:
    """Return whether what the run offloads takes a safe share of the host's memory."""
    host_bytes = run.problem.cluster.host_memory_bytes
    offloaded_bytes = float(estimate_recipes(run.problem, Recipes.of([run.recipe])).host_bytes[0])
    return host_bytes is None or offloaded_bytes <= MOST_HOST_SHARE * host_bytes


def overflowing_run(run: Run) -> Run:
    """Return the run with a micro-batch so large that it fails in the middle of a step."""
    while prediction_of(run).peak_bytes < OVERFLOW * run.problem.cluster.memory_bytes:
        batch = 2 * run.recipe.micro_batch
        run = with_recipe(with_job(run, global_batch=batch), micro_batch=batch)
    return run


def on_devices(run: Run, devices: int) -> Run:
    """Return the run on a node of so many devices, each with the work that the one had."""
    cluster = replace(run.problem.cluster, devices=devices, devices_per_node=devices)
    run = replace(run, problem=replace(run.problem, cluster=cluster))
    return with_job(run, global_batch=devices * run.problem.job.global_batch)


def in_framework(run: Run, name: str) -> Run:
    """Return the run in another framework, with that framework's default recipe."""
    problem = replace(run.problem, framework=framework_preset(name))
    return with_recipe(replace(run, problem=problem))


def with_job(run: Run, **changes: Any) -> Run:
    """Return the run with these changes to its job."""
    return replace(run, problem=replace(run.problem, job=replace(run.problem.job, **changes)))


def with_recipe(run: Run, **fields: Any) -> Run:
    """Return the run with a new recipe that has these fields.

    It keeps its micro-batch and precision, and other fields get the framework's defaults.
    """
    kept = {"micro_batch": run.recipe.micro_batch, "precision": run.recipe.precision}
    return replace(run, recipe=completed(run.problem, kept | fields))


def prediction_of(run: Run) -> Prediction:
    """Return the prior's prediction for the run."""
    return predict(run.problem, [run.recipe])[run.recipe]


def _runs(cluster: Cluster, models: Sequence[Model]) -> Iterator[Run]:
    """Yield a run for each model and sequence length, from the largest down."""
    on_cpu = cluster.platform == "cpu"
    seq_lens = CPU_SEQ_LENS if on_cpu else GPU_SEQ_LENS
    steps = CPU_STEPS if on_cpu else GPU_STEPS
    framework = framework_preset("native")
    text = read_training_text(None)
    fields = {"micro_batch": MICRO_BATCH, "precision": cluster.default_precision}
    for model in models:
        for seq_len in seq_lens:
            job = Job(seq_len=seq_len, global_batch=GLOBAL_BATCH)
            problem = Problem(model=model, job=job, cluster=cluster, framework=framework)
            recipe = completed(problem, fields)
            yield Run(
                problem=problem, recipe=recipe, steps=steps, warmup_steps=WARMUP_STEPS, text=text
            )
