"""The trainer runs under torchrun, where none of autotune's other dependencies can be imported."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from support.problems import make_problem, make_run

ABSENT = (
    "ray",
    "mlflow",
    "optuna",
    "hydra",
    "omegaconf",
    "yaml",
    "pydantic",
    "rich",
    "numpy",
    "psutil",
    "transformers",
    "torchao",
)


@pytest.fixture
def torch_alone(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(
            f"raise ModuleNotFoundError('No module named {name}', name='{name}')"
        )
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


def python(*words, env):
    return subprocess.run(
        [sys.executable, "-m", *words], env=env, capture_output=True, text=True, timeout=300
    )


@pytest.mark.heavy
def test_torchrun_trains_as_the_warm_ranks_do(here, torch_alone, ranks):
    text = "To be, or not to be, that is the question.\n" * 50
    (here / "text.txt").write_text(text)
    problem = replace(make_problem(data=str(here / "text.txt")), emulate=True)
    run = replace(make_run(problem, zero=1, micro_batch=2, precision="mxfp4"), text=text)
    (here / "run.json").write_text(json.dumps(run.to_json()))
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = python(
        *launcher, "-m", "autotune.trainers", "run.json", "--steps", "5", "--json", env=torch_alone
    )
    assert done.returncode == 0, done.stderr
    expected = ranks.train(replace(run, steps=5))
    losses = [step["loss"] for step in json.loads(done.stdout)["steps"]]
    assert losses == [step.loss for step in expected.steps]


@pytest.mark.parametrize(
    ("content", "message"),
    [(json.dumps(make_run().to_json()), "WORLD_SIZE is not set"), ("a: 1", "not a run file")],
)
def test_a_wrong_launch_is_explained(here, torch_alone, content, message):
    (here / "run.json").write_text(content)
    done = python("autotune.trainers", "run.json", env=torch_alone)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
