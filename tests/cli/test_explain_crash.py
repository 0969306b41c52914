"""`autotune explain` on a command or a config, and on the log of its crash."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from autotune.cli.main import main
from autotune.inputs.machine import host
from autotune.planning.explain import explain_settings
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB
from support.crash_logs import crash_log

EXAMPLE = Path(__file__).parents[2] / "examples/out_of_memory"
TRL = ["trl", "sft", "--config", "sft.yaml"]
LORA = {
    "max_length": 4096,
    "dtype": "bfloat16",
    "use_peft": True,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": False,
}
FITS = LORA | {"gradient_checkpointing": True}
FULL = {"max_length": 4096, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
OPTIMIZER = '  File "torch/optim/adam.py", line 9, in step\n'
LOADING = '  File "modeling_utils.py", line 9, in from_pretrained\n'
EVALUATION = '  File "trainer.py", line 9, in evaluate\n'


@pytest.fixture(autouse=True)
def _without_a_gpu(here, monkeypatch):
    monkeypatch.setattr(host, "gpus", lambda: ())


def explained(config, log=None, *words, command=TRL):
    Path("sft.yaml").write_text(yaml.safe_dump(config))
    Path("crash.log").write_text(log or "")
    return explain_settings(["model=qwen3-8b", *words], command, log=log and "crash.log")


def new_values(fix):
    return {edit.key: edit.new for edit in fix.edits}


def printed(capsys, *words):
    assert main(["explain", *words]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_the_example_ends_with_one_key_to_change(capsys):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    config = yaml.safe_load(Path("sft.yaml").read_text())
    del config["model_name_or_path"]  # which is on the Hub
    Path("sft.yaml").write_text(yaml.safe_dump(config))
    text = printed(capsys, "model=qwen3-8b", "--log", "crash.log", "--", *TRL)
    assert "in the forward pass that is the size of the MLP activations" in text
    assert "Cause: a real shortage. The tensors needed at least 78.75 GiB" in text
    assert text.rpartition("Fix: ")[2].startswith("Set gradient_checkpointing=true in sft.yaml")

    document = json.loads(
        printed(capsys, "sft.yaml", "model=qwen3-8b", "--log=crash.log", "--json")
    )
    assert document["crash"]["measured_gib"]["allocated"] == 78
    assert document["cluster"]["device"] == "h100"
    assert document["fix"]["edits"] == [
        {"key": "gradient_checkpointing", "from": False, "to": True}
    ]


@pytest.mark.parametrize(
    ("config", "cluster", "is_lossy"),
    [
        (LORA, "cluster=rtx4090", False),
        (LORA | {"dtype": "float32"}, "cluster=a100-40gb", False),
        (LORA | {"dtype": "float32"}, "cluster=rtx4090", False),
        (FULL, "cluster=h100", True),
        pytest.param(FULL, "cluster=rtx4090", True, marks=pytest.mark.heavy),
        pytest.param(FULL, "cluster=rtx3060", True, marks=pytest.mark.heavy),
    ],
)
def test_the_edited_config_is_estimated_to_fit_with_the_same_batch(config, cluster, is_lossy):
    words = (cluster, "cluster.devices=1", "cluster.host_memory=16GiB")
    config = config | {"lora_target_modules": "all-linear"}
    before = explained(config, None, *words)
    fix = before.fixes.smallest
    after = explained(config | new_values(fix), None, *words)
    assert after.fixes is None
    assert after.estimate.prediction.fit_probability >= SAFE
    assert after.estimate.prediction.peak_bytes == pytest.approx(fix.estimate.prediction.peak_bytes)
    assert after.estimate.problem.job.global_batch == before.estimate.problem.job.global_batch
    assert bool(fix.consequence) == is_lossy


@pytest.mark.parametrize(
    ("sizes", "cause", "advice"),
    [
        (
            {"requested": 4, "allocated": 30, "unused": 46},
            "fragmentation",
            "Run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and leave your settings",
        ),
        ({"allocated": 30, "others": [48]}, "other_process", "Free the GPU"),
    ],
)
def test_memory_that_can_be_had_back_is_the_cause_only_if_the_run_then_fits(
    capsys, sizes, cause, advice
):
    fitting = explained(FITS, crash_log(**sizes))
    assert (fitting.diagnosis.cause, fitting.fixes) == (cause, None)
    assert f"Fix: {advice}" in printed(
        capsys, "baseline=sft.yaml", "model=qwen3-8b", "--log=crash.log"
    )

    too_large = explained(LORA, crash_log(**sizes))
    assert too_large.diagnosis.cause == "shortage"
    assert new_values(too_large.fixes.smallest) == {"gradient_checkpointing": True}


def test_a_request_that_all_the_unused_memory_could_not_hold_is_a_shortage():
    diagnosis = explained(FITS, crash_log(requested=30, allocated=55, unused=15)).diagnosis
    assert (diagnosis.cause, diagnosis.is_proven_short) == ("shortage", True)


def test_expandable_segments_are_not_advised_to_a_command_that_has_them():
    command = ["PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", *TRL]
    result = explained(FITS, crash_log(requested=4, allocated=30, unused=46), command=command)
    assert result.diagnosis.allocator_setting is None
    assert result.fixes.smallest.edits


def test_the_contexts_of_the_other_ranks_on_gpu_0_are_recognised(capsys):
    explained(FITS, crash_log(allocated=73.5, others=[0.65] * 7))
    text = printed(capsys, "sft.yaml", "model=qwen3-8b", "cluster=h100", "--log=crash.log")
    assert "torch.cuda.set_device(local_rank)" in text


def test_a_log_that_shows_more_than_was_predicted_corrects_the_advice():
    result = explained(FITS, crash_log())
    predicted_bytes = result.diagnosis.predicted_tensors_bytes
    assert result.estimate.fit == "fits"
    assert result.diagnosis.correction == pytest.approx(78.75 * GIB / predicted_bytes)
    fix = result.fixes.smallest
    uncorrected = explained(FITS | new_values(fix), None, "cluster=h100", "cluster.devices=1")
    assert fix.estimate.prediction.peak_bytes > 2 * uncorrected.estimate.prediction.peak_bytes


def test_whole_logits_show_that_the_loss_was_not_chunked():
    result = explained(FITS, crash_log(requested=8 * 4096 * 151936 * 4 / GIB, allocated=70))
    assert result.diagnosis.tensor.name == "logits"
    assert not result.estimate.recipe.fused_loss
    assert new_values(result.fixes.smallest) == {"use_liger_kernel": True}


@pytest.mark.parametrize("frames", [OPTIMIZER, LOADING])
def test_a_smaller_batch_is_no_cure_for_a_phase_that_holds_no_activations(frames):
    fix = explained(FITS, crash_log(frames), "cluster.devices=2").fixes.smallest
    assert fix.estimate.recipe.zero


def test_a_crash_in_evaluation_gets_the_evaluations_key():
    result = explained(FITS, crash_log(EVALUATION))
    [edit] = result.diagnosis.evaluation_edits
    assert (edit.key, edit.new, edit.place) == ("per_device_eval_batch_size", 1, "sft.yaml")
    assert result.fixes is None


def test_one_gpu_is_not_advised_fsdp_which_the_trainer_refuses_there():
    fixes = explained(FULL, crash_log(OPTIMIZER)).fixes
    assert "fsdp" not in new_values(fixes.smallest)
    assert "fsdp" in new_values(fixes.on_more_devices)


def test_the_optimizer_is_not_said_to_allocate_activations():
    assert explained(FITS, crash_log()).diagnosis.tensor.name == "MLP activations"
    assert explained(FITS, crash_log(OPTIMIZER)).diagnosis.tensor is None


def test_an_error_that_the_run_survived_is_said_to_be_one(capsys):
    step = "{'loss': 1.2, 'epoch': 0.1}\n"
    assert not explained(FITS, step + crash_log()).diagnosis.crash.has_later_steps
    explained(FITS, crash_log() + step)
    assert "the run caught this error" in printed(
        capsys, "sft.yaml", "model=qwen3-8b", "log=crash.log"
    )


def test_a_smaller_batch_is_not_advised_after_auto_find_batch_size_gave_up():
    log = "RuntimeError: No executable batch size found, reached zero."
    fix = explained(FITS, log, "cluster=rtx4090", "cluster.devices=1").fixes.smallest
    assert new_values(fix).keys() - {"per_device_train_batch_size", "gradient_accumulation_steps"}


def test_a_request_that_a_cap_refuses_outright_is_blamed_on_the_cap():
    log = (
        "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
        "per_process_memory_fraction limit. Requested size: 2.00 GiB"
    )
    assert explained(FITS, log, "cluster=h100").diagnosis.cause == "memory_cap"


def test_the_message_of_cuda_malloc_async_is_read():
    log = (
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        "Currently allocated     : 22.81 GiB\nRequested               : 896.00 MiB\n"
        "Device limit            : 23.64 GiB\nFree (according to CUDA): 12.00 MiB\n"
        "PyTorch limit (set by user-supplied memory fraction)\n    : 17179869184.00 GiB\n"
    )
    result = explained(FITS, log)
    assert result.estimate.problem.cluster.device == "rtx4090"
    assert result.diagnosis.crash.least_need_bytes == pytest.approx((22.81 + 0.875) * GIB)
    assert result.diagnosis.crash.memory.allowed_bytes is None


def test_without_a_log_a_baseline_gives_only_the_job():
    result = explained(LORA, None, "cluster=h100", "baseline=sft.yaml", command=None)
    assert result.estimate.problem.job.adapter == "lora"
    assert (result.estimate.problem.framework.name, result.estimate.recipe.micro_batch) == (
        "native",
        1,
    )
    assert any("name the file without baseline=" in note for note in result.notes)


def test_a_crash_on_a_t4_is_explained_though_it_only_emulates_bf16():
    result = explained(FITS, crash_log(allocated=13.6, capacity=14.74))
    assert result.estimate.problem.cluster.device == "t4"
    assert new_values(result.fixes.smallest)["load_in_4bit"]


def test_axolotl_is_given_all_the_keys_that_its_lora_needs():
    config = {"base_model": "", "sequence_len": 1024, "micro_batch_size": 1}
    words = ("sft.yaml", "cluster=rtx4090", "cluster.devices=1")
    fix = explained(config, None, *words, command=None).fixes.smallest
    assert new_values(fix).keys() >= {"adapter", "lora_r", "lora_alpha", "lora_target_linear"}
    after = explained(config | new_values(fix), None, *words, command=None)
    assert after.estimate.prediction.peak_bytes == pytest.approx(fix.estimate.prediction.peak_bytes)


def test_a_killed_rank_is_blamed_on_the_host():
    result = explained(FITS, "exitcode  : -9 (pid: 3)", "cluster=h100")
    assert (result.diagnosis.cause, result.fixes) == ("host", None)


def test_a_cluster_that_the_log_contradicts_gives_way():
    result = explained(LORA, crash_log(), "cluster=rtx4090")
    assert result.estimate.problem.cluster.memory_bytes == round(79.19 * GIB)
    assert any("has 79.19 GiB, but rtx4090 has 23.99 GiB" in note for note in result.notes)


def test_our_own_settings_and_megatrons_flags_are_edited_in_their_keys():
    words = ("cluster=h100", "job.adapter=lora", "recipe.micro_batch=4")
    fix = explained({}, crash_log(), *words, command=None).fixes.smallest
    assert [edit.key.partition(".")[0] for edit in fix.edits] == ["recipe"]

    command = (
        "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 --bf16 "
        "--num-attention-heads 32 --seq-length 8192 --vocab-size 128256 --micro-batch-size 4 "
        "--global-batch-size 64 --tensor-model-parallel-size 2 --use-distributed-optimizer"
    )
    [edit] = explain_settings([], command.split(), log="crash.log").fixes.smallest.edits
    assert edit.key.startswith("--")


def test_a_tools_micro_batch_is_advised_with_its_accumulation_steps(capsys):
    Path("crash.log").write_text(crash_log())
    words = (
        "model=llama3-8b framework=trl job.adapter=lora recipe.micro_batch=32 job.global_batch=32"
    )
    text = printed(capsys, *words.split(), "--log=crash.log")
    assert "Set per_device_train_batch_size=16, gradient_accumulation_steps=2:" in text


@pytest.mark.parametrize(
    ("words", "log", "error"),
    [
        (["crash.log", "model=qwen3-8b"], None, "write --log crash.log"),
        ([], "crash.log", "--log needs the run that crashed"),
        (["model=qwen3-8b"], "absent.log", "--log absent.log cannot be read"),
        (["model=qwen3-8b", "log=crash.log"], "cublas.log", "takes one log"),
        (["model=qwen3-8b"], "exabyte.log", "corrupt or negative size"),
        (["model=qwen3-8b"], "cublas.log", "does not give the GPU's capacity"),
    ],
)
def test_what_is_missing_is_named(words, log, error):
    Path("crash.log").write_text(crash_log())
    Path("cublas.log").write_text("RuntimeError: CUBLAS_STATUS_ALLOC_FAILED")
    Path("exabyte.log").write_text("CUDA out of memory. Tried to allocate more than 1EB memory.")
    with pytest.raises(BadInput, match=error):
        explain_settings(words, log=log)
