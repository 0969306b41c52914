"""Exports of jobs at their real sizes have what an expert's launch has."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import completed
from autotune.frameworks.targets import target_named
from autotune.planning import cautions
from autotune.planning.explain import explain
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput
from support.exports import NODE, exported, started_by
from support.large_jobs import DEEPSEEK_ON_A_RACK, LONG_CONTEXT, NVIDIA_H100_LAYOUT
from support.requests import request_of

SMALL = "model=llama3-8b model.layers=12 cluster=h100 cluster.devices=16 job.global_batch=32"
MIXED = "model=llama3-8b cluster=8xh100+8xa100-80gb job.seq_len=2048 job.global_batch=32"


def launch_with(words, **fields):
    """Return the launch of the recipe with these fields, and defaults in the others."""
    request = request_of(words)
    recipe = completed(request.problem, fields, checked=True)
    return target_named(request.problem.framework.target).export(request.run(recipe))


def command_of(launch):
    return " ".join(word for line in launch.command for word in line) + " "


def test_a_long_context_builds_no_mask_and_fsdp_builds_no_whole_model():
    launch = launch_with(f"{LONG_CONTEXT} framework=megatron", tp=8, cp=8, zero=3)
    assert "--no-create-attention-mask-in-dataloader " in command_of(launch)
    assert "--init-model-with-meta-device " in command_of(launch)
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in launch.warnings[0]


def test_experts_on_a_rack_get_what_megatron_asks_for(tmp_path):
    layout = "recipe.tp=1 recipe.cp=1 recipe.pp=4 recipe.vpp=4 recipe.ep=64 recipe.micro_batch=1"
    words = f"{DEEPSEEK_ON_A_RACK} {layout} framework=megatron recipe.moe_dispatcher=hybridep"
    result = exported(words, tmp_path)
    for flag in ("--moe-router-dtype fp32", "--moe-permute-fusion", "--fp8-param-gather"):
        assert f"{flag} " in command_of(result.launch)
    assert "#SBATCH --segment=16\n" in result.files["slurm.sbatch"]
    assert result.launch.environment["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] == "64"
    assert not result.launch.warnings


def test_a_caution_is_avoided_if_the_choice_is_open_and_else_foretold(tmp_path):
    words = f"{SMALL} parallelism=none memory=none recipe.tp=2 framework=megatron"
    stated = exported(f"{words} recipe.zero=3", tmp_path)
    assert stated.estimate.recipe.zero == 3
    assert "FSDP and tp or cp" in stated.warnings[0]

    words = words.replace("h100", "b200") + " recipe.zero=1 recipe.precision=mxfp8"
    assert exported(words, tmp_path).estimate.recipe.fp8_param_gather
    stated = exported(f"{words} recipe.fp8_param_gather=false", tmp_path)
    assert "MXFP8 takes much more memory" in stated.warnings[0]


@pytest.mark.parametrize(("warned_speed", "has_note"), [(110.0, True), (90.0, False)])
def test_a_note_names_the_recipe_that_was_passed_over_only_if_it_is_faster(
    tmp_path, monkeypatch, warned_speed, has_note
):
    def speed(estimate):
        return 100.0 if estimate.recipe.zero == 1 else warned_speed

    # The plan finds FSDP, and a narrower one the distributed optimizer.
    def plan_with_the_highest_zero(requests):
        [request] = requests
        return plan([replace(request, axes=request.axes | {"zero": request.axes["zero"][-1:]})])

    monkeypatch.setattr(cautions, "_speed", speed)
    monkeypatch.setattr(cautions, "plan", plan_with_the_highest_zero)
    words = f"{SMALL} parallelism=none memory=none recipe.tp=2 recipe.zero=1,3 framework=megatron"
    result = exported(words, tmp_path)
    assert result.estimate.recipe.zero == 1
    assert any("recipe.zero=3" in note for note in result.notes) == has_note


def test_nvidias_layout_is_exported_as_it_is(tmp_path):
    result = exported(f"{NVIDIA_H100_LAYOUT} framework=megatron", tmp_path)
    command = command_of(result.launch)
    assert "--recompute-modules mla_up_proj mlp " in command
    assert "--grad-reduce-in-bf16 " in command
    assert "--segment" not in result.files["slurm.sbatch"]


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"recompute": "mlp"}, "--recompute-granularity selective --recompute-modules mlp"),
        ({"pp": 4, "stage_layers": "3/4/5/0"}, "-layout Et*3|t*4|t*5|L"),
        (
            {"pp": 2, "stage_layers": "9/3", "recompute": "full", "stage_recompute": "4/3"},
            "--recompute-method block --recompute-num-layers 4",
        ),
        ({"offload": "optimizer", "offload_share": 0.5}, "--optimizer-offload-fraction 0.5"),
        ({"optimizer_state_dtype": "bf16"}, "-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq"),
    ],
)
def test_megatron_is_told_of(fields, flags):
    assert flags in command_of(launch_with(f"{SMALL} framework=megatron", **fields))


def test_megatron_has_one_count_of_recomputed_layers(tmp_path):
    words = "recipe.pp=2 recipe.vpp=1 recipe.recompute=full recipe.stage_recompute=4/1"
    with pytest.raises(BadInput, match="one count of layers for all chunks"):
        exported(f"{SMALL} framework=megatron {words}", tmp_path)


def test_bridge_gets_overrides_in_its_own_script_or_in_the_users(tmp_path):
    words = f"{SMALL} parallelism=none memory=none recipe.tp=2 framework=megatron-bridge"
    script = exported(words, tmp_path).out / "launch.sh"
    own = started_by(script, "dataset.data_path=corpus.py", **NODE)["argv"]
    start = own.index(str(tmp_path / "tuned_model.py"))
    assert "model.tensor_model_parallel_size=2" in own
    assert not [word for word in own[start:] if word.startswith("--")]
    users = started_by(script, "mine.py", "dataset.data_path=corpus.py", **NODE)["argv"]
    assert users == [*own[:start], "mine.py", *own[start + 1 :]]


def test_bridges_default_of_16_bit_gradients_is_not_silent():
    def to_do(**fields):
        return " ".join(launch_with(f"{SMALL} framework=megatron-bridge", **fields).changes)

    assert "gradients in BF16" in to_do(precision="bf16")
    assert "gradients in BF16" not in to_do(precision="bf16", grad_dtype="fp32")


def test_a_recipe_that_one_release_of_torchtitan_lacks_names_the_other():
    launch = launch_with(f"{SMALL} framework=torchtitan", precision="fp8", scaling="rowwise")
    assert launch.release == "torchtitan 0.3.0"
    assert "0.4 has no FP8" in launch.warnings[0]


@pytest.mark.parametrize("target", ["megatron", "megatron-bridge", "torchtitan"])
def test_the_order_of_the_nodes_puts_each_stage_on_its_pool(target, tmp_path):
    layout = "recipe.pp=2 recipe.tp=1 recipe.cp=1 recipe.stage_devices=a100-80gb/h100"
    result = exported(f"{MIXED} {layout} recipe.micro_batch=1 framework={target}", tmp_path)
    assert "NODE_RANK 0 on a100-80gb, and NODE_RANK 1 on h100" in result.launch.changes[-1]
    first, second = result.files["slurm.sbatch"].split("#SBATCH hetjob\n")
    assert "--constraint=a100-80gb\n" in first
    assert "--constraint=h100\n" in second
    in_slurm = {"MASTER_ADDR": "127.0.0.1", "SLURM_NODEID": "0", "FIRST_NODE_RANK": "1"}
    words = started_by(result.out / "launch.sh", "train.py", **in_slurm)["argv"]
    assert words[1:7] == ["--nproc-per-node", "8", "--nnodes", "2", "--node-rank", "1"]


def test_stages_that_would_share_a_node_with_another_pools_are_refused(tmp_path):
    layout = "recipe.pp=4 recipe.stage_devices=h100/a100-80gb/h100/a100-80gb"
    with pytest.raises(BadInput, match="must fill whole nodes"):
        exported(f"{MIXED} {layout} framework=megatron", tmp_path)


@pytest.mark.parametrize("field", ["tp", "cp"])
def test_the_trainer_has_tp_and_cp_though_its_export_does_not(field, tmp_path):
    words = f"{SMALL} framework=transformers recipe.zero=3 recipe.{field}=2"
    assert explain(request_of(words)).estimate.recipe.values[field] == 2
    with pytest.raises(BadInput, match="the export to transformers has no setting for it"):
        exported(words, tmp_path)


def test_a_refusal_names_the_stated_setting_and_not_one_that_the_plan_chose(tmp_path):
    with pytest.raises(BadInput, match=r"recipe\.cp=2 is illegal: the export to transformers"):
        exported("model=llama3-8b cluster=h100 framework=transformers recipe.cp=2", tmp_path)
