"""Earlier measurements correct the prior."""

import csv
import json

import pytest

import autotune
from autotune.cli.main import main
from support.requests import explained
from support.tables import AXES, PROBLEM, as_csv, rows_of

AS_IN_THE_ROWS = "recipe.offload=none recipe.stage_layers=null recipe.stage_recompute=null"


@pytest.fixture
def planned(here, capsys):
    def run(rows=None, words=""):
        if rows is not None:
            (here / "past.csv").write_text(as_csv(*rows))
            words += " search.history=past.csv"
        command = f"plan {PROBLEM} {AXES} {AS_IN_THE_ROWS} plan.top=999 {words} --json"
        assert main(command.split()) == 0
        return json.loads(capsys.readouterr().out)["ranked"]

    return run


def slow_links(recipe):
    return 1.2 + 0.15 * recipe.tp


def test_runs_of_this_very_problem_give_their_own_figures_back(planned):
    rows = rows_of(slowdown=slow_links, bloat=1.2)
    fastest = min(
        (row for row in rows if row["status"] == "ok"), key=lambda row: row["step_time_s"]
    )
    ranked = planned(rows)
    assert ranked[0]["step_time_s"] == pytest.approx(fastest["step_time_s"], rel=0.02)
    assert ranked[0]["peak_gib"] == pytest.approx(fastest["peak_reserved_gib"], rel=0.01)
    overflowed = [row for row in rows if row["status"] == "oom"]
    assert not [
        entry for entry in ranked for row in overflowed if entry["recipe"].items() <= row.items()
    ]
    assert len(ranked) < len(planned())


def slowdown_of(corrected, prior):
    """Return the ratio of two plans' step times, for the first recipe that both list."""
    return next(
        entry["step_time_s"] / other["step_time_s"]
        for other in prior
        for entry in corrected
        if entry["recipe"] == other["recipe"]
    )


def test_the_more_a_run_has_in_common_the_more_it_corrects(planned):
    def slower(words):
        return slowdown_of(planned(rows_of(words, slowdown=lambda recipe: 1.5)), planned())

    same, other_job, other_device = (
        slower(""),
        slower("job.seq_len=2048"),
        slower("cluster=a100-80gb"),
    )
    assert 1.55 > same > other_job > other_device > 1.02
    assert other_job > 1.3
    assert slower("cluster=a100-80gb framework=deepspeed") == 1


@pytest.mark.parametrize("evidence", ["predicted", "projected"])
def test_figures_that_were_not_measured_teach_nothing(planned, evidence):
    rows = rows_of(slowdown=slow_links, bloat=1.2, time_evidence=evidence, memory_evidence=evidence)
    assert planned(rows) == planned()


def test_the_columns_that_predict_adds_teach_nothing(planned):
    blank = {"status": "", "step_time_s": "", "peak_reserved_gib": ""}
    assert (
        planned(rows_of(**blank, predicted_tokens_per_s_per_device=1, predicted_reserved_gib=79))
        == planned()
    )


def test_failed_runs_teach_nothing(planned):
    assert planned(rows_of(status="failed", step_time_s="", peak_reserved_gib="")) == planned()


def test_another_shape_is_not_this_problem(planned):
    ranked = planned(rows_of("model.head_dim=32 model.gated_mlp=false"))
    assert slowdown_of(ranked, planned()) == pytest.approx(1, rel=0.01)


def test_a_recipe_that_overflowed_is_out_even_if_larger_ones_fitted(planned):
    smallest = min(planned()[:5], key=lambda entry: entry["peak_gib"])["recipe"]
    overflowed = {"status": "oom", "step_time_s": "", "peak_reserved_gib": ""}
    rows = [row | overflowed if smallest.items() <= row.items() else row for row in rows_of()]
    assert smallest not in [entry["recipe"] for entry in planned(rows)]


