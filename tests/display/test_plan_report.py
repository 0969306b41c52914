"""A plan's report answers its question, and its charts agree with the plan."""

import json
import shlex
from functools import cache
from itertools import combinations

import pytest

from autotune.display.report.charts import BLUE, GREEN
from autotune.display.report.page import Chart, Commands, Table
from autotune.display.report.plan import plan_page
from autotune.display.report.sections import figure_cell
from autotune.display.report.write import write_report
from autotune.inputs.commands.request import load_plan_requests
from autotune.planning.memory_curves import length_of, memory_curves
from autotune.planning.plan import plan
from autotune.planning.scaling import with_neighbours
from autotune.priors.uncertainty import SAFE
from autotune.schema.units import GIB, rounded
from support.browser import Dom, opened

TRL = "model=llama3-8b framework=trl"
ONE_GPU = f"{TRL} cluster=rtx4090 job.adapter=qlora job.global_batch=8"
MARKUP = '<a href="//example.invalid">x</a> & "y"'


def plan_of(words, command=None):
    return plan(load_plan_requests(shlex.split(words), command, None), with_front=True)


cached_plan = cache(plan_of)


def page_of(words):
    return plan_page(plan_of(words), shlex.split(words))


def blocks_of(page, kind):
    blocks = [block for section in page.sections.values() for block in section]
    return [block for block in blocks if isinstance(block, kind)]


def chart_of(page, title):
    [chart] = (chart for chart in blocks_of(page, Chart) if chart.title == title)
    return chart


def points_of(chart, name):
    traces = [trace for trace in chart.figure["data"] if trace["name"] == name]
    return dict(point for trace in traces for point in zip(trace["x"], trace["y"], strict=True))


def curves_of(planned):
    return memory_curves(planned, planned.clusters)


@pytest.fixture
def offers(tmp_path):
    path = tmp_path / "offers.csv"
    name = MARKUP.replace('"', '""')
    path.write_text(
        f'device,price per hour,provider\nh100,2,"{name}"\nh100,2.02,b\na100-80gb,0.5,c\nl40s,3,d\n'
    )
    return f"{TRL} job.adapter=lora job.tokens=1e8 plan.prices={path}"


def test_a_curve_has_the_plans_own_peak_and_its_limit_and_length_are_marked():
    planned = cached_plan(ONE_GPU)
    best, [entry] = planned.answers[0], planned.clusters
    chart = chart_of(plan_page(planned, ONE_GPU.split()), "Memory against context length")
    peaks = points_of(chart, chart.figure["data"][0]["name"])
    assert peaks[4096] == best.prediction.peak_bytes / GIB
    assert peaks[1024] < peaks[2048] < peaks[4096]
    limit, length = chart.figure["layout"]["shapes"]
    assert (limit["y0"], length["x0"]) == (entry.cluster.memory_bytes / GIB, 4096)


def test_the_curves_end_where_the_longest_context_does():
    asked = plan_of(f"{ONE_GPU} job.seq_len=max")
    [answer] = asked.largest
    best, *steps = curves_of(cached_plan(ONE_GPU))
    assert [curve.longest for curve in steps] == [step.reach.size for step in answer.steps]
    assert best.last_safe.prediction.fit_probability >= SAFE
    beyond = next(point for point in best.points if length_of(point) > best.longest)
    assert beyond.prediction.fit_probability < SAFE
    assert length_of(beyond) - best.longest <= 256

    page = plan_page(asked, ONE_GPU.split())
    assert page.headline == f"{answer.value:,} tokens"
    assert curves_of(asked)[0].longest == answer.value
    assert next(title for title, blocks in page.sections.items() if blocks) == "The longest context"


