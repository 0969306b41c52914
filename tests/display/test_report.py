"""The HTML report shows a sweep or a plan truthfully, and keeps the user's text as text."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.display.report.plan import plan_page
from autotune.display.report.sweep import sweep_page
from autotune.display.text.effects import effects
from autotune.display.text.reasons import why_it_wins
from autotune.planning.plan import plan
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.gate import GateResult, GateSettings
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.run import Probe
from autotune.schema.units import MIB
from support.browser import Dom, opened
from support.outcomes import make_result, make_trial, measured, repeated_result
from support.requests import request_of

WORDS = (
    "model=tiny cluster=cpu cluster.memory=100MiB job.global_batch=16 recipe.precision=fp32 "
    "search.repeats=0"
)
MARKUP = (
    '</script><img src=x onerror="document.title=1"><a href="https://example.invalid">&amp;{{7*7}}'
)


def timed(step_s, peak_mib):
    return measured(step_s, step_s, peak_bytes=peak_mib * MIB)


TRIALS = [
    make_trial(0, timed(4, 50)),
    make_trial(1, Outcome(status="oom", message="Rank 1 is over its limit."), micro_batch=8),
    make_trial(2, timed(2, 60), micro_batch=4, zero=3),
    make_trial(3, timed(1, 80), micro_batch=4),
    make_trial(4, timed(0.5, 99), micro_batch=8, zero=1),  # the fastest, but without headroom
    make_trial(10, timed(2.5, 70), micro_batch=2),
]


def result_of(trials=TRIALS, words=WORDS):
    return make_result(request_of(words), Path("my sweeps/one"), trials)


def chart(page, title):
    """Return the page's chart of this title, and the points of its traces by name."""
    blocks = [block for section in page.sections.values() for block in section]
    [found] = (block for block in blocks if getattr(block, "title", "") == title)
    traces = found.figure["data"]
    return found, {
        trace["name"]: list(zip(trace["x"], trace["y"], strict=True)) for trace in traces
    }


def speed(number):
    [trial] = (trial for trial in TRIALS if trial.number == number)
    return trial.outcome.figures.tokens_per_s_per_device


def test_it_names_the_winner_its_lead_and_its_launch():
    texts = Dom(sweep_page(result_of()).html()).texts
    assert {"Winner: trial 3", "mb4 fp32", "4.00x", "80.0 MiB", "peak, of 100.0 MiB"} <= {*texts}
    assert "autotune train 'my sweeps/one' trainer.steps=100" in texts
    assert {"Saving", "Evaluation", "precision=fp32"} <= {*texts}


def test_the_front_has_the_trials_that_no_other_beats_in_both_and_the_limit_is_drawn():
    found, traces = chart(sweep_page(result_of()), "Throughput against memory")
    assert traces["Pareto front"] == [
        (50, speed(0)),
        (60, speed(2)),
        (80, speed(3)),
        (99, speed(4)),
    ]
    assert traces["winner"] == [(80, speed(3))]
    assert [(shape["x0"], shape["x1"]) for shape in found.figure["layout"]["shapes"]] == [
        (95, 100),
        (100, 100),
    ]
    assert "1 more ran out of memory" in found.caption


def test_the_best_so_far_passes_over_a_trial_without_headroom():
    _, traces = chart(sweep_page(result_of()), "Best so far")
    assert dict(traces["best so far"]) == {0: speed(0), 2: speed(2), 3: speed(3), 10: speed(3)}
    assert traces["no figures"] == [(1, 0)]


def test_a_predicted_figure_is_never_plotted_against_its_own_prediction():
    def traced(trial):
        figures = replace(
            trial.outcome.figures, time_evidence="predicted", memory_evidence="traced"
        )
        return replace(trial, outcome=replace(trial.outcome, figures=figures, trainer="trace"))

    page = sweep_page(result_of([traced(TRIALS[0]), traced(TRIALS[3])]))
    [only] = page.sections["Predicted against measured"]
    assert only.figure["layout"]["yaxis"]["title"]["text"] == "traced peak, MiB"
    assert chart(page, "Peak memory")[1]["winner"] == [(512, 80)]
    assert "its memory traced" in Dom(page.html()).text


