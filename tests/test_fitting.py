"""The fitting code recovers overheads that were planted in run tables."""

import csv
from dataclasses import asdict, replace

import numpy as np
import pytest

from autotune.planning.predict import predict_rows
from autotune.priors.predict import predict
from autotune.search.space import legal_space
from fitting.coefficients import device_starts, profile_starts
from fitting.errors import covering_deviation, fit_errors
from fitting.prior_fit import PriorFitter
from fitting.runs import PublishedRun, read_runs, split_aside, table_weights
from fitting.scores import Score, Scores, mean_over_tables, scores_of
from support.requests import request_of


def write_table(path, device="h100", **overheads):
    request = request_of(
        f"model=llama3-8b cluster={device} cluster.devices=8 cluster.memory=1TiB framework=generic"
    )
    framework, cluster = request.problem.framework, request.problem.cluster
    problem = replace(
        request.problem,
        framework=replace(framework, **profile_starts(framework) | overheads),
        cluster=cluster.with_rates(device_starts(cluster)),
    )
    legal = legal_space(problem, request.axes | {"offload": ()}).recipes
    recipes = [legal[row] for row in np.random.default_rng(0).integers(len(legal), size=30)]
    rows = [
        {
            **asdict(problem.model),
            "seq_len": problem.job.seq_len,
            "global_batch": problem.job.global_batch,
            "device": device,
            "devices": 8,
            **asdict(recipe),
            "device_memory_gib": 1024,
            "step_time_s": prediction.step_time_s,
        }
        for recipe, prediction in predict(problem, recipes).items()
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for name in ("a", "b", "c"):
        write_table(folder / f"{name}.csv", traffic_factor=1.6)
    write_table(folder / "slow.csv", device="a100-80gb", kernel_factor=3, traffic_factor=3)
    return read_runs(folder)


@pytest.fixture(scope="module")
def fit_without_slow(runs):
    return PriorFitter(runs).without("slow")


def test_a_planted_overhead_is_found(runs, fit_without_slow):
    rows = [run.row for run in runs if run.table == "a"]
    overheads = fit_without_slow.of_profile(rows[0].problem.framework)
    assert overheads["traffic_factor"] == pytest.approx(1.6, rel=0.1)
    predictions = predict_rows(fit_without_slow.applied_to(rows))
    assert scores_of(predictions, fit_without_slow.evidence).throughput_error.figure < 0.01


def test_a_table_that_is_left_out_has_no_say(runs, fit_without_slow):
    never_read = PriorFitter([run for run in runs if run.table != "slow"]).without()
    assert fit_without_slow.coefficients == pytest.approx(never_read.coefficients, abs=1e-6)
    assert fit_without_slow.time_error == pytest.approx(never_read.time_error, rel=1e-3)
    assert fit_without_slow.evidence.seen == never_read.evidence.seen
    assert "h100" in never_read.evidence.seen
    assert "a100-80gb" not in never_read.evidence.seen


def test_a_coefficient_that_no_run_bears_on_is_dropped(fit_without_slow):
    moved = {name for key in fit_without_slow.coefficients for name in key.quantities}
    assert "traffic_factor" in moved
    assert moved.isdisjoint({"nic_share", "pcie_share", "grouped_share"})


def test_planted_errors_are_found():
    random = np.random.default_rng(0)
    shares = random.uniform(size=2000)
    residuals = random.normal(scale=np.hypot(0.08, 0.6 * shares))
    exposures = [{"time_error": 1.0, "launch_error": share} for share in shares]
    errors = fit_errors(residuals, exposures, np.ones(2000))
    assert errors == pytest.approx({"time_error": 0.08, "launch_error": 0.6}, rel=0.15)


def test_tables_count_the_same_whatever_their_size():
    tables = ["large"] * 99 + ["small"]
    residuals = np.array([0.01] * 99 + [0.5])
    assert covering_deviation(residuals, table_weights(tables)) == pytest.approx(0.5 / 1.2816, 1e-3)
    large = Scores(Score(0.02, 99), None, None, None, None)
    small = Scores(Score(0.2, 1), Score(0.1, 1), None, None, None)
    mean = mean_over_tables([large, small])
    assert mean == Scores((pytest.approx(0.11), 100), (0.1, 1), None, None, None)


def test_a_name_sets_aside_a_framework_before_a_table():
    own, other, third = (
        PublishedRun(table, "", framework, True, None)
        for table, framework in (("llmq", "llmq"), ("llmq", "trl"), ("reports", "trl"))
    )
    assert split_aside([own, other, third], ["llmq", "reports"]) == ([other], [own, third])
    with pytest.raises(SystemExit, match="report names no framework and no table"):
        split_aside([own, other, third], ["report"])