def test_a_history_corrects_the_whole_curve(tmp_path):
    words = "model=gpt2 cluster=h100 cluster.devices=1 job.global_batch=8 job.seq_len=512 "
    words += "recipe.micro_batch=8 recipe.recompute=none recipe.zero=0"
    plain = plan_of(words)
    table = tmp_path / "runs.csv"
    peak_gib = 1.5 * plain.answers[0].prediction.peak_bytes / GIB
    table.write_text(
        "layers,hidden,heads,ffn_hidden,vocab,gated_mlp,framework,device,devices,seq_len,"
        "global_batch,micro_batch,precision,step_time_s,peak_reserved_gib\n"
        f"12,768,12,3072,50257,false,native,h100,1,512,8,8,bf16,0.03,{peak_gib}\n"
    )
    corrected = plan_of(f"{words} search.history={table}")
    before, after = (
        {length_of(point): point.prediction.peak_bytes for point in curves_of(one)[0].points}
        for one in (plain, corrected)
    )
    assert after[512] == corrected.answers[0].prediction.peak_bytes
    assert all(after[length] > 1.05 * before[length] for length in (256, 512, 1024))
    assert max(after) == 1024  # These are all the positions that GPT-2 has.


def test_compared_jobs_get_a_bar_and_a_curve_each_and_their_table_once():
    words = f"{TRL} cluster=rtx4090 job.adapter=lora,qlora job.seq_len=1024"
    planned = plan_of(words)
    page = plan_page(planned, words.split())
    bars = chart_of(page, "Speed, side by side").figure["data"][0]
    assert bars["x"] == [answer.tokens_per_s for answer in planned.answers]
    traces = chart_of(page, "Memory against context length").figure["data"]
    names = [trace["name"].partition(":")[0] for trace in traces if trace["showlegend"]]
    assert sorted(names) == ["LoRA", "QLoRA"]
    assert len(blocks_of(page, Table)) == 1
    assert blocks_of(page, Commands)[0].commands[0][1].startswith("autotune plan ")


def test_the_headline_and_the_green_bar_are_the_verdicts_job_and_not_the_fastest():
    words = f"{TRL} cluster=h100 cluster.devices=1 job.adapter=dora,qlora job.seq_len=16384"
    planned = plan_of(words)
    page = plan_page(planned, words.split())
    assert planned.answers[0].problem.job.adapter == "qlora"
    assert page.headline == "DoRA"
    bars = chart_of(page, "Speed, side by side").figure["data"][0]
    assert bars["marker"]["color"] == [BLUE, GREEN]


def test_a_short_job_has_its_time_in_seconds():
    planned = plan_of(f"{ONE_GPU} job.tokens=100000")
    page = plan_page(planned, [])
    seconds = f"{rounded(86_400 * planned.answers[0].days)} s"
    assert (page.tiles[-1].figure, page.tiles[-1].name) == (seconds, "for 100,000 tokens")
    table = blocks_of(page, Table)[0]
    assert table.rows[0].cells[table.headers.index("time")].text == seconds


def test_a_what_if_draws_the_speed_against_its_figure_and_marks_what_does_not_fit():
    words = f"{TRL} cluster=h100 cluster.devices=1 job.adapter=lora cluster.memory=2GiB,40GiB,80GiB"
    planned = plan_of(words)
    chart = chart_of(plan_page(planned, words.split()), "Speed against cluster.memory")
    fitting = planned.clusters[1:]
    assert points_of(chart, fitting[0].cluster.label) == {
        entry.cluster.memory_bytes: entry.ranked[0].tokens_per_s for entry in fitting
    }
    assert points_of(chart, "no recipe") == {2 * GIB: 0}
    assert chart.figure["layout"]["xaxis"]["ticktext"] == ["2GiB", "40GiB", "80GiB"]


def test_each_kind_of_cluster_scales_against_its_own_linear_line():
    words = f"{TRL} job.adapter=lora cluster=h100,a100-80gb cluster.devices=2,8"
    planned = plan_of(words)
    chart = chart_of(plan_page(planned, words.split()), "Scaling against devices")
    linear, line, _, _ = chart.figure["data"]
    speeds = [entry.ranked[0].tokens_per_s for entry in planned.clusters[:2]]
    assert (line["x"], line["y"]) == ([2, 8], speeds)
    assert linear["y"] == pytest.approx([speeds[0], 4 * speeds[0]])
    assert min(line["error_y"]["array"]) > 0


def test_one_clusters_neighbours_are_what_a_plan_on_them_gives():
    one, two, four = with_neighbours(cached_plan(ONE_GPU).clusters[0])
    assert [entry.cluster.devices for entry in (one, two, four)] == [1, 2, 4]
    assert two.ranked[0] == plan_of(f"{ONE_GPU} cluster.devices=2").answers[0]


