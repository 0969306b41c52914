"""A user's command runs as real processes, to test its log, its ending and its process tree."""

import json
import shlex
from contextlib import closing
from textwrap import dedent

import psutil
import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.excerpts import excerpt_of
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.run import PruningPoint
from autotune.schema.units import GIB, MIB
from autotune.tuning.runners.command import running_command
from autotune.tuning.runners.command.pool import CommandPool
from support.commands import still_running

JOB = [
    "model=gpt2",
    "cluster=h100",
    "cluster.devices=2",
    "job.seq_len=1024",
    "job.global_batch=8",
    "trainer.steps=5",
]
PRELUDE = """
import json, os, signal, subprocess, sys, time
def steps(*numbers, **figures):
    for number in numbers:
        step = {"step": number, "step_time_s": 0.5, "peak_gib": 3} | figures
        print(json.dumps({"autotune": step}))
"""
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def outcome_of(
    folder, code, *words, launcher="{python}", arguments="", timeout_s=120, pruning_point=None
):
    script = folder / "train.py"
    script.write_text(PRELUDE + dedent(code))
    command = f"{launcher} {shlex.quote(str(script))} {arguments}"
    request = load_request([*JOB, f"trainer.command={command}", *words])
    with closing(CommandPool(request, folder)) as pool:
        pool.submit(0, request.run(Recipe(precision="bf16")), timeout_s, pruning_point)
        return next(update for _, update in pool.updates() if isinstance(update, Outcome))


def outcome_of_log(folder, lines, *words):
    return outcome_of(folder, f"sys.stdout.write({''.join(lines)!r})", *words)


def test_it_is_stopped_after_enough_steps_and_its_log_is_kept(here):
    code = """
        print("on stderr", file=sys.stderr)
        steps(1, 2, step_time_s=9)
        steps(3, step_time_s=1); steps(4, step_time_s=2); steps(5, step_time_s=6)
        time.sleep(600)
    """
    outcome = outcome_of(here, code)
    figures, log = outcome.figures, (here / outcome.launched.log).read_text()
    assert outcome.status == "ok"
    assert (figures.step_time_s, figures.peak_bytes, figures.evidence) == (2, 3 * GIB, "measured")
    assert figures.tokens_per_s_per_device == 8 * 1024 / 2 / 2
    assert "on stderr" in log
    assert '"step": 5' in log
    assert "autotune is stopping this run" in log


def test_each_run_has_an_empty_scratch_folder_and_the_recipe(here):
    code = """
        assert os.listdir(sys.argv[1]) == []
        assert os.environ["RANKS"] == "2" and sys.argv[3] == "$HOME"
        open(os.path.join(sys.argv[1], "checkpoint"), "w").write(open(sys.argv[2]).read())
        steps(1, 2, 3, 4, 5)
    """
    options = {"launcher": "RANKS={devices} {python}", "arguments": "{scratch} {recipe} $HOME"}
    for name in ("00", "00-2"):
        outcome = outcome_of(here, code, **options)
        assert (outcome.status, outcome.launched.log) == ("ok", f"trials/{name}/log.txt")
        recipe = json.loads((here / "trials" / name / "scratch/checkpoint").read_text())
        assert (recipe["precision"], recipe["accumulation_steps"]) == ("bf16", 4)


def torchtitan_line(step, tps, gib):
    return (
        f"[rank0]:[titan] 2026-01-01 10:00:00,000 - root - INFO - "
        f"\x1b[31mstep: {step:2}  \x1b[32mloss:  7.12345  "
        f"\x1b[38;2;180;60;0mgrad_norm:  1.2345  "
        f"\x1b[38;2;54;234;195mmemory: {gib:5.2f}GiB(52.03%)  "
        f"\x1b[34mtps: {tps:,}  \x1b[36mtflops: 377.10  \x1b[35mmfu: N/A\x1b[39m\n"
    )


def megatron_lines(step, batch=8):
    return (
        f" [2026-01-01 10:00:00.000000] iteration {step:8d}/     100 | "
        "consumed samples:          320 | elapsed time per iteration (ms): 250.0 | "
        f"learning rate: 3.000000E-04 | global batch size: {batch:5d} | "
        "lm loss: 7.123450E+00 | loss scale: 1.0 | grad norm: 1.234 | "
        "number of skipped iterations:   0 |\n"
        f"[Rank 0] (after {step} iterations) memory (MB) | "
        "allocated: 100.00 | max allocated: 200.00 | reserved: 300.00 | max reserved: 4096.00\n"
    )


