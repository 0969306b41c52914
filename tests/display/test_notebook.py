"""A result shows itself as a table in a notebook, and gives a DataFrame."""

import html
import math
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import autotune
from autotune.display.report.write import stored_result

STORED = Path(__file__).parents[1] / "stored" / "format1"
CRASH = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 79.10 GiB of which 1.10 GiB is free. Including non-PyTorch memory, this process "
    "has 78.00 GiB memory in use. Of the allocated memory 77.00 GiB is allocated by PyTorch, and "
    "300.00 MiB is reserved by PyTorch but unallocated.\n"
)
MARKUP = "<b>mine</b>&"
GPT2 = "model=gpt2", "cluster=h100", "cluster.devices=1"


def body_rows(result):
    """Return the text of each cell of the result's first table."""
    body = result._repr_html_().partition("<tbody>")[2].partition("</tbody>")[0]
    return [
        [html.unescape(cell) for cell in re.findall(r"<td[^>]*>(.*?)</td>", row)]
        for row in body.strip().splitlines()
    ]


@pytest.fixture(scope="module")
def plan():
    return autotune.plan(
        *GPT2,
        {"model.name": MARKUP, "job.tokens": 1e10, "cluster.price_per_device_hour": 2},
        framework="trl",
    )


def test_a_plans_frame_has_a_row_of_numbers_for_each_answer(plan):
    frame = plan.to_dataframe()
    assert list(frame["recipe.micro_batch"]) == [
        answer.recipe.micro_batch for answer in plan.answers
    ]
    best, row = plan.answers[0], frame.iloc[0]
    assert row["peak_gib"] == best.prediction.peak_bytes / 2**30
    assert row["low_tokens_per_s_per_device"] < row["tokens_per_s_per_device"]
    assert row["hours"] == pytest.approx(1e10 / best.tokens_per_s / 3600, rel=0.05)
    assert row["cost"] == pytest.approx(2 * row["hours"])
    assert set(frame["time_evidence"]) == {"predicted"}


def test_a_plans_table_is_escaped_and_in_the_frameworks_words(plan):
    page, rows = plan._repr_html_(), body_rows(plan)
    assert MARKUP not in page
    assert html.escape(MARKUP) in page
    assert "Every figure is predicted" in page
    assert len(rows) == len(plan.answers)
    assert f"per_device_train_batch_size={plan.answers[0].recipe.micro_batch}" in rows[0][-1]
    [hours] = [cell.partition(" h (")[0] for cell in rows[0] if " h (" in cell]
    assert float(hours) == pytest.approx(24 * plan.answers[0].days, rel=0.01)
    assert len(repr(plan)) < 400


def test_compared_settings_are_columns_and_an_unknown_figure_is_nan():
    compared = autotune.plan(*GPT2, "job.adapter=lora", {"job.lora_rank": [8, 64]})
    frame = compared.to_dataframe()
    ranks = [answer.problem.job.lora_rank for answer in compared.answers]
    assert list(frame["job.lora_rank"]) == ranks
    assert sorted(ranks) == [8, 64]
    assert frame["cost"].dtype == float
    assert frame["cost"].isna().all()


def test_a_compared_size_is_a_number_with_its_unit_and_may_be_hypothetical():
    frame = autotune.plan(*GPT2, {"cluster.memory": ["20GiB", "40GiB"]}).to_dataframe()
    assert sorted(frame["cluster.memory_gib"]) == [20, 40]
    assert frame["hypothetical"].all()


def test_an_entry_with_no_recipe_comes_last_with_its_reason():
    frame = autotune.plan(
        *GPT2,
        {"cluster.memory": ["1GiB", "40GiB"]},
        "memory=none",
        "recipe.offload=none",
        "recipe.micro_batch=8",
    ).to_dataframe()
    assert list(frame["cluster.memory_gib"]) == [40, 1]
    assert list(frame["problem"].fillna("")) == ["", "nothing fits"]
    assert list(frame["peak_gib"].isna()) == [False, True]