def test_a_choice_is_measured_by_the_trial_that_differs_in_it_alone_and_otherwise_predicted():
    result = result_of()
    found = {(effect.setting, effect.other): effect for effect in effects(result)}
    alone = found["zero", "3"]
    assert (alone.speed_gain, alone.peak_gain, alone.evidence, alone.trial) == (
        -0.5,
        -0.25,
        "measured",
        2,
    )
    estimated, recipes = found["zero", "1"], [Recipe(micro_batch=4), Recipe(micro_batch=4, zero=1)]
    now_s, then_s = (
        prediction.step_time_s for prediction in predict(result.problem, recipes).values()
    )
    assert (estimated.evidence, estimated.trial, estimated.fastest_with_it) == (
        "predicted",
        None,
        (4, 1, "from single runs"),
    )
    assert estimated.speed_gain == pytest.approx(now_s / then_s - 1)


def test_a_difference_has_its_interval_or_is_noise_or_is_from_a_single_run():
    runs = {1: [3.0], 2: [0.9, 1.02, 0.99], 4: [1.01, 0.98, 1.01], 8: [1.1, 1.5, 1.51]}
    page = Dom(sweep_page(repeated_result(runs, "cluster=cpu")).html())
    rows = {row[2]: (row[4], row[6]) for row in page.rows if row[0] == "micro_batch"}
    assert rows["1"] == ("from a single run", "measured, trial 0")
    assert rows["2"] == ("within the noise", "trial 1")
    assert re.fullmatch(r"-\d+\.\d% to -\d+\.\d%", rows["8"][0])


def test_a_speedup_that_the_repeats_cannot_tell_from_none_is_not_called_measured():
    runs = {1: [1.0, 1.1, 0.95, 1.1, 0.96], 2: [1.0, 0.95, 1.05, 0.95, 1.05]}
    page = sweep_page(repeated_result(runs))
    [tile] = (tile for tile in page.tiles if tile.name == "over the baseline")
    assert re.fullmatch(r"0\.\d\d-1\.\d\d, within the noise", tile.detail)
    assert "Why" not in Dom(page.html()).texts


def test_a_recipe_that_ran_out_of_memory_is_not_recommended():
    words = "model=gpt2 cluster=h100 cluster.devices=2 job.global_batch=16 search.repeats=0"
    trials = [make_trial(0, timed(1, 50), precision="bf16")]
    assert "a larger one fits" in sweep_page(result_of(trials, words)).html()
    trials.append(make_trial(1, Outcome(status="oom"), precision="bf16", micro_batch=4))
    texts = Dom(sweep_page(result_of(trials, words)).html()).texts
    assert not [text for text in texts if "a larger one fits" in text]
    assert "oom, trial 1" in texts


def test_a_choices_peak_has_its_own_evidence():
    def without_logged_peak(trial):
        figures = replace(trial.outcome.figures, memory_evidence="predicted")
        return replace(trial, outcome=replace(trial.outcome, figures=figures))

    unlogged = [without_logged_peak(TRIALS[0]), without_logged_peak(TRIALS[3])]
    assert [effect.evidence for effect in effects(result_of(unlogged))] == ["measured/predicted"]


def test_a_sweep_that_is_a_test_has_no_winner_anywhere():
    texts = Dom(sweep_page(result_of(words=f"{WORDS} search.must_pass=true")).html()).texts
    assert {"Failed", "5 of 6 trials finished"} <= {*texts}
    assert "winner" not in texts


def test_a_winner_by_memory_is_said_to_be_one():
    result = result_of(words=f"{WORDS} search.objective=memory baseline.micro_batch=4")
    assert {"Objective", "0.25x", "the speed of your recipe"} <= {
        *Dom(sweep_page(result).html()).texts
    }


def test_the_prior_is_not_credited_with_a_lead_that_it_did_not_expect():
    assert "saves" in why_it_wins(result_of())
    surprise = [TRIALS[0], make_trial(1, timed(1, 40), recompute="full")]
    assert "does not explain" in why_it_wins(result_of(surprise))


def test_the_gate_is_shown_and_a_lossy_choice_without_one_is_said_to_be_unchecked():
    lossy = make_trial(1, timed(1, 40), optimizer="muon")
    assert (
        "nothing checked what optimizer=muon does"
        in Dom(sweep_page(result_of([TRIALS[0], lossy])).html()).text
    )
    gate = GateResult(
        settings=GateSettings(),
        stand_in=None,
        tokens_per_step=512,
        losses=(7, 6.5, 5, 5),
        reference_losses=((7, 6, 4, 4), (7, 6, 4.1, 4.1), (7, 6, 3.9, 3.9)),
        probes=(Probe(step=1, angle_degrees=1, noise_to_signal=0.01, clipped_share=0),),
    )
    rejected = replace(lossy, gate=gate, outcome=Outcome(status="rejected", message=gate.reason))
    page = Dom(sweep_page(result_of([TRIALS[0], rejected])).html())
    [row] = (row for row in page.rows if "5.0000" in row)
    assert (row[2], row[-1]) == ("+1.0000", gate.verdict)


