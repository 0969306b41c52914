"""What `plan`, `explain` and `shape` print."""

import json
import re
import shlex

import pytest

from autotune.cli.main import main

JOB = "model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 job.global_batch=128"
ENTRY_KEYS = {
    "recipe",
    "tokens_per_s_per_device",
    "step_time_s",
    "peak_gib",
    "time_evidence",
    "memory_evidence",
}


@pytest.fixture
def output(capsys):
    def run(words):
        assert main(words.split() if isinstance(words, str) else words) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("framework", ["native", "megatron", "torchtitan"])
def test_the_command_to_type_next_explains_the_fastest_recipe(output, framework):
    words = f"plan {JOB} framework={framework} recipe.tp=4,8"
    best = json.loads(output(f"{words} --json"))["ranked"][0]
    _, *next_words = shlex.split(output(words).partition("Next:")[2])
    explanation = json.loads(output([*next_words, "--json"]))
    assert best.keys() >= ENTRY_KEYS | {"fit_probability"}
    assert explanation.keys() >= ENTRY_KEYS | {
        "parameters",
        "fit_probability",
        "mfu",
        "memory_gib",
        "time_s",
        "findings",
    }
    assert explanation["recipe"] == best["recipe"]
    assert sum(explanation["time_s"].values()) == pytest.approx(best["step_time_s"])
    assert sum(explanation["memory_gib"].values()) == pytest.approx(best["peak_gib"])


def test_a_comparison_has_a_row_for_each_cluster_and_flags_what_is_uncertain(output):
    text = output(
        "plan model=mixtral-8x7b cluster=h100,mi300x cluster.devices=8,16 "
        "job.tokens=1e11 parallelism=data recipe.ep=8"
    )
    rows = {match[1]: match[0] for match in re.finditer(r"^(\d+ x \w+) .*", text, re.MULTILINE)}
    assert {name: "*" in row for name, row in rows.items()} == {
        f"{devices} x {device}": device == "mi300x"
        for devices in (8, 16)
        for device in ("h100", "mi300x")
    }
    assert "experts on mi300x" in text
    assert re.search(r"days +kWh", text)


def test_a_lossy_winner_gets_a_caution(output):
    words = "plan model=llama3-8b cluster=h100 framework=megatron parallelism=data"
    assert "what is learned changes with precision=fp8" in output(f"{words} precision=fp8")
    assert "Caution" not in output(words)


def test_a_size_that_one_cluster_cannot_have_is_left_out_of_the_comparison(capsys):
    words = "plan model=gpt2 cluster=h100,gb200 cluster.devices=12,16 job.global_batch=48 --json"
    assert main(words.split()) == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)["ranked"]) == 3
    assert "Left out: 12 x h100. cluster.devices=12 must fill whole nodes" in err


def test_explain_draws_bars_in_proportion(output):
    text = output("explain model=gpt3-2.7b cluster=a100-80gb recipe.pp=2 recipe.zero=1")
    bars = re.findall(r"^  (\w+) .* (\d+)%(?:  (█*))?", text, re.MULTILINE)
    assert {"weights", "activations", "matmul", "bubble"} <= {name for name, _, _ in bars}
    assert all(abs(len(bar) - 0.4 * int(share)) <= 1.2 for _, share, bar in bars)
    for words in ("speed of light", "pad to 50304"):
        assert words in text
    assert re.search(r"^ +1 +a100-80gb +15 +0 +1 +[\d.]+ GiB +80.00 GiB +[\d.]+ ms$", text, re.M)


def test_shape_prints_overrides_that_give_its_fastest_shape(output):
    words = "shape model=gpt3-2.7b cluster=a100-80gb parallelism=data"
    fastest = json.loads(output(f"{words} --json"))["shapes"][0]
    overrides = " ".join(re.findall(r"model\.\w+=\d+", output(words)))
    explanation = json.loads(output(f"explain model=gpt3-2.7b cluster=h100 {overrides} --json"))
    assert explanation["parameters"] == fastest["parameters"]
