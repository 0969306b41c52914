"""This module draws varied jobs, traces them, and keeps each stage's requests of the allocator."""

import contextlib
import io
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.readings import Reserve, Trace
from autotune.schema.run import FileRendezvous, Rank
from autotune.schema.units import GIB
from autotune.trainers.proxies import trace as built_in
from autotune.trainers.proxies.reserve import Request, reserve_of

MODELS = (
    *("smollm2-135m", "qwen3-0.6b", "llama3.2-1b", "qwen2.5-1.5b", "instella-3b", "llama2-7b"),
    *("mistral-7b", "llama3-8b", "qwen3-8b", "qwen3-32b", "llama3-70b", "olmoe-1b-7b"),
)
LEAST_BYTES, MOST_BYTES = 4 * GIB, 100 * GIB

TracedStage = tuple[int, int, Sequence[Request]]
"""It is a stage's number, the peak of its live bytes, and its requests."""


@dataclass(frozen=True)
class Sample:
    """A sample is one traced stage of a job."""

    settings: list[str]
    fields: dict[str, Any]
    stage: int
    live_bytes: int
    reserves: dict[bool, Reserve]
    """What the replay reserves, by whether segments are expandable."""


def traced_job(seed: int, cache: Path) -> tuple[list[str], dict[str, Any], list[TracedStage]]:
    """Return the settings, recipe fields and stages of the job that this seed draws.

    The cache keeps them for the next time.
    """
    path = cache / f"{seed}.pickle"
    if not path.exists():
        settings, fields = next(job for job in _jobs(random.Random(seed)) if _is_suitable(*job))
        path.write_bytes(pickle.dumps((settings, fields, _traced(settings, fields, cache))))
    return pickle.loads(path.read_bytes())


def samples_of(seed: int, cache: Path) -> list[Sample]:
    """Return the stages of the job that this seed draws, each with its replays."""
    settings, fields, stages = traced_job(seed, cache)
    return [
        Sample(
            settings,
            fields,
            stage,
            live_bytes,
            {flag: reserve_of(requests, expandable=flag) for flag in (False, True)},
        )
        for stage, live_bytes, requests in stages
    ]


def _jobs(generator: random.Random) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield the settings and recipe fields of jobs, legal or not, for one of the two trainers."""
    choose = generator.choice
    framework, devices = choose(["native", "transformers"]), choose([1, 1, 4, 8, 8, 64])
    is_built_in = framework == "native"
    recomputes = ["none", "selective", "full"] if is_built_in else ["none", "full", "full"]
    zeros = [0, 1, 2, 3, 3, 3] if is_built_in else [0, 2, 3, 3]
    while True:
        seq_len = choose([512, 1024, 2048, 4096, 8192])
        fields: dict[str, Any] = {
            "precision": "bf16",
            "micro_batch": choose([1, 1, 2, 4, 8]),
            "recompute": choose(recomputes),
            "zero": choose(zeros) if devices > 1 else 0,
            "master_weights": choose([True, True, False]),
            "sync_each_batch": True,
        }
        settings = [f"framework={framework}", f"model={choose(MODELS)}", f"job.seq_len={seq_len}"]
        settings += ["cluster=h100", f"cluster.devices={devices}"]
        settings.append(f"job.adapter={choose(['none', 'none', 'lora'])}")
        micro_batches = choose([1, 2, 2])
        if is_built_in:
            fields["tp"] = min(devices, choose([1, 1, 2, 4]))
            fields["pp"] = min(devices // fields["tp"], choose([1, 1, 1, 2, 4]))
            fields["fused_loss"] = choose([False, True])
            micro_batches *= fields["pp"]
        elif generator.random() < 0.25:
            settings.append(f"job.lengths={seq_len // 2},{seq_len}")
            micro_batches = 8
        dp = max(1, devices // (fields.get("tp", 1) * fields.get("pp", 1)))
        settings.append(f"job.global_batch={dp * fields['micro_batch'] * micro_batches}")
        yield settings, fields


def _is_suitable(settings: list[str], fields: dict[str, Any]) -> bool:
    try:
        problem = load_request(settings).problem
        recipe = completed(problem, fields)
        built_in.check_recipe(problem, recipe, for_trials=True)
    except BadInput:
        return False
    allocated_bytes = estimate_recipes(problem, Recipes.of([recipe])).allocated_bytes[0]
    return LEAST_BYTES < allocated_bytes < MOST_BYTES and not built_in.untraceable(problem, recipe)


def _traced(settings: list[str], fields: dict[str, Any], folder: Path) -> list[TracedStage]:
    """Return the job's traced stages. A trace that fails has none."""
    from autotune.trainers.huggingface import trace as in_transformers

    request = load_request(settings)
    run = request.run(completed(request.problem, fields))
    trainer = in_transformers if run.problem.trials_in_transformers else built_in
    rank = Rank(index=0, rendezvous=FileRendezvous(path=str(folder / "rendezvous")))
    with (
        mock.patch.object(built_in, "reserve_of", lambda requests, **_: requests),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        (trace,) = trainer.trace(run, rank)
    if not isinstance(trace, Trace):
        print(f"Left out {' '.join(settings)} {fields}: {trace.message}")
        return []
    return [
        (stage.stage, stage.peak_bytes, stage.reserve) for stage in trace.stages if stage.reserve
    ]