def test_a_sweep_without_a_winner_still_says_what_happened():
    page = Dom(sweep_page(result_of([TRIALS[1]])).html())
    assert {"No winner", "Rank 1 is over its limit."} <= {*page.texts}
    assert "Launch it" not in page.texts


def test_a_stand_ins_page_has_the_launch_of_its_framework_and_says_that_it_did_not_run():
    words = "model=llama3-8b cluster=h100 cluster.devices=8 framework=megatron"
    recipe = plan([request_of(words)]).answers[0].recipe
    text = Dom(sweep_page(result_of([replace(TRIALS[0], recipe=recipe)], words)).html()).text
    assert f"--micro-batch-size {recipe.micro_batch}" in text
    assert "the built-in trainer stood in" in text
    assert "autotune train" not in text


def test_a_plans_front_reaches_far_beyond_the_recipes_that_it_lists():
    words = "model=llama3-8b cluster=h100 cluster.devices=8 framework=megatron plan.top=2"
    planned = plan([request_of(words)], with_front=True)
    _, traces = chart(plan_page(planned, words.split()), "Throughput against memory")
    peaks, speeds = zip(*traces["Pareto front"], strict=True)
    assert (peaks, speeds) == (tuple(sorted(peaks)), tuple(sorted(speeds)))
    assert peaks[0] < 0.7 * traces["best"][0][0]


def test_only_an_earlier_report_is_overwritten(tmp_path):
    page, path = sweep_page(result_of()), tmp_path / "report.html"
    page.write(path)
    replace(page, headline="Later").write(path)
    assert "Later" in Dom(path.read_text()).texts
    path.write_text("<h1>Mine</h1>")
    with pytest.raises(BadInput, match="would be overwritten"):
        page.write(path)
    assert path.read_text() == "<h1>Mine</h1>"


@pytest.fixture
def with_markup():
    """Return a page with markup in the model's name, the folder, a switch, a command and errors."""
    request = request_of(f"{WORDS} trainer.command=true")
    model = replace(request.problem.model, name=MARKUP)
    request = replace(
        request, problem=replace(request.problem, model=model), extra_axes={"mode": (MARKUP,)}
    )
    launched = Launched(command=MARKUP, log=MARKUP)
    trials = [
        replace(
            trial,
            recipe=replace(trial.recipe, extra=(("mode", MARKUP),)),
            outcome=replace(trial.outcome, launched=launched, message=MARKUP, device_name=MARKUP),
        )
        for trial in TRIALS
    ]
    return sweep_page(make_result(request, Path(MARKUP), trials)).html()


def test_the_users_text_stays_text(with_markup):
    page = Dom(with_markup)
    assert not {"img", "a"} & {tag for tag, _ in page.tags}
    assert MARKUP in page.texts
    traces = [trace for figure in page.data for trace in json.loads(figure)["data"]]
    labels = [text for trace in traces for text in trace.get("hovertext", ())]
    assert labels
    assert all("&lt;img" in label and "<" not in label.replace("<br>", "") for label in labels)


@pytest.mark.heavy
def test_a_browser_draws_every_chart_offline_and_sorts_by_value(with_markup, tmp_path):
    clicks = """<script>
    const table = [...document.querySelectorAll("table")].at(-1), orders = [];
    for (const name of ["step", "step", "trial", "status"]) {
      [...table.querySelectorAll("button")].find((button) => button.textContent === name).click();
      orders.push([...table.tBodies[0].rows].map((row) => +row.cells[0].textContent));
    }
    document.title = JSON.stringify(orders);
    </script>"""
    (tmp_path / "report.html").write_text(with_markup + clicks)
    page, console = opened((tmp_path / "report.html").as_uri())
    assert console == []
    assert sum("js-plotly-plot" in attributes.get("class", "") for _, attributes in page.tags) == 6
    assert {"Pareto front", "limit", "as predicted"} <= {*page.texts}
    assert not {"img", "a"} & {tag for tag, _ in page.tags}
    assert json.loads(page.texts[0]) == [
        [0, 10, 2, 3, 4, 1],
        [4, 3, 2, 10, 0, 1],
        [10, 4, 3, 2, 1, 0],
        [10, 4, 3, 2, 0, 1],
    ]