def test_history_is_named_when_it_is_why_nothing_fits(here, capsys):
    (here / "past.csv").write_text(as_csv(*rows_of(bloat=100)))
    assert (
        main(["plan", *f"{PROBLEM} {AXES} recipe.offload=none search.history=past.csv".split()])
        == 3
    )
    assert "leave search.history out" in capsys.readouterr().err


RECIPE = {"tp": 2, "pp": 2, "micro_batch": 2, "recompute": "full"}
PINNED = f"{PROBLEM} parallelism=none " + " ".join(f"recipe.{k}={v}" for k, v in RECIPE.items())
HISTORY = "search.history=past.csv"


@pytest.fixture
def past(here):
    """Write three runs of another job, 30% slower and 10% larger than the prior expects."""
    rows = rows_of("job.seq_len=2048", slowdown=lambda recipe: 1.3, bloat=1.1)
    finished = [row for row in rows if row["status"] == "ok"]
    chosen = finished[:: len(finished) // 3][:3]
    (here / "past.csv").write_text(as_csv(*chosen))
    return chosen


@pytest.fixture
def printed(capsys):
    def run(words):
        assert main(words.split()) == 0
        return capsys.readouterr().out

    return run


def width(entry):
    low, high = entry["tokens_per_s_per_device_interval"]
    return high / low


def test_plan_explain_and_predict_give_one_recipe_the_same_figures(past, planned, printed, here):
    alone = json.loads(printed(f"explain {PINNED} {HISTORY} --json"))
    [entry] = [entry for entry in planned(words=HISTORY) if entry["recipe"] == alone["recipe"]]
    [row] = [row for row in rows_of() if alone["recipe"].items() <= row.items()]
    (here / "runs.csv").write_text(as_csv(row))
    [predicted] = csv.DictReader(printed(f"predict runs.csv {HISTORY}").splitlines())
    columns = [f"predicted_{end}tokens_per_s_per_device" for end in ("", "low_", "high_")]

    def figures(entry):
        speeds = [entry["tokens_per_s_per_device"], *entry["tokens_per_s_per_device_interval"]]
        return pytest.approx([*speeds, entry["peak_gib"]], rel=1e-4)

    in_the_table = [float(predicted[name]) for name in (*columns, "predicted_reserved_gib")]
    assert in_the_table == figures(entry)
    assert in_the_table == figures(alone)
    assert (entry["corrected_by_runs"], entry["time_evidence"]) == (3, "predicted")


def test_explain_is_corrected_with_parts_that_add_up(past, printed):
    prior, corrected = (
        json.loads(printed(f"explain {PINNED} {end} --json")) for end in ("", HISTORY)
    )
    assert corrected["step_time_s"] / prior["step_time_s"] == pytest.approx(1.3, rel=0.1)
    assert corrected["peak_gib"] > 1.03 * prior["peak_gib"]
    assert sum(corrected["time_s"].values()) == pytest.approx(corrected["step_time_s"])
    assert sum(corrected["memory_gib"].values()) == pytest.approx(corrected["peak_gib"])
    assert corrected["memory_gib"]["weights"] == prior["memory_gib"]["weights"]


@pytest.mark.parametrize("command", ["plan", "explain", "shape"])
def test_each_command_says_that_its_figures_are_corrected_predictions(past, printed, command):
    text = " ".join(printed(f"{command} {PINNED} {HISTORY}").split())
    assert "Every figure is predicted, and corrected by 3 earlier runs." in text


def test_a_row_of_the_history_is_predicted_near_its_measurement(past):
    for predicted in autotune.predict("past.csv", {"search.history": "past.csv"}).rows:
        assert predicted.speed_ratio == pytest.approx(1, abs=0.03)
        assert predicted.memory_ratio == pytest.approx(1, abs=0.02)


def test_a_history_is_read_as_the_rows_that_it_corrects_are(here):
    # Without checkpointing this would not fit, so it is taken to have some.
    stated = next(row for row in rows_of("job.seq_len=32768") if row["status"] == "ok")
    row = stated | {"status": "ok", "step_time_s": 50, "peak_reserved_gib": ""}
    row = {name: value for name, value in row.items() if not name.startswith("recompute")}
    (here / "past.csv").write_text(as_csv(row))
    [predicted] = autotune.predict("past.csv", HISTORY).rows
    assert predicted.row.recipe.recompute == "full"
    assert predicted.speed_ratio == pytest.approx(1, abs=0.05)


def test_predict_leaves_unrelated_rows_to_the_prior_and_takes_no_other_setting(past, here):
    (here / "runs.csv").write_text(as_csv(rows_of("cluster=a100-80gb framework=deepspeed")[0]))
    table = autotune.predict("runs.csv", HISTORY)
    assert table.rows == autotune.predict("runs.csv").rows
    assert "corrects the predictions of 0 of 1 row" in table.notes[-1]
    with pytest.raises(autotune.BadInput, match=r"search\.trials=3 means nothing"):
        autotune.predict("runs.csv", "search.trials=3")


def test_a_technique_that_no_run_has_stays_unsure(past, printed):
    def entry_of(words):
        return json.loads(printed(f"explain {PINNED} {words} {HISTORY} --json"))

    usual, unusual = entry_of(""), entry_of("recipe.recompute_share=0.5")
    assert (usual["no_runs_like"], unusual["no_runs_like"]) == ([], ["recompute_share"])
    assert width(unusual) > width(usual)


@pytest.mark.parametrize("slowdown", [1, 1.3])
def test_three_runs_of_a_job_narrow_the_interval_of_another_recipe(here, printed, slowdown):
    rows = rows_of(slowdown=lambda recipe: slowdown)
    others = [row for row in rows if row["status"] == "ok" and not RECIPE.items() <= row.items()]
    (here / "past.csv").write_text(as_csv(*others[:: len(others) // 3][:3]))
    prior, corrected = (
        json.loads(printed(f"explain {PINNED} {end} --json")) for end in ("", HISTORY)
    )
    assert width(corrected) < width(prior)
    low, high = corrected["tokens_per_s_per_device_interval"]
    assert low < prior["tokens_per_s_per_device"] / slowdown < high


def test_distant_runs_that_agree_with_the_prior_never_widen_its_interval(here, printed):
    (here / "past.csv").write_text(as_csv(*rows_of("cluster=a100-80gb")[:3]))
    prior, corrected = (
        json.loads(printed(f"explain {PINNED} {end} --json")) for end in ("", HISTORY)
    )
    assert corrected["corrected_by_runs"] == 3
    assert width(corrected) <= width(prior) + 1e-9


@pytest.mark.parametrize(("slowdown", "is_suspect"), [(0.001, True), (3, False), (1000, True)])
def test_a_run_in_the_wrong_unit_gets_a_note(here, slowdown, is_suspect):
    rows = [row for row in rows_of(slowdown=lambda recipe: slowdown) if row["status"] == "ok"]
    (here / "past.csv").write_text(as_csv(rows[0]))
    for result in (autotune.plan(*PINNED.split(), HISTORY), autotune.predict("past.csv", HISTORY)):
        assert ("has 1 run over 10x faster or slower" in " ".join(result.notes)) == is_suspect


def test_a_slow_network_is_named_and_shows_in_its_own_part_of_the_step(here, capsys):
    rows = [row for row in rows_of("cluster.nic_slowdown=8") if row["status"] == "ok"]
    (here / "past.csv").write_text(as_csv(*rows))
    for command in (f"plan {PINNED}", f"shape {PINNED}", "predict past.csv", f"explain {PINNED}"):
        flags = [] if command.startswith("predict") else ["--json"]
        assert main([*command.split(), HISTORY, *flags]) == 0
        output = capsys.readouterr()
        assert "collectives across nodes are" in " ".join(output.err.split())
    time_s = json.loads(output.out)["time_s"]
    true_s = explained(f"{PINNED} cluster.nic_slowdown=8").account.time_s
    assert time_s == pytest.approx(true_s, rel=0.15, abs=0.005)
