"""A first run on GPUs decides what is searched, and each recipe is edited in the tool's keys."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from autotune.inputs.commands.request import CommandSettings
from autotune.inputs.commands.stacks import edited, stack_for
from autotune.inputs.commands.words import parse_command
from autotune.planning.training_time import training_time_s
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.recipe import Recipe
from autotune.schema.reports import LongestRows, Observed, Origin, Settings, Setup
from autotune.storage.identity import identity_of
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.attached.sharing import copies_side_by_side
from support.outcomes import measured
from support.reported_gpus import H100

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "intermediate_size": 8192,
    "vocab_size": 32000,
}
ARGUMENTS = {"gradient_checkpointing": True, "torch_compile": False, "use_liger_kernel": False}
KEYS = (
    *ARGUMENTS,
    *("per_device_train_batch_size", "gradient_accumulation_steps", "optim"),
    *("fsdp", "fsdp_config", "deepspeed", "accelerator_config"),
)
SHARDED = {"zero": 3, "library": "fsdp2"}


def request_for(text, *words, settings=None, arguments=None, **changes):
    """Return the stack and the request of a command whose first run on two H100s showed this."""
    command = parse_command(shlex.split(text))
    in_force = Settings(
        accumulation_steps=8,
        checkpointing=True,
        precision="bf16",
        attn_implementation="sdpa",
        optim="adamw_torch_fused",
    )
    setup = Setup(
        tool="transformers",
        tool_version="5.27.1",
        settings=replace(in_force, **settings or {}),
        has_begun=True,
        model_name="llama",
        model_config=LLAMA,
        parameters=10**9,
        attention_backends=("sdpa", "flash_attention_2"),
        longest_rows=LongestRows(rows=3, rows_seen=3, indices=(0,), lengths=(2048, 300, 100)),
        arguments=ARGUMENTS | {"fsdp": None, "fsdp_config": None} | (arguments or {}),
        origin=Origin(keys=KEYS, line="t.py:3"),
        argv=(command.program, *command.arguments),
        ranks=2,
        ranks_per_node=2,
        gpus=(H100,) * 8,
    )
    setup = replace(setup, **changes)
    typed = CommandSettings(words, command, None)
    stack = stack_for(command, setup, typed.first_run_request().trainer)
    return stack, typed.sweep_request(stack, setup, Path("sweep"))


def draft_with(stack, request, **values):
    recipe = Recipe.of(request.baseline.values | values)
    return edited(stack, Path("/tuned"), request.problem, request.baseline, recipe)


def edits_of(draft):
    return {edit.key: edit.new for edit in draft.edits}


def test_only_what_can_gain_is_searched(here):
    _, request = request_for("torchrun t.py")
    varied = find_candidates(request, Observer()).varied
    assert varied == ["micro_batch", "zero", "sync_each_batch", "recompute", "compile"]

    _, request = request_for(
        "trl sft",
        tool="trl",
        settings={"optim": "adamw_torch"},
        installed=("liger_kernel", "flash_attn"),
        data_wait_share=0.2,
    )
    assert request.extra_axes.keys() == {
        *("attn_implementation", "use_liger_kernel", "padding_free", "optim"),
        "dataloader_num_workers",
    }
    candidates = find_candidates(request, Observer())
    fastest = candidates.recipes[int(candidates.surrogate.prior.speed.argmax())]
    switches = dict(fastest.extra)
    assert switches["padding_free"] and switches["dataloader_num_workers"]
    assert (switches["optim"], fastest.optimizer) == ("adamw_torch_fused", "adamw")
    # A switch is never tried where it has no effect.
    assert not len(candidates.recipes.rows_with({"micro_batch": 1, "extra.padding_free": True}))
    assert not len(candidates.recipes.rows_with({"zero": 0, "sync_each_batch": True}))


@pytest.mark.parametrize(
    ("name", "tool_version"), [("sync_each_batch", "5.27.1"), ("extra.sync_each_batch", None)]
)
def test_skipping_the_reduction_between_micro_batches_costs_whole_gradients(
    here, name, tool_version
):
    on_eight = {"ranks": 8, "ranks_per_node": 8, "tool_version": tool_version}
    _, request = request_for(
        "torchrun t.py", settings=SHARDED, arguments={"fsdp": True}, **on_eight
    )
    candidates = find_candidates(request, Observer())
    peaks = [
        candidates.surrogate.prior.peak_bytes[candidates.recipes.rows_with(values)]
        for values in (request.baseline.values | {name: on} for on in (False, True))
    ]
    # Whole 16-bit gradients take the place of an fp32 shard. The allocator's reserve grows too.
    more_bytes = (2 - 4 / 8) * request.problem.model.parameters
    assert peaks[0] - peaks[1] == pytest.approx(more_bytes, rel=0.15)


def test_the_fp32_copy_of_16_bit_weights_follows_the_sharding(here):
    in_bf16 = {"is_mixed": True, "has_fp32_weights": False}
    _, request = request_for("torchrun t.py", settings=in_bf16)
    recipes = find_candidates(request, Observer()).recipes
    assert {(recipe.zero, recipe.master_weights) for recipe in recipes} == {
        *((0, False), (2, True), (3, True))
    }
    # A training that has the copy must not lose it.
    _, request = request_for("torchrun t.py", settings=in_bf16 | SHARDED, arguments={"fsdp": True})
    assert find_candidates(request, Observer()).recipes.values_of("zero") == {2, 3}


def test_presets_close_axes_and_the_users_value_stays(here):
    _, request = request_for("torchrun t.py", "parallelism=none", "recipe.recompute=full")
    assert find_candidates(request, Observer()).varied == ["micro_batch"]
    _, request = request_for("torchrun t.py", "parallelism=none", can_checkpoint=False)
    assert find_candidates(request, Observer()).varied == ["micro_batch"]


def test_flags_are_changed_in_place_and_a_config_file_in_its_copy(here):
    Path("run.yaml").write_text("gradient_accumulation_steps: 8  # mine\nlearning_rate: 1.0e-5\n")
    stack, request = request_for("trl sft --config run.yaml --per_device_train_batch_size=1")
    draft = draft_with(stack, request, micro_batch=4)
    assert " ".join(draft.command.words) == (
        "trl sft --config /tuned/run.yaml --per_device_train_batch_size=4"
    )
    assert draft.files == {
        "run.yaml": "gradient_accumulation_steps: 2  # mine\nlearning_rate: 1.0e-5\n"
    }
    assert not draft.in_code


def test_a_shell_script_that_hides_its_flags_is_changed_by_the_hook(here):
    stack, request = request_for("bash train.sh", argv=("t.py", "--seed", "1"))
    draft = draft_with(stack, request, micro_batch=2)
    assert draft.command.words == ("bash", "train.sh")
    assert draft.in_code == {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    assert all(edit.is_in_code for edit in draft.edits)

    stack, request = request_for("bash train.sh", tool="axolotl", argv=("train.py", "run.yaml"))
    draft = draft_with(stack, request, micro_batch=2)
    assert draft.in_code == {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    assert edits_of(draft) == {"micro_batch_size": 2, "gradient_accumulation_steps": 4}


def test_llama_factory_and_axolotl_have_their_own_keys(here):
    Path("run.yaml").write_text("plugins: [other]\nflash_attention: false\nval_set_size: 0.1\n")
    text = "llamafactory-cli train run.yaml per_device_train_batch_size=1"
    draft = draft_with(*request_for(text, tool="llamafactory"), micro_batch=8, recompute="none")
    assert draft.command.arguments[-1] == "per_device_train_batch_size=8"
    assert yaml.safe_load(draft.files["run.yaml"])["disable_gradient_checkpointing"] is True

    text = "axolotl train run.yaml --micro-batch-size 1 --gradient-checkpointing"
    stack, request = request_for(text, tool="axolotl", installed=("liger_kernel", "flash_attn"))
    switches = {"extra.use_liger_kernel": True, "extra.attn_implementation": "flash_attention_2"}
    draft = draft_with(stack, request, micro_batch=2, recompute="none", zero=3, **switches)
    assert draft.command.arguments == ("train", "/tuned/run.yaml", "--micro-batch-size", "2")
    config = yaml.safe_load(draft.files["run.yaml"])
    assert config["plugins"] == ["other", "axolotl.integrations.liger.LigerPlugin"]
    assert (config["gradient_checkpointing"], config["fsdp_version"]) == (False, 2)
    assert config["eval_batch_size"] == 1
    assert config["attn_implementation"] == "flash_attention_2" and "flash_attention" not in config


@pytest.mark.parametrize(
    ("flags", "settings", "arguments", "values", "edits"),
    [
        (
            "",
            {},
            {},
            {"zero": 2},
            {
                "fsdp": "shard_grad_op auto_wrap",
                "fsdp_config": {"version": 2},
                "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
            },
        ),
        ("--fsdp", SHARDED, {"fsdp": True}, {"zero": 0}, {"fsdp": None}),
        (
            "--fsdp",
            *(SHARDED, {"fsdp": True}, {"zero": 2}),
            {"fsdp_config": {"reshard_after_forward": False}},
        ),
        (
            "--fsdp 'full_shard auto_wrap'",
            *(SHARDED, {"fsdp": True}, {"offload": "parameters"}),
            {"fsdp": "full_shard auto_wrap offload"},
        ),
        (
            "--deepspeed ds.json",
            *({"zero": 2, "library": "deepspeed"}, {"deepspeed": "ds.json"}),
            {"micro_batch": 2, "offload": "optimizer"},
            {
                "per_device_train_batch_size": 2,
                "gradient_accumulation_steps": 4,
                "zero_optimization.offload_optimizer.device": "cpu",
                "train_micro_batch_size_per_gpu": 2,
            },
        ),
    ],
)
def test_sharding_is_changed_in_the_trainers_arguments(
    flags, settings, arguments, values, edits, here
):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": "auto"}
    Path("ds.json").write_text(json.dumps(config))
    stack, request = request_for(f"torchrun t.py {flags}", settings=settings, arguments=arguments)
    assert edits_of(draft_with(stack, request, **values)) == edits


def test_sharding_is_changed_in_accelerates_default_config(here, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(here))
    Path("accelerate").mkdir()
    Path("accelerate/default_config.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
        "  gradient_accumulation_steps: 8\n"
    )
    settings = {"zero": 3, "library": "deepspeed"}
    stack, request = request_for("accelerate launch t.py", settings=settings)
    draft = draft_with(stack, request, zero=1, micro_batch=8)
    assert draft.command.launcher_options == ("--config_file", "/tuned/default_config.yaml")
    config = yaml.safe_load(draft.files["default_config.yaml"])
    assert config["deepspeed_config"] == {"zero_stage": 1, "gradient_accumulation_steps": 1}


@pytest.mark.parametrize(
    ("text", "keys", "place"),
    [
        ("model: llama\n", KEYS, "the command"),
        ("optim: adamw_torch_fused\n", (*KEYS, "config"), "the command"),
        ("optim: adamw_torch_fused\n", KEYS, "c.yaml"),  # as TRL's parser reads it
    ],
)
def test_a_config_is_edited_only_if_the_trainers_arguments_come_from_it(text, keys, place, here):
    Path("c.yaml").write_text(text)
    stack, request = request_for("torchrun t.py --config c.yaml", origin=Origin(keys=keys))
    assert {edit.place for edit in draft_with(stack, request, micro_batch=2).edits} == {place}


def test_a_switch_that_needs_a_missing_package_is_refused(here):
    stack, request = request_for("torchrun t.py", "recipe.extra.optim=paged_adamw_8bit")
    with pytest.raises(BadInput, match="needs bitsandbytes"):
        draft_with(stack, request, **{"extra.optim": "paged_adamw_8bit"})


@pytest.mark.parametrize(
    ("text", "changes", "copies", "obstacle"),
    [
        ("torchrun t.py", {}, 4, ""),
        ("python t.py", {"ranks": 1, "ranks_per_node": 1, "gpus_per_rank": 4}, 2, ""),
        ("bash t.sh", {}, 1, "port"),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 torchrun t.py", {}, 1, "picks its own GPUs"),
        ("torchrun t.py", {"visible_gpus": ("2,3,4,5", None)}, 1, "picks its own GPUs"),
        ("srun torchrun t.py", {"ranks": 4}, 1, "several nodes"),
    ],
)
def test_idle_gpus_are_shared_out_unless_the_command_prevents_it(
    text, changes, copies, obstacle, here
):
    _, request = request_for(text, **{"visible_gpus": (None, None)} | changes)
    sharing = copies_side_by_side(request, given_gpus=(None, None), most=8)
    assert sharing.copies == copies
    assert obstacle in sharing.obstacle and bool(obstacle) == bool(sharing.obstacle)


def test_rare_long_rows_count_in_the_time_of_the_whole_training(here):
    lengths = (4000, *[100] * 99)
    rows = LongestRows(rows=100, rows_seen=100, indices=(0,), lengths=lengths)
    _, request = request_for("torchrun t.py", longest_rows=rows)
    on_short_rows = Observed(
        tokens_per_step=1600,
        padded_tokens_per_step=1600,
        data_wait_share=0,
        planned_steps=10,
        memory_caveat="",
        loss_difference=None,
        reweights_tokens=False,
    )
    outcome = replace(measured(1.0), observed=on_short_rows)
    for micro_batch in (1, 8):
        recipe = replace(request.baseline, micro_batch=micro_batch)
        trial = SimpleNamespace(recipe=recipe, outcome=outcome)
        padded_length = 4000 - 3900 * 0.99**micro_batch
        assert training_time_s(request, trial) == pytest.approx(10 * padded_length / 100, rel=1e-3)


def test_syncing_each_batch_is_an_edit_under_either_of_its_names(here):
    for key in ("recipe.sync_each_batch", "recipe.extra.sync_each_batch"):
        stack, request = request_for(
            "torchrun t.py", f"{key}=true", settings=SHARDED, arguments={"fsdp": True}
        )
        assert request.axes["sync_each_batch"] == (True,) and not request.extra_axes
    assert edits_of(draft_with(stack, request, sync_each_batch=True)) == {
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    }


def test_deepspeed_is_told_to_overlap_and_to_load_in_shards(here):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3, "overlap_comm": false}}')
    section = {"deepspeed_config_file": "ds.json", "zero3_init_flag": False}
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": section}
    Path("launch.yaml").write_text(yaml.safe_dump(config))
    settings = {"library": "deepspeed", "zero": 3, "dp_overlap": False, "sharded_loading": False}
    stack, request = request_for(
        "accelerate launch --config_file launch.yaml t.py", settings=settings
    )
    assert {"dp_overlap", "sharded_loading"} <= set(find_candidates(request, Observer()).varied)
    assert edits_of(draft_with(stack, request, dp_overlap=True, sharded_loading=True)) == {
        "zero_optimization.overlap_comm": True,
        "deepspeed_config.zero3_init_flag": True,
    }


def test_fsdp1_gets_its_stage_where_accelerate_reads_it(here):
    settings = {"zero": 3, "library": "fsdp1"}
    stack, request = request_for("torchrun t.py", settings=settings, arguments={"fsdp": True})
    assert edits_of(draft_with(stack, request, zero=2))["FSDP_SHARDING_STRATEGY"] == "SHARD_GRAD_OP"


def test_the_first_run_of_an_earlier_release_gives_the_identity_that_it_stored(here):
    settings = SHARDED | {"group_by_length": True}
    _, request = request_for(
        "trl sft", tool="trl", tool_version=None, settings=settings, arguments={"fsdp": True}
    )
    assert request.problem.framework.version is None
    identity = identity_of(request)
    assert identity["framework"] == "transformers" and "job.group_by_length" not in identity
    assert {key for key in identity if "sync" in key} == {"recipe.extra.sync_each_batch"}
    assert identity["baseline"] == {
        "zero": 3,
        "recompute": "full",
        "fused_norm": False,
        "precision": "bf16",
        "extra.sync_each_batch": False,
    }