def test_torchtitan_counts_the_slowest_and_fullest_rank_and_no_validation(here):
    validation = "validate step:  4  loss:  7.1234  memory:  1.00GiB(1.00%)  tps: 16\n"
    lines = [
        torchtitan_line(step, *rank)
        for step in range(1, 6)
        for rank in ((16_384, 41.25), (8_192, 9))
    ]
    outcome = outcome_of_log(here, [*lines[:8], validation, *lines[8:]])
    assert [step.time_s for step in outcome.steps] == [0.5] * 5
    assert (outcome.figures.peak_bytes, outcome.steps[-1].loss) == (41.25 * GIB, 7.12345)


def test_torchtitans_older_name_for_its_speed_is_read(here):
    lines = [torchtitan_line(step, 8_192, 9).replace("tps", "wps") for step in range(1, 6)]
    assert outcome_of_log(here, lines).figures.step_time_s == 0.5


def test_megatron_may_log_in_seconds(here):
    lines = [megatron_lines(step).replace("(ms): 250.0", "(s): 1.75") for step in range(1, 6)]
    assert outcome_of_log(here, lines).figures.step_time_s == 1.75


def test_megatron_bridge_logs_its_memory_in_decimal_gigabytes(here):
    memory = (
        "[Rank 0] (after 1 iterations) memory (GB) | mem-allocated-gigabytes: 1.5 | "
        "mem-reserved-gigabytes: 2.0 | mem-max-allocated-gigabytes: 3.25 | "
        "mem-max-active-gigabytes: 3.3 | mem-max-reserved-gigabytes: 4.125 | mem-alloc-retires: 0\n"
    )
    steps = [megatron_lines(step).splitlines(keepends=True)[0] for step in range(1, 6)]
    outcome = outcome_of_log(here, [steps[0], memory, *steps[1:]])
    assert outcome.figures.peak_bytes == 4_125_000_000


def test_megatron_counts_from_a_resumed_checkpoint(here):
    outcome = outcome_of_log(here, map(megatron_lines, range(71, 80)))
    assert (outcome.figures.step_time_s, outcome.figures.peak_bytes) == (0.25, 4096 * MIB)
    assert [(step.number, step.loss, step.grad_norm) for step in outcome.steps[3:]] == [
        (number, 7.12345, 1.234) for number in (4, 5)
    ]


def test_another_global_batch_is_a_failure(here):
    outcome = outcome_of_log(here, [megatron_lines(step, batch=16) for step in range(1, 6)])
    assert (outcome.status, outcome.figures) == ("failed", None)
    assert "global batch of 16" in outcome.message


def test_deepspeed_logs_from_its_third_step_and_only_allocated_memory(here):
    line = (
        "epoch=0/micro_step=8/global_step={}, RunningAvgSamplesPerSec=189.14, "
        "CurrSamplesPerSec=32.0, MemAllocated=0.49GB, MaxMemAllocated=5.0GB\n"
    )
    outcome = outcome_of_log(here, map(line.format, (3, 4, 5)))
    assert [step.number for step in outcome.steps] == [3, 4, 5]
    assert [step.warmup for step in outcome.steps] == [False] * 3
    assert (outcome.figures.step_time_s, outcome.figures.evidence) == (0.25, "measured/projected")
    assert 5 * GIB < outcome.figures.peak_bytes < 6 * GIB


def test_deepspeeds_pipeline_has_no_memory_so_the_peak_is_predicted(here):
    line = "steps: {} loss: 7.1234 iter time (s): 0.750 samples/sec: 10.667\n"
    figures = outcome_of_log(here, map(line.format, range(1, 6))).figures
    assert (figures.step_time_s, figures.evidence) == (0.75, "measured/predicted")
    assert figures.peak_bytes > GIB


def test_a_pattern_reads_a_progress_bar_and_memory_from_another_line(here):
    pattern = r"trainer.pattern=(?P<tokens_per_s>[\d,]+) tok/s|mem (?P<peak_mib>\d+)"
    outcome = outcome_of_log(
        here, ["mem 700\n", megatron_lines(1), *["\r 16,384 tok/s"] * 5], pattern
    )
    assert len(outcome.steps) == 5
    assert (outcome.figures.step_time_s, outcome.figures.peak_bytes) == (0.5, 700 * MIB)


