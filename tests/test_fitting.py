"""The fitting code recovers overheads that were planted in a run table."""

import csv
from dataclasses import asdict, replace

import numpy as np
import pytest

from autotune.priors.predict import predict
from autotune.schema.framework import Framework
from autotune.schema.units import GIB
from autotune.search.space import legal_space
from fitting.generic import GenericFit
from fitting.overheads import TrainingSet
from fitting.runs import read_runs
from support.requests import request_of

PLANTED = {"kernel_factor": 1.25, "network_factor": 1.6, "activation_factor": 1.2}


def write_table(path, framework, **overheads):
    request = request_of(
        "model=llama3-8b cluster=h100 cluster.devices=32 cluster.memory=1TiB framework=generic"
    )
    neutral = {
        key: getattr(Framework, key)
        for key in ("traffic_factor", "launch_us", "exposed_share", *PLANTED)
    }
    problem = replace(
        request.problem, framework=replace(request.problem.framework, **neutral | overheads)
    )
    legal = legal_space(problem, request.axes | {"offload": ()}).recipes
    recipes = [legal[row] for row in np.random.default_rng(0).integers(len(legal), size=40)]
    rows = [
        {
            **asdict(problem.model),
            "framework": framework,
            "seq_len": 4096,
            "global_batch": 256,
            "device": "h100",
            "devices": 32,
            **asdict(recipe),
            "device_memory_gib": 1024,
            "step_time_s": prediction.step_time_s,
            "peak_reserved_gib": prediction.peak_bytes / GIB,
        }
        for recipe, prediction in predict(problem, recipes).items()
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def test_planted_overheads_are_found_and_a_left_out_framework_has_no_say(tmp_path):
    write_table(tmp_path / "a.csv", "one", **PLANTED)
    write_table(tmp_path / "b.csv", "two", **PLANTED)
    write_table(tmp_path / "c.csv", "slow", kernel_factor=3, activation_factor=2)
    fitted = GenericFit(TrainingSet(read_runs(tmp_path), as_generic=True)).without("slow")
    assert {key: getattr(fitted, key) for key in PLANTED} == pytest.approx(PLANTED, rel=0.05)
    assert fitted.time_error < 0.03
