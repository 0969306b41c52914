"""A plan ranks a plug-in's technique with other recipes only if their speeds compare."""

import json
import re
from pathlib import Path

import pytest

import autotune
from autotune.planning.goodput import checkpoint_bytes
from support.commands import in_process
from support.toy_techniques import write_toys

EXAMPLES = Path(__file__).parents[2] / "examples" / "techniques"
JOB = ["model=llama3.2-1b", "cluster.devices=1", "job.seq_len=1024", "job.global_batch=4"]


@pytest.fixture
def run(here):
    config_dir = write_toys(here)

    def run(command, words, **options):
        return in_process(command, *JOB, "cluster=h100", *words.split(), *config_dir, **options)

    return run


def one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize(("name", "lossy"), [("rough", ["technique=rough"]), ("exact", [])])
def test_a_technique_that_compares_wins_and_is_named_if_it_is_lossy(run, name, lossy):
    words = f"recipe.technique=null,{name}"
    ranked = json.loads(run("plan", f"{words} --json").stdout)["ranked"]
    assert (ranked[0]["recipe"]["technique"], ranked[0]["lossy_choices"]) == (name, lossy)
    text = run("plan", words).stdout
    assert (f"what is learned changes with technique={name}" in text) == bool(lossy)
    next_command = text.splitlines()[-1]
    assert f"recipe.technique={name} " in next_command
    assert "--config-dir" in next_command


@pytest.mark.parametrize(
    ("name", "key", "caveat"),
    [
        ("dawdle", "needs_more_steps", "Steps: dawdle needs far more steps"),
        ("pretend", "emulated", "Emulated: pretend: real numerics"),
    ],
)
@pytest.mark.heavy
def test_one_that_is_set_apart_is_ranked_only_alone(run, name, key, caveat):
    beside = run("plan", f"recipe.technique=null,{name} --json")
    assert {entry["recipe"]["technique"] for entry in json.loads(beside.stdout)["ranked"]} == {None}
    assert f"Plan it alone, with recipe.technique={name}." in beside.stderr
    alone = json.loads(run("plan", f"recipe.technique={name} --json").stdout)["ranked"]
    assert len(alone) > 1
    assert all(entry[key] and entry["peak_gib"] > 0 for entry in alone)
    for command in ("plan", "explain"):
        assert caveat in one_line(run(command, f"recipe.technique={name}").stdout)


def test_a_cluster_that_emulates_it_is_not_ranked_with_one_that_does_not(here):
    words = [*JOB, "cluster=h100,b200", "recipe.technique=picky", "--json", *write_toys(here)]
    plan = json.loads(in_process("plan", *words).stdout)
    assert [entry["cluster"]["device"] for entry in plan["ranked"]] == ["h100"]
    assert "picky is emulated on this cluster" in plan["clusters"][1]["problem"]


@pytest.mark.heavy
def test_where_nothing_fits_no_advice_breaks_what_the_technique_needs(run):
    words = "recipe.technique=narrow,dawdle cluster.memory=14GiB"
    error = run("plan", words, status=3).stderr
    advice = [line for line in error.splitlines() if line.startswith("  ")]
    assert advice
    for forbidden in ("optimizer", "offload", "master_weights", "technique"):
        assert not [line for line in advice if f"recipe.{forbidden}" in line]
    assert "Plan it alone, with recipe.technique=dawdle." in error


def test_no_lossy_choice_is_offered_that_the_technique_forbids(run):
    def offered(name):
        [cluster] = json.loads(run("plan", f"recipe.technique={name} --json").stdout)["clusters"]
        return {choice["setting"]: choice["recipe"]["technique"] for choice in cluster["lossy"]}

    assert set(offered("exact").values()) == {"exact"}
    assert offered("narrow") == {}


def test_the_memory_of_a_technique_that_is_left_out_is_still_given(run):
    alone = json.loads(run("plan", "recipe.technique=dawdle recipe.micro_batch=1 --json").stdout)
    most_gib = min(entry["peak_gib"] for entry in alone["ranked"])
    notes = run("plan", "recipe.technique=null,dawdle").stderr
    [least_gib] = re.findall(r"Alone, dawdle is predicted to peak as low as ([\d.]+) GiB", notes)
    assert 0 < float(least_gib) <= round(most_gib, 2)


@pytest.mark.heavy
def test_where_only_zeroth_order_fits_the_error_says_so():
    words = "model=llama3.2-1b cluster=rtx4090 cluster.devices=1 cluster.memory=6GiB"
    words += " recipe.technique=null,zeroth_order recipe.micro_batch=1 recipe.offload=none"
    error = in_process("plan", *words.split(), "--config-dir", str(EXAMPLES), status=3).stderr
    assert re.search(r"Alone, zeroth_order is predicted to peak .* mb1 .*: fits\.", error)


@pytest.mark.heavy
def test_the_largest_size_is_not_that_of_a_technique_that_is_left_out(run):
    def largest(techniques):
        words = f"recipe.technique={techniques} recipe.micro_batch=max --json"
        return run("plan", words)

    beside = largest("null,dawdle")
    assert json.loads(beside.stdout)["largest"] == json.loads(largest("null").stdout)["largest"]
    assert beside.stderr.count("Left out") == 1


@pytest.mark.parametrize(
    ("name", "remark"), [("dawdle", "(needs far more steps)"), ("pretend", "(as emulated)")]
)
def test_a_time_that_does_not_compare_is_marked_where_it_stands(run, name, remark):
    text = one_line(run("explain", f"recipe.technique={name} job.tokens=1e9").stdout)
    assert f"rated power {remark}" in text
    assert re.search(rf"MFU [\d.]+% {re.escape(remark)}", text)
    assert ("The times are the emulation's" in text) == (name == "pretend")


def test_a_checkpoint_of_zeroth_order_is_its_16_bit_weights():
    plan = autotune.plan(*JOB, "cluster=h100", "recipe.technique=zeroth_order", config_dir=EXAMPLES)
    best = plan.answers[0]
    size_bytes = checkpoint_bytes(best.problem, best.recipe)
    assert size_bytes == pytest.approx(2 * best.problem.model.parameters, rel=0.001)
    assert plan.to_dataframe()["needs_more_steps"].all()