def test_the_cheapest_offer_leads_and_the_unbeaten_stand_out(offers):
    planned = plan_of(offers)
    page = plan_page(planned, shlex.split(offers))
    quotes = {quote.offer.name: quote for quote in planned.offers.quotes}
    assert page.headline == quotes["c"].entry.cluster.label
    assert page.tiles[0].figure == f"{quotes['c'].cost:.2f}"
    chart = chart_of(page, "Cost against hours")
    unbeaten = {quotes[name].hours: quotes[name].cost for name in ("c", MARKUP)}
    assert points_of(chart, "nothing beats it on both") == unbeaten
    assert len(points_of(chart, "beaten on both")) == 2
    assert chart.figure["data"][0]["y"] == list(quotes["c"].cost_interval)

    labels = chart.figure["layout"]["annotations"]
    assert len(labels) == 4
    for one, other in combinations(labels, 2):
        if one["x"] == other["x"]:  # The same device at almost the same price.
            assert (one["xanchor"], one["yanchor"]) != (other["xanchor"], other["yanchor"])

    dom = Dom(page.html())
    assert "a" not in {tag for tag, _ in dom.tags}
    assert not [figure for figure in dom.data if "<a" in json.dumps(json.loads(figure))]


def test_clusters_with_their_own_price_are_drawn_by_the_billion_tokens():
    words = f"{TRL} job.adapter=lora cluster=h100,a100-80gb cluster.price_per_device_hour=2"
    planned = plan_of(words)
    chart = chart_of(plan_page(planned, words.split()), "Cost against hours")
    [cost] = points_of(chart, "nothing beats it on both").values()
    assert cost == pytest.approx(planned.cheapest.winner.cost_per_billion_tokens)


@pytest.mark.heavy
def test_a_datasets_bars_part_at_the_maximum_length(tmp_path):
    path = tmp_path / "data.jsonl"
    rows = [{"input_ids": [1] * length} for length in (10, 100, 256, 257, 5000)]
    path.write_text("\n".join(map(json.dumps, rows)))
    page = page_of(f"model=gpt2 cluster=h100 cluster.devices=1 job.dataset={path} job.seq_len=256")
    whole, cut = chart_of(page, "The lengths of the examples").figure["data"]
    assert (sum(whole["y"]), sum(cut["y"])) == pytest.approx((0.6, 0.4))
    assert (cut["name"], min(cut["x"])) == ("cut at 256: 40%", 256)


def test_the_report_of_a_command_has_its_edits_and_its_own_curve(tmp_path):
    config = tmp_path / "sft.yaml"
    config.write_text(
        "model_name_or_path: none\nuse_peft: true\nbf16: true\nmax_length: 1024\n"
        "per_device_train_batch_size: 1\ngradient_accumulation_steps: 8\n"
    )
    words = ["model=llama3-8b", "cluster=h100", "cluster.devices=1", f"out={tmp_path}"]
    command = ["trl", "sft", "--config", str(config)]
    page = Dom(write_report(words, command=command).read_text())
    assert any(text.startswith("per_device_train_batch_size: 1 -> ") for text in page.texts)
    assert f"autotune sweep -- {shlex.join(command)}" in page.texts
    assert "your command" in [row[0] for row in page.rows]
    assert "mb1" not in page.text


@pytest.mark.parametrize(
    "texts", [("900.0 MiB", "1.50 GiB"), ("950.0 ms", "1.2 s"), ("$9", "$1,200")]
)
def test_cells_sort_by_their_value_in_any_unit(texts):
    smaller, larger = map(figure_cell, texts)
    assert smaller.order < larger.order


@pytest.mark.heavy
def test_a_browser_draws_a_plans_charts_and_shows_an_offers_name_as_text(offers, tmp_path):
    page, console = opened(write_report([*shlex.split(offers), f"out={tmp_path}"]).as_uri())
    assert console == []
    assert sum("js-plotly-plot" in attributes.get("class", "") for _, attributes in page.tags) == 4
    assert "a" not in {tag for tag, _ in page.tags}
    assert any(text.endswith("…") and '<a href="//' in text for text in page.texts)
