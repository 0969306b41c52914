"""A plan estimates subsets of its recipes again, and a history must cope with any of them."""

import json
import math

import numpy as np
import pytest

from autotune.cli.main import main
from autotune.priors.columns import Grid
from autotune.search.features import Features
from support.tables import as_csv

RUN = {
    "layers": 16,
    "hidden": 2048,
    "heads": 32,
    "kv_heads": 8,
    "ffn_hidden": 8192,
    "vocab": 128256,
    "seq_len": 2048,
    "global_batch": 32,
    "device": "h100",
    "devices": 4,
    "zero": 2,
    "step_time_s": 0.6,
}


@pytest.mark.parametrize("left_out", [0, None])
def test_features_of_a_subset_ignore_the_values_that_it_left_out(left_out):
    subset = Grid.of_rows([{"size": value} for value in (left_out, 2, 8, 4)]).take(
        np.array([1, 2, 3])
    )
    assert Features([subset]).of(subset).features.tolist() == [[0, 0], [1, 1], [1, 0]]


@pytest.mark.parametrize(
    "runs", [[RUN], [RUN, RUN | {"zero": 3, "micro_batch": 2, "step_time_s": 0.5}]]
)
def test_a_plan_whose_fastest_recipes_all_shard_takes_a_history(here, capsys, runs):
    (here / "past.csv").write_text(as_csv(*runs))
    words = "model=mistral-7b cluster=h100 search.history=past.csv --json"
    assert main(["plan", *words.split()]) == 0
    [cluster] = json.loads(capsys.readouterr().out)["clusters"]
    assert 0 < cluster["best"]["step_time_s"] < math.inf
    assert cluster["lossy"]  # these are what it estimates on a subset
