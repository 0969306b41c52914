"""`export` accepts whatever `plan`, `explain`, `shape` or a sweep accepts or advises."""

import os
import random
import re
from dataclasses import replace
from unittest import mock

import pytest

from autotune.cli.main import main
from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.targets import target_of
from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.planning.export import export
from autotune.planning.plan import plan
from autotune.planning.shape import shape
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.observer import Observer
from autotune.tuning.preflight import find_candidates
from support.tables import as_csv

SEEDS = range(int(os.environ.get("AUTOTUNE_SEEDS", "8")))
FRAMEWORKS = [name for name in TARGET_NAMES if name != "native"]
PINS = (
    *("tp=2", "cp=2", "cp=4", "pp=2", "ep=2", "zero=0", "zero=1", "zero=3"),
    *("micro_batch=2", "recompute=full"),
    *("offload=activations", "offload=optimizer", "offload=parameters"),
    *("optimizer=muon", "optimizer=adamw8bit", "attention_kernel=math", "fused_norm=false"),
    *("master_weights=false", "precision=fp8", "grad_dtype=fp32"),
)
# DeepSpeed's cp deals out the heads of keys and values, and 4 ranks cannot share 2.
TOO_FEW_HEADS = (
    "model=qwen2.5-1.5b cluster=h100 cluster.devices=4 framework=deepspeed recipe.cp=4 recipe.tp=1"
)
OWN_SCRIPT = ["trainer=command", "trainer.command=python train.py {micro_batch}"]


def drawn(generator, framework):
    """Return the settings of a problem whose model and job the framework's export can describe."""
    devices = generator.choice([1, 2, 4, 8])
    dense = [
        "model=llama3.2-1b",
        "model=llama3.2-1b model.ffn_hidden=8190 model.vocab=32001",
        "model=llama3-8b",
    ]
    return [
        *generator.choice([*dense, "model=qwen3-30b-a3b"]).split(),
        f"model.layers={generator.choice([2, 4])}",
        f"cluster={generator.choice(['h100', 'b200', 'a100-40gb'])}",
        f"cluster.devices={devices}",
        f"job.global_batch={devices * generator.choice([1, 2])}",
        f"job.seq_len={generator.choice([256, 2048])}",
        f"framework={framework}",
        *(f"recipe.{pin}" for pin in generator.sample(PINS, generator.choice([0, 1, 2, 3]))),
    ]


def request_with(words, changes=()):
    by_key = {word.partition("=")[0]: word for word in [*words, *changes]}
    return load_request(list(by_key.values()), reads_text=False)


def errors_in(capsys):
    """Return what was printed to stderr, with its wrapped lines joined."""
    return " ".join(capsys.readouterr().err.split())


def assert_exports(request, problem, recipe):
    check_exportable(problem, recipe)
    target_of(problem.framework).export(replace(request.run(recipe), problem=problem))


def accepted(generator, framework, command, more=()):
    """Return the first drawn problem that the command does not refuse, and its answer."""
    for _ in range(40):
        words = [*drawn(generator, framework), *more]
        if framework == "torchtitan" and "recipe.optimizer=muon" in words:
            continue  # it is estimated with a note, as a test below shows
        try:
            request = request_with(words)
            return words, request, command(request)
        except BadInput:
            continue
    raise AssertionError("Every drawn problem was refused.")


@pytest.mark.parametrize(
    "seed", [*SEEDS[:4], *(pytest.param(seed, marks=pytest.mark.heavy) for seed in SEEDS[4:])]
)
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.heavy
def test_what_explain_accepts_and_advises_is_exported(framework, seed):
    words, request, explanation = accepted(random.Random(seed), framework, explain)
    estimate = explanation.estimate
    assert_exports(request, estimate.problem, estimate.recipe)
    for finding in explanation.findings:
        fixed = request_with(words, finding.fix)
        assert_exports(fixed, fixed.problem, explain(fixed).estimate.recipe)


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_plan_and_shape_list_is_exported(framework, seed):
    _, request, planned = accepted(random.Random(seed), framework, lambda request: plan([request]))
    [cluster] = planned.clusters
    lossy = [choice.estimate for choice in cluster.lossy]
    for estimate in [
        *cluster.ranked,
        *lossy,
        *(faster.estimate for faster in shape(request).faster),
    ]:
        assert_exports(request, estimate.problem, estimate.recipe)


