"""`search.history` reads a training's log as one run."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from autotune.cli.main import main
from autotune.inputs.commands.torchtitan import stack as titan_stack
from autotune.inputs.history import logs
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, MIB
from support.exports import run_parser
from support.history import history_of, step_s_of
from support.launches import LLAMA_FLAGS, TORCHRUN, Tuning
from support.tables import as_csv

PLAN = "model=llama3.2-1b cluster=h100 cluster.devices=4 job.seq_len=1024 job.global_batch=32"
BASELINE = "framework=transformers baseline=micro_batch=4,zero=2"
ARGUMENTS = {
    "accumulate_allreduce_grads_in_fp32": True,
    "add_bias_linear": False,
    "bf16": True,
    "ffn_hidden_size": 14336,
    "fp16": False,
    "global_batch_size": 64,
    "group_query_attention": True,
    "hidden_size": 4096,
    "micro_batch_size": 1,
    "normalization": "RMSNorm",
    "num_attention_heads": 32,
    "num_layers": 32,
    "num_query_groups": 8,
    "optimizer": "adam",
    "pipeline_model_parallel_size": 2,
    "position_embedding_type": "rope",
    "recompute_granularity": None,
    "seq_length": 4096,
    "swiglu": True,
    "tensor_model_parallel_size": 2,
    "use_distributed_optimizer": True,
    "vocab_size": None,
    "world_size": 16,
}
VOCAB = " > padded vocab (size: 128256) with 0 dummy tokens (new size: 128256)\n"
OOM = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


def megatron_steps(*times_s, batch=64):
    return "".join(
        f" iteration {step:8}/     100 | elapsed time per iteration (ms): {1000 * time_s:.1f} | "
        f"global batch size: {batch:5} | lm loss: 3.1E+00 |\n"
        for step, time_s in enumerate(times_s, start=1)
    )


def megatron_memory(step, reserved_mib):
    return (
        f"[Rank 0] (after {step} iterations) memory (MB) | allocated: 9.0 | max allocated: 10.0 | "
        f"reserved: 11.0 | max reserved: {reserved_mib}\n"
    )


def megatron_log(rest=None, **changes):
    printed = (ARGUMENTS | changes).items()
    arguments = "".join(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in printed)
    steps = megatron_steps(40, 9, 3, 2.1, 2, 1.9) + megatron_memory(2, 51200)
    return arguments + VOCAB + (steps if rest is None else rest)


def titan_steps(*speeds):
    return "".join(
        f"[rank0]:[titan] - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  9.1000  "
        f"\x1b[33mmemory: 60.00GiB(75.80%)  \x1b[34mtps: {speed:,}  mfu: 35.00%\n"
        for step, speed in enumerate(speeds, start=1)
    )


@pytest.fixture
def read(here):
    def read_one(text, words=PLAN, name="train.log", suffix=""):
        (here / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        [row], notes = history_of(name + suffix, words)
        return row, notes

    return read_one


@pytest.mark.parametrize("name", ["train.log", "slurm-7.out", "output.txt", "stdout"])
def test_megatrons_log_is_a_whole_run_without_its_warm_up(read, name):
    row, notes = read(megatron_log(), name=name)
    problem, recipe = row.problem, row.recipe
    assert (problem.model.layers, problem.model.kv_heads, problem.model.vocab) == (32, 8, 128256)
    assert not problem.model.mlp_bias
    assert (problem.job.seq_len, problem.job.global_batch) == (4096, 64)
    assert (problem.framework.name, problem.cluster.label) == ("megatron", "16 x h100")
    assert (recipe.tp, recipe.pp, recipe.zero, recipe.recompute) == (2, 2, 1, "none")
    assert step_s_of(row) == pytest.approx(2)
    assert (row.reserved_bytes, row.memory_stage) == (51200 * MIB, "first")
    assert "does not state its device. That is taken" in notes


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_log_from_windows_reads_the_same(read, encoding):
    assert read(megatron_log().replace("\n", "\r\n").encode(encoding)) == read(megatron_log())


def test_a_log_from_a_web_page_reads_the_same(read):
    assert read(megatron_log().replace(" ", "\N{NO-BREAK SPACE}")) == read(megatron_log())


@pytest.mark.parametrize("steps", ["", megatron_steps(9, 2, 2), megatron_steps(*[2] * 400)])
def test_a_crash_for_lack_of_memory_is_an_oom(read, steps):
    row, _ = read(megatron_log(steps + OOM))
    assert (row.fitted, row.timed) == (False, False)


def test_the_end_of_a_long_log_is_read_too(read, monkeypatch):
    monkeypatch.setattr(logs, "HEAD_BYTES", 4000)
    assert read(megatron_log(megatron_steps(*[2] * 99) + OOM))[0].fitted is False


def test_a_job_that_started_several_times_is_read_from_its_last_start_with_steps(read):
    attempts = (
        megatron_log(megatron_steps(*[5] * 300) + megatron_memory(2, 70000), micro_batch_size=4),
        megatron_log(micro_batch_size=2),
        megatron_log("", micro_batch_size=1),
    )
    start = "------------------------ arguments ------------------------\n"
    row, _ = read("".join(start + attempt for attempt in attempts))
    assert (row.recipe.micro_batch, row.reserved_bytes) == (2, 51200 * MIB)
    assert step_s_of(row) == pytest.approx(2)


@pytest.mark.parametrize(("runs", "names_a_cause"), [(1, False), (2, True)])
def test_it_takes_two_ooms_to_name_a_cause(here, capsys, runs, names_a_cause):
    for run in range(runs):
        (here / f"{run}.log").write_text(megatron_log(OOM))
    command = "plan model=llama3-8b cluster=h100 cluster.devices=16 framework=megatron"
    assert main([*command.split(), "search.history=."]) == 0
    notes = " ".join(capsys.readouterr().err.split())
    assert ("activations are" in notes) == names_a_cause


def test_an_oom_that_the_run_got_over_is_none(read):
    assert read(megatron_log(OOM + megatron_steps(9, 2, 2)))[0].fitted


def test_a_peak_from_before_the_optimizer_had_state_is_not_used(read):
    row, notes = read(megatron_log(megatron_memory(1, 30000) + megatron_steps(9, 2, 2)))
    assert row.timed
    assert not row.has_peak
    assert "first step alone" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (megatron_log(megatron_steps(40)), "No two of its lines give a step's time"),
        (megatron_log(megatron_steps(2, 2, batch=8)), "global batch of 8"),
        (megatron_log(hidden_size="wide"), "train.log"),
        (titan_steps(100, 6000), "does not state its recipe.*baseline="),
        ("Running with configs: {\n  'training':\n" + OOM, "cut short"),
        ("hello\n", "No two of its lines"),
    ],
)
def test_a_log_that_is_no_run_is_refused_with_the_reason(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_a_folders_logs_are_read_and_its_bad_ones_named(here):
    (here / "a.log").write_text(megatron_log())
    (here / "b.log").write_text(megatron_log(OOM, micro_batch_size=4))
    (here / "c.log").write_text("hello")
    rows, notes = history_of(".", PLAN)
    assert [row.fitted for row in rows] == [True, False]
    assert "c.log: No two of its lines" in notes


def test_a_plan_for_two_devices_must_be_told_a_logs_own(here, capsys):
    (here / "train.log").write_text(megatron_log())
    words = ["plan", *PLAN.split(), "cluster=h100,a100-80gb", "parallelism=none", "--json"]
    assert main([*words, "search.history=train.log"]) == 2
    assert "search.history=train.log@h100" in capsys.readouterr().err
    assert main([*words, "framework=deepspeed", "search.history=train.log@a100-80gb"]) == 0
    clusters = json.loads(capsys.readouterr().out)["clusters"]
    corrected = {entry["device"]: entry["best"]["corrected_by_runs"] for entry in clusters}
    assert corrected == {"h100": 0, "a100-80gb": 1}


def test_predict_takes_a_logs_device_from_the_table(here, capsys):
    (here / "train.log").write_text(megatron_log())
    row = {"layers": 4, "hidden": 512, "heads": 8, "ffn_hidden": 2048, "vocab": 32000}
    row |= {"seq_len": 512, "global_batch": 8, "device": "b200", "devices": 1}
    (here / "runs.csv").write_text(as_csv(row))
    assert main(["predict", "runs.csv", "search.history=train.log"]) == 0
    assert "corrects the predictions of 1 of 1 row" in capsys.readouterr().err


def test_torchtitans_log_without_its_config_gives_the_device_and_the_steps(read):
    head = (
        "[rank0]:Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]\n"
        "[rank0]:CUDA capacity: NVIDIA A100-SXM4-80GB with 79.14GiB memory\n"
    )
    row, notes = read(head + titan_steps(100, 5000, 6100, 6100), f"{PLAN} baseline=zero=3")
    assert (row.problem.cluster.label, row.problem.framework.name) == (
        "8 x a100-80gb",
        "torchtitan",
    )
    assert (row.tokens_per_s_per_device, row.reserved_bytes) == (pytest.approx(6100), 60 * GIB)
    assert row.recipe.zero == 3
    assert "its model, sequence length, global batch or recipe" in notes


def test_the_config_of_an_earlier_torchtitan_is_read_by_its_own_keys(read):
    config = {
        "model": {"name": "llama3", "flavor": "8B"},
        "training": {"batch_size": 2, "seq_len": 8192, "compile": True},
        "parallelism": {"data_parallel_shard_degree": 8},
        "activation_checkpoint": {"mode": "full"},
    }
    row, _ = read(f"Running with configs: {json.dumps(config, indent=2)}\n{titan_steps(9, 6000)}")
    recipe = row.recipe
    assert (recipe.micro_batch, recipe.compile, recipe.recompute) == (2, True, "full")
    assert (row.problem.model.hidden, row.problem.job.global_batch) == (4096, 16)


def test_a_trainers_summary_gives_its_peak_and_a_slow_steps_time(read):
    results = {
        "train_samples_per_second": 0.437,  # 32 sequences in 73.2 s
        "train_steps_per_second": 0.014,
        "before_init_mem_gpu": 2 * GIB,
        "init_mem_gpu_alloc_delta": 0,
        "train_mem_gpu_alloc_delta": 6 * GIB,
        "train_mem_gpu_peaked_delta": 12 * GIB,
    }
    row, notes = read(json.dumps(results), f"{PLAN} {BASELINE}", "all_results.json")
    assert (row.problem.job.global_batch, row.allocated_bytes) == (32, 20 * GIB)
    assert step_s_of(row) == pytest.approx(73.2, rel=0.001)
    assert "mean of the whole run" in notes


def test_the_batch_sizes_in_a_trainers_log_outrank_the_commands(read):
    text = (
        "  Instantaneous batch size per device = 16\n"
        "  Total train batch size (w. parallel, distributed & accumulation) = 1,024\n"
        "  Gradient Accumulation steps = 8\n"
        "{'train_runtime': '40', 'train_samples_per_second': '256', "
        "'train_steps_per_second': '0.25', 'epoch': '1'}\n"
    )
    row, _ = read(text, f"{PLAN} {BASELINE}")
    assert (row.recipe.micro_batch, row.recipe.zero) == (16, 2)
    assert (row.problem.job.global_batch, row.problem.cluster.devices) == (1024, 8)
    assert step_s_of(row) == pytest.approx(4)


def assert_same_run(row, tuning):
    unnamed = {"name": "", "approximate": None}
    assert replace(row.problem.model, **unnamed) == replace(tuning.problem.model, **unnamed)
    assert row.recipe == tuning.baseline
    assert row.problem.job.tokens_per_step == tuning.problem.job.tokens_per_step
    assert row.problem.cluster.devices == tuning.problem.cluster.devices


@pytest.mark.heavy
def test_what_the_real_megatron_prints_is_the_run_of_its_command(read, here):
    base = f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1 --global-batch-size 64"
    commands = [
        f"{base} --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer",
        f"{base} --num-experts 8 --expert-model-parallel-size 4 --moe-layer-freq [0]*2+[1]*30 "
        "--moe-grouped-gemm --moe-token-dispatcher-type alltoall --pipeline-model-parallel-size 2 "
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ]
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    launches = [{"argv": command.split(), "env": environment} for command in commands]
    _, printed = run_parser("megatron", launches, here)
    heads = printed.split("end of arguments")[:-1]
    for command, head in zip(commands, heads, strict=True):
        assert_same_run(read(f"{head}\n{megatron_steps(9, 2)}")[0], Tuning(command))


@pytest.mark.heavy
def test_what_the_real_torchtitan_prints_is_the_run_of_its_command(read, here):
    base = "torchrun --nproc_per_node 8 -m torchtitan.train --debug.print-config"
    commands = [
        f"{base} --module llama3 --config llama3_8b --parallelism.tensor-parallel-degree 2",
        f"{base} --module llama3 --config llama3_debugmodel_float8 activation-checkpoint:full",
        f"{base} --module deepseek_v3 --config deepseek_v3_debugmodel activation-checkpoint:none",
    ]
    launches = [{"argv": command.split(), "env": {}} for command in commands]
    findings, _ = run_parser("torchtitan_log", launches, here)
    for command, found in zip(commands, findings, strict=True):
        assert "error" not in found, found["error"]
        lines = "\n".join(found["log"]).splitlines()
        head = "".join(f"[rank0]:{line}\n[rank1]:{line}\n" for line in lines)
        with mock.patch.object(titan_stack, "resolved_config", return_value=found["tree"]):
            assert_same_run(read(head + titan_steps(9, 6000))[0], Tuning(command))