def test_noise_in_a_log_is_passed_over(here):
    code = r"""
        sys.stdout.buffer.write(b"\xff\xfe\0" + b"x" * 100_000 + b"\n")
        print('{"autotune": {"step": 1, oops}}')
        for time_s in ("soon", None, -1, 0, float("nan"), 1e999, [1]):
            steps(1, step_time_s=time_s)
        print("RuntimeError: the hub is down, so the cache is used")
        steps(1, 2, 3, 4, 5)
    """
    outcome = outcome_of(here, code)
    assert (outcome.status, [step.time_s for step in outcome.steps]) == ("ok", [0.5] * 5)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        (f"steps(1); sys.exit({OOM!r})", "oom", "Tried to allocate 2.00 GiB"),
        (
            f"print('RuntimeError: Connection closed by peer'); sys.exit({OOM!r})",
            "oom",
            "CUDA out of memory",
        ),
        (f"steps(1, 2, 3); print({OOM!r})", "oom", "CUDA out of memory"),
        (f"print({OOM!r}); steps(1, 2, 3, 4, 5)", "ok", ""),
        (f"print({OOM!r})\nsteps(1)\nraise KeyError('later')", "failed", "KeyError: 'later'"),
        (
            "steps(1, 2, 3); raise ValueError('bad shard')",
            "failed",
            "status 1. ValueError: bad shard",
        ),
        ("print('tuned to avoid running out of memory'); sys.exit(3)", "failed", "status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "failed", "signal 9"),
        ("print('done')", "failed", "set trainer.pattern"),
        ("steps(1, 2)", "failed", "Let it run trainer.steps steps"),
        ("steps(1, 2, 3)", "ok", ""),
        ("steps(1, 2, 3, 4, 5); sys.exit('no room for the checkpoint')", "ok", ""),
        (
            "print('OutOfMemoryError: out of resource: triton_mm'); sys.exit(3)",
            "failed",
            "status 3",
        ),
        ("steps(1, 2, 3, loss=1); steps(3, loss=float('nan'))", "rejected", "not finite"),
        ("steps(1, 2, 3, 4, 5, loss=float('nan'))", "rejected", "not finite"),
    ],
)
def test_endings(here, code, status, message):
    outcome = outcome_of(here, code)
    assert (outcome.status, outcome.of_host) == (status, False)
    assert message in outcome.message


def test_the_hosts_memory_is_not_the_devices(here):
    outcome = outcome_of(here, "raise MemoryError")
    assert (outcome.status, outcome.of_host) == ("oom", True)


def test_a_program_that_cannot_start(here):
    outcome = outcome_of(here, "", launcher="./missing")
    assert outcome.status == "failed"
    assert "./missing cannot be started" in outcome.message


@pytest.mark.parametrize("code", ["time.sleep(600)", "while True: print('waiting')"])
def test_a_deadline(here, code):
    outcome = outcome_of(here, code, timeout_s=0.5)
    assert outcome.status == "timeout"
    assert "trainer.timeout_s" in outcome.message


def test_ranks_that_hang_after_an_oom_do_not_wait_for_the_deadline(here, monkeypatch):
    monkeypatch.setattr(running_command, "OOM_GRACE_S", 0.2)
    assert outcome_of(here, f"print({OOM!r}); time.sleep(60); steps(1, 2, 3, 4, 5)").status == "oom"


def test_a_slow_run_is_pruned(here):
    always_prune = PruningPoint(4, lambda steps: True)
    outcome = outcome_of(here, "steps(1, 2, 3, 4); time.sleep(600)", pruning_point=always_prune)
    assert (outcome.status, len(outcome.steps)) == ("pruned", 4)


TREE = """
    child = "import os, signal, time; {}; print(os.getpid(), flush=True); time.sleep(600)"
    for start in {}:
        words = [sys.executable, "-c", child.format(start)]
        started = subprocess.Popen(words, stdout=subprocess.PIPE)
        print("pid", int(started.stdout.readline()))
    print("pid", os.getpid())
    steps(1, 2, 3, 4, 5)
    {}
"""


