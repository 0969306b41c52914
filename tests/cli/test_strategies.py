"""Sweeps that are short of memory, or that fine-tune, with the real trainer."""

import json

import pytest

from support.commands import in_process

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("fake_ray")]

TINY = ["model=tiny", "cluster=cpu", "model.layers=6", "job.global_batch=4", "trainer.steps=4"]
SHORT = ["search.trials=2", "search.repeats=0", "--json"]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_quarter_of_the_default_peak_is_enough_to_train(here, devices):
    words = [*TINY, f"cluster.devices={devices}"]
    default = json.loads(in_process("train", *words, "--json").stdout)
    limit_bytes = int(default["peak_gib"] * 2**30 / 4)
    result = json.loads(
        in_process(
            "sweep", *words, *SHORT, f"cluster.memory={limit_bytes}B", "out=low-memory"
        ).stdout
    )
    assert {trial["status"] for trial in result["trials"]} == {"ok"}
    assert result["best"]["peak_gib"] <= default["peak_gib"] / 4
    assert result["best"]["host_gib_per_node"] > default["peak_gib"] / 4
    again = json.loads(in_process("train", "low-memory", "--json").stdout)
    assert [step["loss"] for step in again["steps"]] == pytest.approx(
        [step["loss"] for step in default["steps"]], abs=1e-2
    )


def test_a_fine_tuning_sweep_resumes_and_is_its_own_history(here):
    (here / "lengths.txt").write_text("10\n20\n30\n100\n")
    words = [
        *TINY,
        "job.adapter=qlora",
        "job.lora_targets=q_proj,v_proj",
        "job.lengths=lengths.txt",
    ]
    best = json.loads(in_process("sweep", *words, *SHORT, "out=mine").stdout)["best"]
    assert best["tokens_per_s_per_device"] * best["step_time_s"] * 2 == pytest.approx(4 * 40)
    planned = in_process("plan", *words, "search.history=mine")
    assert "2 runs, 2 of this very problem" in planned.stderr
    (here / "lengths.txt").unlink()
    assert json.loads(in_process("sweep", "mine", "--json").stdout)["best"] == best


def test_the_gate_judges_8_bit_galore_beside_galore_and_leaves_muon_alone(here):
    words = [
        *TINY,
        "model.layers=1",
        "recipe.micro_batch=2",
        "recipe.zero=0",
        "recipe.tp=1",
        "memory=none",
    ]
    done = in_process(
        "sweep",
        *words,
        *SHORT,
        "recipe.optimizer=galore8bit,muon",
        "gate.steps=12",
        "search.sampler=grid",
    )
    gates = {
        trial["recipe"]["optimizer"]: trial["gate"] for trial in json.loads(done.stdout)["trials"]
    }
    assert gates["muon"] is None
    assert gates["galore8bit"]["verdict"] == "passed"
    assert abs(gates["galore8bit"]["loss_gap"]) < 0.002
