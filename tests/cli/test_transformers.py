"""With framework=transformers, a sweep measures transformers' own model and not a stand-in."""

import json

import pytest
import yaml

from autotune.frameworks.transformers import trials
from autotune.inputs.config.request import load_request
from autotune.schema.trainer import FULL_ENTRY, TRANSFORMERS_ENTRIES
from autotune.storage.identity import identity_of
from support.commands import SMALL, autotune, in_process

TRANSFORMERS = [*SMALL, "framework=transformers"]
# Without the entry, the built-in trainer would stand in for a job that only it can run.
IN_THE_TRAINER = f"framework=transformers trainer.entry={TRANSFORMERS_ENTRIES['entry']}"
QUICK = ["search.trials=2", "search.tolerance=0", "search.repeats=0", "--json"]


def evidence_of(result):
    return {(trial["time_evidence"], trial["memory_evidence"]) for trial in result["trials"]}


@pytest.mark.heavy
def test_a_sweep_on_ray_is_measured_and_exports_what_it_ran(here):
    words = [*TRANSFORMERS, "cluster.devices=2", "recipe.zero=0,3", "recipe.micro_batch=4"]
    done = autotune(
        "sweep", *words, "recipe.recompute=none", *QUICK, "search.prune=false", "out=out"
    )
    result = json.loads(done.stdout)
    assert "stands in" not in done.stderr
    assert sorted(trial["recipe"]["zero"] for trial in result["trials"]) == [0, 3]
    assert evidence_of(result) == {("measured", "measured")}
    in_process("export", "out")
    config = yaml.safe_load((here / "out/export/transformers/accelerate.yaml").read_text())
    assert ("fsdp_config" in config) == bool(result["best"]["recipe"]["zero"])


@pytest.mark.heavy
def test_a_machine_that_is_smaller_than_the_cluster_runs_slices(here, fake_ray):
    words = [*SMALL, "framework=trl", "cluster.devices=4096", "job.global_batch=4096"]
    done = in_process("sweep", *words, "search.trials=1", "search.repeats=0", "--json")
    assert evidence_of(json.loads(done.stdout)) == {("projected", "traced")}


@pytest.mark.heavy
def test_a_sweep_that_began_with_the_stand_in_keeps_it(here, fake_ray):
    words = [*TRANSFORMERS, "cluster.devices=1", "search.repeats=0", "out=out"]
    in_process("sweep", *words, f"trainer.entry={FULL_ENTRY}", "search.trials=1")
    resumed = in_process("sweep", "out", "search.tolerance=0", *QUICK)
    assert "stands in for transformers" in resumed.stderr
    assert len(json.loads(resumed.stdout)["trials"]) == 2
    assert evidence_of(json.loads(resumed.stdout)) == {("projected", "projected")}
    assert "stands in for transformers" in in_process("sweep", *words, "search.trials=2").stderr
    own_entry = f"trainer.entry={TRANSFORMERS_ENTRIES['entry']}"
    assert "trainer.entry" in in_process("sweep", *words, own_entry, status=2).stderr
    in_process("report", "out")
    in_process("export", "out")


def test_the_entry_follows_the_framework_unless_it_is_named():
    assert load_request(SMALL).trainer.entry == FULL_ENTRY
    request = load_request(TRANSFORMERS)
    assert {key: getattr(request.trainer, key) for key in TRANSFORMERS_ENTRIES} == (
        TRANSFORMERS_ENTRIES
    )
    assert request.stand_in is None
    stood_in = load_request([*TRANSFORMERS, f"trainer.entry={FULL_ENTRY}"])
    assert stood_in.stand_in.built_in
    assert identity_of(stood_in) != identity_of(request)
    own = load_request([*SMALL, "job.task=classify", "trainer.entry=mine.train"])
    assert (own.trainer.entry, own.stand_in) == ("mine.train", None)


@pytest.mark.parametrize(
    ("words", "framework"),
    [
        ("model=nemotron3-nano", "transformers"),
        ("model=llama3-8b job.task=dpo", "transformers"),
        ("model=llama3-8b", "native"),
        ("model=mixtral-8x7b job.adapter=qlora", "native"),  # it could always be planned
        ("model=nemotron3-nano framework=native", "native"),
        ("model=nemotron3-nano framework.launch_us=10", "native"),
    ],
)
def test_the_default_framework_is_one_that_can_run_the_job(words, framework):
    request = load_request([*words.split(), "cluster=h100"])
    assert request.problem.framework.name == framework
    says_so = any("takes framework=transformers" in note for note in request.notes)
    assert says_so == (framework == "transformers")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("framework=native job.task=classify", "With framework=transformers they train"),
        ("job.task=dpo", "Run `pip install trl`"),
        (f"{IN_THE_TRAINER} job.adapter=qlora", "Run `pip install bitsandbytes`"),
        ("framework=transformers recipe.fused_loss=true", "pip install liger-kernel"),
        (
            "framework=transformers cluster.formats=fp32,fp16 recipe.precision=fp16",
            "in fp32 on a CPU",
        ),
        (f"{IN_THE_TRAINER} model.norm=layernorm", "cannot have model.norm=layernorm"),
        ("framework=trl recipe.sharding_backend=deepspeed", "trials run DDP and FSDP2"),
        ("framework=swift recipe.loss_kernel=in_place", "an in-place loss needs a GPU and Liger"),
        ("job.task=grpo job.vllm_share=0.3", "Trials cannot run job.vllm_share=0.3"),
        (f"trainer.entry={TRANSFORMERS_ENTRIES['entry']}", "needs framework=transformers"),
    ],
)
def test_what_trials_cannot_run_is_refused_before_they_start(here, monkeypatch, words, message):
    monkeypatch.setattr(trials, "is_installed", lambda _: False)
    done = in_process("sweep", *SMALL, *words.split(), status=2)
    assert message in " ".join(done.stderr.split())
    assert not list(here.iterdir())


def test_a_dry_run_keeps_to_what_the_trainer_runs_and_says_what_no_gate_judges(here):
    words = ["model=gpt-oss-20b", "model.reduced=true", "cluster=cpu", "job.task=classify"]
    lossy = ["recipe.precision=bf16", "recipe.master_weights=true,false"]
    done = in_process("sweep", *words, *lossy, "--dry-run", "--json")
    assert {trial["recipe"]["attention_kernel"] for trial in json.loads(done.stdout)["first"]} == {
        "math"
    }
    assert "No quality gate runs on job.task=classify" in " ".join(done.stderr.split())