@pytest.mark.parametrize(
    ("starts", "end"),
    [
        (["pass", "os.setsid()", "os.fork() and os._exit(0); os.setsid()"], "time.sleep(600)"),
        (["pass", "os.fork() and os._exit(0); os.setsid()"], "os._exit(0)"),
        pytest.param(
            ["signal.signal(signal.SIGTERM, signal.SIG_IGN)"],
            "time.sleep(600)",
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["stopped", "exits", "ignores SIGTERM"],
)
def test_no_process_is_left(here, starts, end):
    log = (here / outcome_of(here, TREE.format("{}", starts, end)).launched.log).read_text()
    pids = [int(line.split()[1]) for line in log.splitlines() if line.startswith("pid")]
    assert len(pids) == len(starts) + 1
    assert not still_running(
        [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout_s=0
    )


@pytest.mark.heavy
def test_one_ranks_oom_under_torchrun(here):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        steps(1)
        if dist.get_rank():
            torch.empty(2**60, dtype=torch.uint8)
        dist.barrier()
    """
    launcher = (
        "{python} -m torch.distributed.run --nproc-per-node 2 "
        "--master-addr 127.0.0.1 --master-port {port}"
    )
    outcome = outcome_of(here, code, "cluster=cpu", launcher=f"GLOO_SOCKET_IFNAME=lo {launcher}")
    assert (outcome.status, outcome.of_host) == ("oom", False)
    assert "DefaultCPUAllocator" in outcome.message


def test_the_meter_logs_each_steps_loss_time_and_memory(here):
    code = """
        import torch
        from autotune.trainers.meter import log_step
        held = torch.ones(2**28, dtype=torch.uint8)
        for step in range(5):
            time.sleep(0.02)
            log_step(torch.tensor(7.0 - step, requires_grad=True))
    """
    outcome = outcome_of(here, code, "cluster=cpu")
    assert [step.loss for step in outcome.steps] == [7, 6, 5, 4, 3]
    assert outcome.figures.step_time_s >= 0.02  # a sleep is never shorter
    assert 2**28 < outcome.figures.peak_bytes < 8 * GIB


@pytest.mark.heavy
@pytest.mark.parametrize("factor", ["1", "nan"])
def test_the_callback_logs_optimizer_steps_of_the_real_trainer_and_shows_a_nan(here, factor):
    code = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        from autotune.trainers.callback import LogSteps
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32))
        model.register_forward_hook(lambda *_: print("a forward pass"))
        weight = model.lm_head.weight
        weight.register_hook(lambda grad: grad * float(sys.argv[2]))
        data = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 64
        settings = TrainingArguments(
            sys.argv[1],
            max_steps=10**6,
            gradient_accumulation_steps=3,
            use_cpu=True,
            report_to="none",
        )
        Trainer(model, settings, train_dataset=data, callbacks=[LogSteps()]).train()
    """
    outcome = outcome_of(
        here,
        code,
        "cluster=cpu",
        launcher="HF_HUB_OFFLINE=1 {python}",
        arguments="{scratch} " + factor,
    )
    if factor == "nan":
        assert (outcome.status, outcome.message) == ("rejected", "The loss is not finite.")
        return
    assert (outcome.status, len(outcome.steps), outcome.figures.evidence) == ("ok", 5, "measured")
    first_two_steps = (here / outcome.launched.log).read_text().partition('"step": 2,')[0]
    assert first_two_steps.count("a forward pass") == 6


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", True),
        ("sys.exit('torch.distributed.DistBackendError: NCCL error: remote process exited')", True),
        ("sys.exit('srun: error: Node failure on n7')", True),
        ("steps(1, 2, step_time_s=0.01); time.sleep(600)", True),
        ("steps(1, 2, step_time_s=100); time.sleep(600)", False),
        ("time.sleep(600)", False),
        ("sys.exit('ValueError: no tokenizer\\nRuntimeError: Connection closed by peer')", False),
        (f"print({OOM!r}); os.kill(os.getpid(), signal.SIGKILL)", False),
    ],
)
@pytest.mark.heavy
def test_which_endings_are_infrastructure_failures(here, code, expected):
    outcome = outcome_of(here, code, timeout_s=3 if "sleep" in code else 120)
    assert outcome.of_machine == expected


@pytest.mark.parametrize(
    "whom", ["os.getpid()", "os.getppid()"], ids=["the script", "its supervisor"]
)
def test_a_sigterm_is_no_fault_of_the_recipe_and_leaves_no_process(here, whom):
    outcome = outcome_of(
        here, f"print(os.getpid()); os.kill({whom}, signal.SIGTERM); time.sleep(600)"
    )
    assert (outcome.status, outcome.of_machine) == ("failed", True)
    pid = int((here / outcome.log).read_text().split()[0])
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    "then", ["os.kill(os.getpid(), signal.SIGSTOP)", "while True: print(); time.sleep(0.05)"]
)
def test_a_hang_is_noticed_from_the_step_times(here, then):
    outcome = outcome_of(
        here, f"steps(1, 2, 3, step_time_s=0.01)\n{then}", "trainer.hang_s=0.3", timeout_s=3600
    )
    assert (outcome.status, outcome.of_machine) == ("timeout", True)
    assert outcome.message.startswith("It hung: step 3 took 10.0 ms")


