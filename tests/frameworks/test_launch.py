"""An export's scripts run in a real shell, and its folder keeps what the user has edited."""

import subprocess
from dataclasses import replace

import pytest

from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.legality import check_exportable
from autotune.planning.export import export
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput
from support.exports import NODE, exported, started_by
from support.requests import request_of

NODES = (
    "model=llama3-8b cluster=h100 cluster.devices=16 "
    "job.seq_len=2048 job.global_batch=32 recipe.cp=1"
)
HOSTILE = "a b'c\"$(touch ran)`touch ran`;\n é"
SLURM = {
    "scontrol": "#!/bin/sh\nprintf 'node7\\nnode8\\n'\n",
    "srun": '#!/bin/sh\nshift 2\nSLURM_NODEID=1 exec "$@"\n',
}


def after(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_slurm_starts_each_node_and_names_and_paths_stay_text(target, here):
    request = request_of(f"{NODES} framework={target}")
    problem = replace(request.problem, model=replace(request.problem.model, name=HOSTILE))
    result = export(replace(request, problem=problem, out=str(here / HOSTILE)))
    allocation = {"SLURM_JOB_NODELIST": "node[7-8]", "SLURM_CPUS_ON_NODE": "64", "NODE_RANK": "5"}
    script = result.out / "slurm.sbatch"
    words = started_by(script, HOSTILE, HOSTILE, programs=SLURM, **allocation)["argv"]
    if target == "transformers":
        flags = ("--machine_rank", "--main_process_ip")
    else:
        flags = ("--node-rank", "--master-addr")
    assert [after(flag, words) for flag in flags] == ["1", "node7"]
    assert words.count(HOSTILE) == 2
    assert not list(here.rglob("ran"))
    assert "#SBATCH --nodes=2\n" in result.files["slurm.sbatch"]


def test_several_nodes_need_an_address_and_a_script_needs_a_name(tmp_path):
    script = exported(f"{NODES} framework=megatron", tmp_path).out / "launch.sh"
    for arguments, environment, message in [
        (["x.py"], {"NODE_RANK": "0"}, "MASTER_ADDR"),
        ([], NODE, "script first"),
    ]:
        with pytest.raises(subprocess.CalledProcessError) as error:
            started_by(script, *arguments, **environment)
        assert message in error.value.stderr


@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name != "native"])
@pytest.mark.parametrize(
    "job", [NODES, "model=llama3-8b cluster=rtx4090 cluster.devices=2 job.global_batch=4"]
)
def test_a_plan_proposes_only_what_can_be_exported(target, job):
    wide_search = "memory=all precision=all plan.top=300 cluster.host_memory=512GiB"
    if target == "megatron":  # Its gradients stay on the device, and fit these only in 16 bits.
        wide_search += " recipe.grad_dtype=bf16"
    planned = plan([request_of(f"{job} framework={target} {wide_search}")])
    assert planned.answers
    lossy = [choice.estimate for choice in planned.clusters[0].lossy]
    for estimate in [*planned.answers, *lossy]:
        check_exportable(estimate.problem, estimate.recipe)


@pytest.mark.parametrize("words", ["model.qkv_bias=true", "recipe.optimizer=muon"])
def test_a_plan_that_cannot_be_exported_says_so(words):
    assert "has no export" in plan([request_of(f"{NODES} framework=torchtitan {words}")]).notes[-1]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("framework=megatron recipe.recompute=selective", "megatron does not have it"),
        (
            "framework=megatron recipe.pp=2 recipe.offload=activations",
            "a pipeline cannot offload activations",
        ),
        ("framework=megatron job.adapter=lora", "job.adapter=lora"),
        (
            "framework=torchtitan recipe.precision=fp8 recipe.scaling=tensorwise",
            "fp8 is scaled by row",
        ),
        ("framework=torchtitan model.qkv_bias=true", "biases"),
        (
            "framework=transformers recipe.zero=1 recipe.micro_batch=1 model.layers=4",
            "DDP is zero=0",
        ),
        ("framework=nanotron", "framework=nanotron has no export"),
    ],
)
def test_what_cannot_be_exact_is_refused_and_nothing_is_written(words, reason, tmp_path):
    with pytest.raises(BadInput, match=reason):
        exported(f"{NODES} {words}", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_only_a_changed_layout_is_warned_of(tmp_path):
    job = f"{NODES} framework=megatron recipe.tp=2 recipe.pp=1 recipe.zero=1 baseline.micro_batch=1"
    assert not any("checkpoint" in warning for warning in exported(job, tmp_path).warnings)
    assert "with tp 4 -> 2." in exported(f"{job} baseline.tp=4", tmp_path).warnings[-1]


def test_a_file_that_the_user_edited_is_kept_and_a_stale_one_is_not(tmp_path):
    job = f"{NODES} framework=transformers"
    exported(f"{job} job.adapter=qlora", tmp_path)
    (tmp_path / "peft.json").write_text("mine")
    exported(job, tmp_path)
    assert not (tmp_path / "nf4.json").exists()
    with pytest.raises(BadInput, match=r"peft\.json is yours"):
        exported(f"{job} job.adapter=lora", tmp_path)
    assert (tmp_path / "peft.json").read_text() == "mine"
