"""`cases`, and the smoke test that is made of them."""

import json
import re
from typing import get_args

import pytest

from autotune.frameworks.native.limits import TRAINER_RUNS
from autotune.inputs.config.request import load_request
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import BadInput
from autotune.schema.offload import OffloadPart
from autotune.schema.recipe import SIMPLEST, Optimizer, Precision, Recompute
from autotune.storage.identity import identity_of
from autotune.trainers.precision.schemes import SCHEMES
from support.commands import SMALL, autotune, in_process

CONFIG = """
model: {layers: 2, hidden: 64, heads: 4, ffn_hidden: 128, vocab: 512}
cluster: {device: cpu, platform: cpu, devices: 2, memory: 64MiB}
trainer: {entry: support.trainers.crashes_at_micro_batch_2}
search: {must_pass: true, sampler: grid, repeats: 0}
cases:
"""


def write_cases(folder, *lines):
    (folder / "cases.yaml").write_text(CONFIG + "".join(f"  {line}\n" for line in lines))
    return "cases.yaml"


def test_a_sweep_that_must_pass_runs_every_case_and_fails_if_one_does(here, fake_ray):
    cases = (
        "one: recipe.zero=3",
        "two: recipe.micro_batch=2",
        "three: model=gpt2 model.reduced=true",
        "four: recipe.tp=3",
    )
    done = in_process("sweep", write_cases(here, *cases), "out=test", status=1)
    assert "Left out: the case four. recipe.tp=3 is illegal" in done.stderr
    assert "1 of 3 trials failed" in done.stderr
    assert "Passed:   2 of 3 trials" in done.stdout
    assert "Winner" not in done.stdout
    # A lost rank is an infrastructure failure, so that case runs again.
    again = in_process("sweep", "test", status=1).stderr
    assert re.findall(r"^trial \d+: (ok|failed)", again, re.MULTILINE) == ["failed"]
    assert "1 of 3 trials failed" in again


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a: job.seq_len=8", "In cases.a: job.seq_len cannot be set"),
        ("a: recipe.tp=1,2", "In cases.a: recipe.tp cannot be set"),
        ("a: recipe.tpp=2", "In cases.a: .*recipe.tp"),
        ("a: recipe.tp=two", "In cases.a: recipe.tp=two"),
        ("a: model=mixtral", "In cases.a: model=mixtral is not a preset"),
        ("a: {tp: 2}", "In cases.a: .*overrides"),
        ("a: recipe.tp=3", "No case is legal"),
    ],
)
def test_a_case_that_cannot_be_read_is_refused(here, line, message):
    with pytest.raises(BadInput, match=message):
        load_request([write_cases(here, line)])


def test_a_sweep_that_must_pass_fails_if_it_stops_short_of_a_case(here, fake_ray):
    path = write_cases(here, "one: recipe.zero=3", "two: model=zaya1-base model.reduced=true")
    done = in_process("sweep", path, "search.trials=1", status=1)
    assert "Only 1 of the cases ran" in done.stderr
    assert "two is approximate" in done.stderr
    with pytest.raises(BadInput, match="Make each value a case"):
        load_request([path, "recipe.micro_batch=1,2"])


def test_with_must_pass_a_case_may_have_its_own_job(here):
    path = write_cases(
        here,
        "full: ''",
        "adapted: job.adapter=lora job.lora_targets=q_proj,v_proj job.lengths=20,64",
    )
    request = load_request([path])
    jobs = [request.run(case.recipe, case.model).problem.job for case in request.cases]
    assert [(job.adapter, job.lora_targets, job.seq_len) for job in jobs] == [
        ("none", (), 128),
        ("lora", ("query", "value"), 64),
    ]
    with pytest.raises(BadInput, match=r"cases\.adapted sets job\.\*.*search\.must_pass"):
        load_request([path, "search.must_pass=false"])
    other = load_request([write_cases(here, "full: ''", "adapted: job.adapter=dora")])
    assert identity_of(other) != identity_of(request)


def test_other_cases_are_another_sweep(here):
    first = identity_of(load_request([write_cases(here, "a: recipe.zero=1")]))
    assert first != identity_of(load_request([write_cases(here, "a: recipe.zero=2")]))


def test_the_smoke_test_has_every_technique_that_trials_run():
    request = load_request(["experiment=smoke"])
    recipes = [case.recipe for case in request.cases]
    on_gpus = [case.recipe for case in load_request(["experiment=smoke", "cluster=h100"]).cases]
    for field, runs in TRAINER_RUNS.items():
        cases = on_gpus if field == "attention_kernel" else recipes
        tried = {getattr(recipe, field) for recipe in cases}
        if runs:
            assert tried >= set(runs), field
        # These need a GPU, pools, and a plug-in, which has an experiment of its own.
        elif field not in ("tp_overlap", "stage_devices", "technique"):
            assert tried > {getattr(SIMPLEST, field)}, field
    assert {recipe.optimizer for recipe in recipes} == {*get_args(Optimizer)}
    assert {recipe.recompute for recipe in recipes} == {*get_args(Recompute)}
    assert {recipe.offload for recipe in recipes} == {"none", *get_args(OffloadPart)}
    jobs = [problem.job for problem in request.problems]
    assert {job.adapter for job in jobs} == {"none", "lora", "qlora", "dora"}
    assert {job.packing for job in jobs if job.lengths} == {False, True}
    schedules = {"gpipe", "1f1b", "interleaved", "zero_bubble"}
    assert {recipe.pp_schedule for recipe in recipes} == schedules
    formats = {*get_args(Precision), *SCHEMES} - {"fp8", "mxfp4-floor"}
    assert {recipe.format_name for recipe in recipes} >= formats
    overlap, kernels = (note for note in request.notes if "Left out" in note)
    assert overlap == (
        "Left out: the case tensor-overlap. recipe.tp_overlap=true is illegal: "
        "it needs sequence parallelism and a GPU. Legal values: false."
    )
    names = ", ".join(f"{kernel}-attention" for kernel in NAMED_KERNELS)
    assert kernels == f"Left out, for an attention kernel that needs a GPU: {names}."


@pytest.mark.heavy
def test_the_smoke_test_passes_and_is_in_mlflow(here):
    from mlflow import MlflowClient

    result = json.loads(autotune("sweep", "experiment=smoke", "--json").stdout)
    cases = load_request(["experiment=smoke"]).cases
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * len(cases)
    client = MlflowClient(f"sqlite:///{(here / 'sweeps' / 'mlflow.db').relative_to(here)}")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiment_ids, "tags.status = 'ok'")
    assert len(runs) == len(cases)
    assert {run.data.params.get("expert_imbalance") for run in runs} == {None, "1.5"}


@pytest.mark.heavy
def test_a_sweep_of_a_model_with_experts_reports_its_imbalance(here, fake_ray):
    words = (
        "model=olmoe-1b-7b model.reduced=true cluster=cpu job.expert_imbalance=1.25 "
        "search.trials=1 search.repeats=0"
    )
    done = in_process("sweep", *words.split(), *SMALL[-3:], "out=moe")
    assert "Routing:  the busiest expert is held at 1.25 times the mean load" in done.stdout
    result = json.loads((here / "moe/result.json").read_text())
    assert result["best"]["expert_imbalance"] == 1.25
    plan = ["plan", "moe", "search.history=moe/runs.csv"]
    assert "1 of this very problem" in in_process(*plan).stderr
    assert "0 of this very" in in_process(*plan, "job.expert_imbalance=2").stderr