@pytest.mark.parametrize("tokens", [None, 2e10])
def test_the_offers_frame_has_the_order_costs_and_hours_of_their_table(here, tokens):
    (here / "my offers.csv").write_text("gpu,price\nH100,9\nabacus,1\nRTX 4090,0.4\n")
    settings = {"plan.prices": here / "my offers.csv", "job.tokens": tokens}
    plan = autotune.plan(settings, model="gpt2", framework="trl")
    frame = plan.to_dataframe()
    assert list(frame["line"]) == [4, 2, 3]
    assert "abacus" in frame["problem"][2]
    assert "the cheapest is gpt2 on 1 x rtx4090" in repr(plan)
    for row, cells in zip(frame[:2].itertuples(), body_rows(plan), strict=True):
        assert row.hours == pytest.approx((tokens or 1e9) / row.tokens_per_s / 3600, rel=0.05)
        assert row.cost == pytest.approx(row.price_per_hour * row.hours)
        cost, hours = (float(cell.split()[0].replace(",", "")) for cell in cells if "-" in cell)
        assert (cost, hours) == pytest.approx((row.cost, row.hours), rel=0.01)


def test_a_sweep_has_a_row_for_each_trial_and_names_its_winner(here):
    folder = shutil.copytree(STORED, here / "old")
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.executescript((STORED / "study.sql").read_text())
    result = stored_result(folder)
    assert isinstance(result, autotune.SweepResult)
    frame = result.to_dataframe().set_index("trial")
    assert list(frame.index) == [0, 1, 2]
    winner = frame.loc[result.best.number]
    assert (winner["place"], winner["time_evidence"]) == ("winner", "measured")
    assert winner["step_time_s"] == result.best.outcome.figures.step_time_s
    assert winner["predicted_step_time_s"] == result.best.prediction.step_time_s
    [shown] = [row for row in body_rows(result) if row[0] == str(result.best.number)]
    assert "measured" in shown
    assert "winner" in shown[-2]
    assert len(repr(result)) < 400


def test_a_predicted_table_keeps_its_own_columns_and_its_bad_rows(here):
    (here / "runs.csv").write_text(
        "layers,hidden,heads,ffn_hidden,vocab,device,devices,seq_len,global_batch,remark\n"
        f"12,768,12,3072,50304,h100,1,1024,8,{MARKUP}\n"
        "12,768,12,3072,50304,abacus,1,1024,8,\n"
    )
    predicted = autotune.predict("runs.csv")
    frame = predicted.to_dataframe()
    speed, unknown = frame["predicted_tokens_per_s_per_device"]
    assert speed == predicted.rows[0].tokens_per_s_per_device
    assert math.isnan(unknown)
    assert "abacus" in frame["problem"][1]
    assert (list(frame["seq_len"]), frame["remark"][0]) == ([1024, 1024], MARKUP)
    assert MARKUP not in predicted._repr_html_()


def test_an_explanation_lists_its_parts_and_ends_in_the_fix_for_a_crash(here):
    (here / "crash.log").write_text(CRASH)
    batch = {"job.global_batch": 256, "recipe.micro_batch": 256}
    explanation = autotune.explain(*GPT2, batch, log=here / "crash.log")
    frame = explanation.to_dataframe().set_index(["of", "part"])
    step_time_s = explanation.estimate.prediction.step_time_s
    assert frame["predicted_s"].sum() == pytest.approx(step_time_s)
    weights_bytes = explanation.account.fullest.memory_bytes["weights"]
    assert frame.loc[("memory", "weights"), "predicted_gib"] == weights_bytes / 2**30
    assert "micro_batch" in explanation._repr_html_().partition("<b>Fix:</b>")[2]


def test_a_long_table_says_what_it_leaves_out():
    listing = autotune.presets()
    assert len(body_rows(listing)) == 60
    assert f"first 60 of {len(listing.to_dataframe())} rows" in listing._repr_html_()