def candidates_within_the_limits(request):
    """Return a sweep's candidates. Raise BadInput if a note says that they go beyond the limits."""
    observer = mock.Mock(Observer)
    candidates = find_candidates(request, observer)
    if any("may run another release" in call.args[0] for call in observer.note.call_args_list):
        raise BadInput("The settings themselves cannot be exported.")
    return candidates


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.heavy
def test_what_a_sweep_may_try_is_exported(framework, seed):
    generator, trainer = random.Random(seed), OWN_SCRIPT if seed % 4 else ["trainer=trace"]
    _, request, candidates = accepted(generator, framework, candidates_within_the_limits, trainer)
    forecast = candidates.surrogate.forecast()
    for row in generator.choices(range(len(candidates)), k=20):
        assert_exports(request, request.problem, candidates.at(row, forecast).recipe)


def advice_of(request):
    """Return the settings of each suggestion under "Nothing fits"."""
    try:
        plan([request])
    except NothingFits as error:
        if "would have no export" in str(error):
            raise BadInput("The settings themselves cannot be exported.") from error
        return [
            re.findall(r"\b(?:cluster|job|model|recipe|search)\.\w+=[^\s,)]+", line)
            for line in str(error).splitlines()
            if line.startswith("  ")
        ]
    raise BadInput("It fits.")


@pytest.mark.parametrize("seed", SEEDS[::8])
@pytest.mark.parametrize("framework", TARGET_NAMES)
@pytest.mark.heavy
def test_what_nothing_fits_advises_is_exported(here, framework, seed):
    cramped = (
        ["cluster.memory=2GiB"] if seed % 16 else ["cluster.memory=6GiB", "recipe.offload=none"]
    )
    words, _, advice = accepted(random.Random(seed), framework, advice_of, cramped)
    assert advice
    for changes in advice:
        export(request_with(words, changes))


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_no_adapter_is_advised_where_the_export_has_none(framework):
    words = [
        "model=llama3-8b",
        "cluster=a100-40gb",
        "cluster.devices=1",
        "recipe.offload=none",
        "parallelism=none",
    ]
    assert ["job.adapter=lora"] in advice_of(request_with(words, ["framework=transformers"]))
    assert "job.adapter" not in str(advice_of(request_with(words, [f"framework={framework}"])))


@pytest.mark.parametrize(
    "words", ["framework=megatron job.adapter=lora", "recipe.tp=2 recipe.optimizer=muon"]
)
def test_nothing_fits_says_when_no_advice_can_lead_to_an_export(words):
    cramped = (
        "model=llama3.2-1b cluster=h100 cluster.devices=2 cluster.memory=1GiB "
        "job.global_batch=2 parallelism=none"
    )
    with pytest.raises(NothingFits, match="would have no export"):
        plan([request_with(f"{cramped} recipe.offload=none {words}".split())])


@pytest.mark.parametrize(
    "command", ["explain", "plan", "shape", "export", "sweep --dry-run trainer=trace"]
)
def test_every_command_refuses_with_the_same_rule(here, capsys, command):
    assert main([*command.split(), *TOO_FEW_HEADS.split()]) == 2
    assert "recipe.cp=4 is illegal: in deepspeed, cp deals out the heads" in errors_in(capsys)


@pytest.mark.parametrize("command", ["explain", "plan", "shape"])
def test_a_model_that_the_export_cannot_describe_is_estimated_with_a_note(here, capsys, command):
    words = ["model=gpt2", "cluster=h100", "framework=torchtitan", "parallelism=none"]
    assert main([command, *words]) == 0
    assert "has no export. An export to torchtitan cannot express" in errors_in(capsys)


def test_a_recipe_that_only_the_export_lacks_gets_a_note_and_keeps_the_other_limits(here, capsys):
    words = [
        "explain",
        "model=llama3.2-1b",
        "cluster=h100",
        "framework=torchtitan",
        "recipe.optimizer=muon",
    ]
    assert main(words) == 0
    assert "has no export" in capsys.readouterr().err
    assert main([*words, "recipe.grad_dtype=bf16"]) == 2


def test_what_has_run_or_the_users_own_command_runs_is_still_estimated(here, capsys):
    request = request_with(TOO_FEW_HEADS.split(), OWN_SCRIPT)
    estimate = explain(request).estimate
    assert estimate.recipe.cp == 4
    assert plan([request]).answers[0].recipe.cp == shape(request).original.estimate.recipe.cp == 4
    with pytest.raises(BadInput, match="themselves cannot be exported"):
        candidates_within_the_limits(request)

    job = {"seq_len": request.problem.job.seq_len, "global_batch": request.problem.job.global_batch}
    row = {
        "framework": "deepspeed",
        **vars(request.problem.model),
        **job,
        "device": "h100",
        "devices": 4,
        "cp": 4,
    }
    (here / "runs.csv").write_text(as_csv(row))
    assert main(["predict", "runs.csv"]) == 0
    assert f"{estimate.prediction.tokens_per_s_per_device:.6g}" in capsys.readouterr().out
