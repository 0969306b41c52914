"""A Trainer's command is read with its attention kernel and ZeRO++, which are edited if asked."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.frameworks.vocabulary import advice_in_words, settings_in_words
from autotune.inputs.commands.request import CommandSettings
from autotune.inputs.commands.stacks import edited, stack_for, unrun_stack
from autotune.inputs.commands.words import parse_command
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.reports import Origin, Settings, Setup
from autotune.storage.identity import identity_of
from autotune.storage.later_fields import with_stored_defaults
from autotune.storage.manifest import Manifest
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.hook.checks import Expectation
from support.reported_gpus import H100
from support.requests import request_of

WEIGHTS = "zero_optimization.zero_quantized_weights"
GRADIENTS = "zero_optimization.zero_quantized_gradients"
BOTH_KEYS = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
SWIFT = "NNODES=2 NPROC_PER_NODE=8 swift sft"


def planned(text, words="", cluster="cluster=h100 cluster.devices=16"):
    """Return the stack and the request of a command that is read from its files."""
    command = parse_command(shlex.split(text))
    stack = unrun_stack(command)
    settings = CommandSettings(f"model=llama3-8b {cluster} {words}".split(), command, None)
    return stack, settings.plan_requests(stack)[0]


def swept(*words, attention="sdpa", zero_section=None, installed=("flash_attn", "flash_attn_3")):
    """Return the stack and the request of a TRL command, after a first run on two H100s."""
    command = parse_command(["trl", "sft"])
    settings = Settings(
        accumulation_steps=4,
        precision="bf16",
        attn_implementation=attention,
        library="deepspeed",
        zero=3,
        deepspeed_sizes=zero_section or {},
    )
    setup = Setup(
        tool="trl",
        tool_version="1.20.0",
        settings=settings,
        has_begun=True,
        attention_backends=("sdpa", "flash_attention_2"),
        installed=installed,
        arguments={"deepspeed": {"zero_optimization": {"stage": 3}}, "max_length": 1024},
        origin=Origin(keys=("attn_implementation",)),
        argv=("trl", "sft"),
        ranks=2,
        ranks_per_node=2,
        gpus=(H100,) * 2,
    )
    typed = CommandSettings(["model=qwen2.5-1.5b", *words], command, None)
    stack = stack_for(command, setup, typed.first_run_request().trainer)
    return stack, typed.sweep_request(stack, setup, Path("sweep"))


def edits_for(stack, request, **values):
    recipe = Recipe.of(request.baseline.values | values)
    draft = edited(stack, Path("/tuned"), request.problem, request.baseline, recipe)
    return {edit.key: edit.new for edit in draft.edits}


def with_deepspeed(folder, **zero):
    (folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    return "trl sft --deepspeed ds.json"


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("trl sft --attn_implementation flash_attention_3", "flash3"),
        ("trl sft --attn_implementation kernels-community/flash-attn2", "flash2"),
        (f"{SWIFT} --attn_impl flash_attn", "flash2"),
        ("llamafactory-cli train --flash_attn fa2 --bf16", "flash2"),
        ("axolotl train --flex-attention", "flex"),
        ("trl sft", "flash"),
    ],
)
def test_the_commands_kernel_is_read_and_left_alone(here, text, kernel):
    stack, request = planned(text)
    assert request.baseline.attention_kernel == kernel
    assert edits_for(stack, request) == {}


def test_a_kernel_that_our_rule_refuses_is_planned_as_flash_and_stays(here):
    text = "trl sft --attn_implementation flash_attention_3"
    stack, request = planned(text, cluster="cluster=a100-80gb")
    assert request.baseline.attention_kernel == "flash"
    assert (
        "Your command has attn_implementation=flash_attention_3, but flash3 needs a Hopper GPU, "
        "and the device is a100-80gb. The command is left as it is, and estimated as if it had "
        "attn_implementation=sdpa."
    ) in request.notes
    assert edits_for(stack, request, compile=True) == {"torch_compile": True}


@pytest.mark.parametrize(("cluster", "kernel"), [("h100", "flash3"), ("a100-80gb", "flash")])
def test_a_tools_file_gives_the_baseline_its_kernel(here, cluster, kernel):
    config = {"per_device_train_batch_size": 2, "attn_implementation": "flash_attention_3"}
    (here / "sft.yaml").write_text(yaml.safe_dump(config))
    request = request_of(f"model=llama3-8b cluster={cluster} framework=trl baseline=sft.yaml")
    assert request.baseline.attention_kernel == kernel


@pytest.mark.parametrize(
    ("text", "kernel", "edits"),
    [
        ("trl sft", "flash3", {"attn_implementation": "flash_attention_3"}),
        (f"{SWIFT} --attn_impl flash_attn", "flash", {"attn_impl": "sdpa"}),
        (f"{SWIFT} --attn_impl flash_attn --packing true", "flash", {}),
        ("llamafactory-cli train --bf16", "flash2", {"flash_attn": "fa2"}),
        (
            "axolotl train own.yaml",
            "flash4",
            {"attn_implementation": "flash_attention_4", "flex_attention": None},
        ),
    ],
)
def test_a_kernel_that_is_asked_for_is_one_edit(here, text, kernel, edits):
    (here / "own.yaml").write_text("base_model: llama\nflex_attention: true\n")
    stack, request = planned(text, f"recipe.attention_kernel={kernel}")
    assert edits_for(stack, request, attention_kernel=kernel) == edits


@pytest.mark.parametrize(
    ("text", "words", "reason"),
    [
        ("trl sft", "recipe.attention_kernel=flash,cudnn", "no value of attn_implementation"),
        ("llamafactory-cli train", "recipe.attention_kernel=flash3", "disabled, sdpa and fa2"),
        ("swift sft --packing true", "recipe.attention_kernel=flex", "need FlashAttention"),
        ("trl sft --fsdp full_shard", "recipe.collective_dtype=int8", "DeepSpeed's JSON"),
        (
            "trl sft",
            "recipe.attention_kernel=flash3 recipe.extra.attn_implementation=eager",
            "set the same key",
        ),
    ],
)
def test_what_the_command_cannot_be_told_is_refused(here, text, words, reason):
    with pytest.raises(BadInput, match=reason):
        planned(text, words)


def test_trls_keywords_for_the_model_overrule_its_key_and_so_take_the_edit(here):
    keywords = {"dtype": "bfloat16", "attn_implementation": "flash_attention_2"}
    config = {"attn_implementation": "eager", "model_init_kwargs": keywords}
    (here / "sft.yaml").write_text(yaml.safe_dump(config))
    stack, request = planned("trl sft --config sft.yaml", "recipe.attention_kernel=flash3")
    assert request.baseline.attention_kernel == "flash2"
    assert edits_for(stack, request, attention_kernel="flash3") == {
        "model_init_kwargs": keywords | {"attn_implementation": "flash_attention_3"}
    }


def test_a_sweep_tries_the_kernels_that_the_commands_python_has(here):
    _, request = swept("recipe.attention_kernel=auto")
    assert "attn_implementation" not in request.extra_axes
    kernels = set(find_candidates(request, Observer()).recipes.values_of("attention_kernel"))
    assert {"flash", "flash3"} <= kernels and kernels.isdisjoint({"flash4", "flex", "cudnn"})
    with pytest.raises(BadInput, match="flash-attn-4, which the command's Python does not have"):
        swept("recipe.attention_kernel=flash4")


def test_a_switch_is_estimated_at_its_kernels_rate(here):
    _, request = swept("recipe.extra.attn_implementation=sdpa,flash_attention_3")
    candidates = find_candidates(request, Observer())
    flash3 = {"extra.attn_implementation": "flash_attention_3", "attention_kernel": "flash3"}
    sdpa, faster = (
        candidates.surrogate.prior.speed[candidates.recipes.rows_with(values)].item()
        for values in (request.baseline.values, request.baseline.values | flash3)
    )
    assert faster > sdpa


def test_a_run_must_have_the_kernel_that_its_recipe_names(here):
    _, request = swept(attention="flash_attention_3")

    def differences(kernel):
        recipe = replace(request.baseline, attention_kernel=kernel)
        expectation = Expectation(problem=request.problem, recipe=recipe, fields=RECIPE_FIELDS)
        return " ".join(expectation._differences(request.setup))

    assert differences("flash3") == differences("flash") == ""
    assert "attention_kernel is flash3, not flash2" in differences("flash2")


def test_quantisation_is_searched_only_if_it_is_asked_for(here):
    text = with_deepspeed(here, stage=3)
    assert planned(text)[1].axes["collective_dtype"] == ()
    stack, request = planned(text, "recipe.collective_dtype=int8")
    assert request.baseline.collective_dtype is None
    assert edits_for(stack, request, collective_dtype="int8") == {
        WEIGHTS: True,
        GRADIENTS: True,
        "communication_data_type": "fp16",
    }


@pytest.mark.parametrize(("devices", "caution"), [(8, "only the weights"), (16, "3e-8 are lost")])
def test_asking_for_quantisation_says_what_deepspeed_does_to_gradients(here, devices, caution):
    text, cluster = with_deepspeed(here, stage=3), f"cluster=h100 cluster.devices={devices}"
    assert caution in " ".join(planned(text, "recipe.collective_dtype=int8", cluster)[1].notes)
    assert caution not in " ".join(planned(text, "", cluster)[1].notes)


def test_quantisation_is_refused_where_deepspeed_would_assert(here):
    with pytest.raises(BadInput, match="need reduce_scatter"):
        planned(with_deepspeed(here, stage=3, reduce_scatter=False), "recipe.collective_dtype=int8")


@pytest.mark.parametrize(("sent", "is_misread"), [(None, True), ("fp32", True), ("fp16", False)])
def test_a_config_whose_gradients_the_quantiser_misreads_gets_a_note(here, sent, is_misread):
    config = {"zero_optimization": {"stage": 3, **BOTH_KEYS}, "communication_data_type": sent}
    (here / "ds.json").write_text(json.dumps(config | {"bf16": {"enabled": True}}))
    words = "model=llama3-8b cluster=h100 cluster.devices=16 framework=deepspeed"
    as_a_baseline = load_request(f"{words} baseline=ds.json baseline.micro_batch=1".split())
    for request in (planned("trl sft --deepspeed ds.json")[1], as_a_baseline):
        assert ("misreads them" in " ".join(request.notes)) == is_misread


@pytest.mark.parametrize(
    ("switches", "kernel", "switch"),
    [
        ("flash_attention: true", "flash2", "flash_attention"),
        ("flash_attention: false\nflex_attention: true", "flex", "flex_attention"),
        ("flash_attention: false\nsdp_attention: true", "flash", "sdp_attention"),
        ("eager_attention: true", "math", "eager_attention"),
    ],
)
def test_axolotls_older_switch_is_shown_and_advice_removes_it(here, switches, kernel, switch):
    (here / "own.yaml").write_text(f"base_model: llama\n{switches}\n")
    _, request = planned("axolotl train own.yaml")
    assert request.baseline.attention_kernel == kernel
    assert settings_in_words(request.problem, {"attention_kernel": kernel}) == f"{switch}=true"
    assert advice_in_words(request.problem, "recipe.attention_kernel=flash3") == (
        f"attn_implementation=flash_attention_3, without {switch} (recipe.attention_kernel=flash3)"
    )


def test_a_commands_own_quantisation_is_read_and_stays(here):
    stack, request = planned(with_deepspeed(here, stage=3, **BOTH_KEYS))
    assert request.baseline.collective_dtype == "int8"
    assert edits_for(stack, request, compile=True) == {"torch_compile": True}
    assert edits_for(stack, request, collective_dtype=None) == {WEIGHTS: False, GRADIENTS: False}


def test_one_key_of_the_two_is_named_and_never_changes_without_an_edit(here):
    stack, request = planned(with_deepspeed(here, stage=3, zero_quantized_weights=True))
    assert request.baseline.collective_dtype is None
    assert any("zero_quantized_weights without" in note for note in request.notes)
    assert edits_for(stack, request, compile=True) == {"torch_compile": True}
    assert edits_for(stack, request, zero=2) == {"zero_optimization.stage": 2, WEIGHTS: False}


def test_keys_that_stage_2_ignores_do_not_wake_in_stage_3(here):
    stack, request = planned(with_deepspeed(here, stage=2, **BOTH_KEYS))
    edits = edits_for(stack, request, zero=3)
    assert (edits[WEIGHTS], edits[GRADIENTS]) == (False, False)


def test_a_sweep_from_before_the_names_keeps_its_identity_and_its_recipes(here):
    _, request = swept(attention="flash_attention_3", zero_section=BOTH_KEYS)
    assert request.baseline.attention_kernel == "flash3"
    assert request.baseline.collective_dtype == "int8"
    # That release read this command as it still reads one with a kernel that it does not know.
    _, earlier = swept(attention="xformers")
    fields = [field for field in RECIPE_FIELDS if field != "collective_dtype"]
    stored = Manifest(id="earlier", identity=identity_of(earlier), recipe_fields=fields)
    resumed = with_stored_defaults(request, stored)
    assert identity_of(resumed) == stored.identity
    recipes = [list(find_candidates(sweep, Observer()).recipes) for sweep in (resumed, earlier)]
    assert recipes[0] == recipes[1]