def test_a_pause_of_a_few_steps_is_no_hang(here):
    outcome = outcome_of(here, "steps(1, 2, 3); time.sleep(1); steps(4, 5)", "trainer.hang_s=0.1")
    assert outcome.status == "ok"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "steps(1, 2, 3, 4, 5, loss=1, grad_norm=float('nan'))",
            "The gradient norm is not finite.",
        ),
        ("steps(1, 2, 3, 4, 5, grad_norm='inf')", "The gradient norm is not finite."),
        ("steps(1, 2, loss=1); steps(3, 4, 5, loss=None)", "The loss is not finite."),
        ("steps(1, 2, 3, 4, 5, loss=None)", ""),  # as a script that has no loss to give
        # One pipeline stage has no loss to give.
        ("for step in range(1, 6): steps(step, loss=1); steps(step, loss=None)", ""),
        ("steps(1, grad_norm=float('inf')); steps(2, 3, 4, 5, grad_norm=1)", ""),
    ],
)
def test_a_run_that_diverges_is_rejected(here, code, message):
    outcome = outcome_of(here, code)
    assert (outcome.status, outcome.message) == ("rejected" if message else "ok", message)


def test_a_null_loss_is_a_nan_if_the_scripts_other_runs_have_one(here):
    (here / "train.py").write_text(
        PRELUDE + "steps(1, 2, 3, 4, 5, loss=1 if sys.argv[1] == '1' else None)"
    )
    request = load_request([*JOB, "trainer.command={python} train.py {micro_batch}"])
    statuses = []
    with closing(CommandPool(request, here)) as pool:
        for size in (1, 2):
            pool.submit(size, request.run(Recipe(precision="bf16", micro_batch=size)), 120)
            *_, (_, outcome) = pool.updates()
            statuses.append(outcome.status)
    assert statuses == ["ok", "rejected"]


def test_a_flood_of_output_hides_neither_a_step_nor_the_cause(here):
    flood = "print('a line of debugging output\\n' * 400_000, end='')"
    outcome = outcome_of(
        here, f"{flood}; steps(1, 2); {flood}; steps(3); {flood}; sys.exit({OOM!r})"
    )
    assert (outcome.status, len(outcome.steps)) == ("oom", 3)
    excerpt = excerpt_of(here / outcome.log, MIB)
    assert len(excerpt) < 1.01 * MIB
    assert excerpt.startswith("a line") and excerpt.strip().endswith(OOM)


@pytest.mark.parametrize(
    ("words", "visible", "status"),
    [([], "0,1", "failed"), ([], "2,0", "oom"), (["cluster.memory=50GiB"], "0,1", "oom")],
    ids=["in use", "another GPU is", "shared on purpose"],
)
def test_an_oom_on_a_gpu_that_another_process_holds_is_not_the_recipes(
    here, monkeypatch, words, visible, status
):
    listing = "0, GPU-a, 3, 81559\\n1, GPU-b, 20480, 81559\\n2, GPU-c, 3, 81559\\n"
    (here / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    (here / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(here))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    outcome = outcome_of(here, f"sys.exit({OOM!r})", *words)
    assert (outcome.status, outcome.of_machine) == (status, status == "failed")
    assert ("Another process holds 20.00 GiB of GPU 1" in outcome.message) == (status == "failed")


@pytest.mark.parametrize(("own_gib", "status"), [(58.5, "failed"), (78.5, "oom")])
def test_torchs_own_account_shows_that_of_a_gpu_on_another_node(here, own_gib, status):
    account = (
        f"{OOM}. GPU 0 has a total capacity of 79.11 GiB of which 512.00 MiB is free. "
        f"Including non-PyTorch memory, this process has {own_gib} GiB memory in use."
    )
    assert outcome_of(here, f"sys.exit({account!r})").status == status
