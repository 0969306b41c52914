"""`trainer=trace` with a command: what is traced, what is left alone, and how a trace can end."""

import shlex
import shutil
import socket
import sys
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.units import GIB, MIB
from autotune.tuning.command_request import load_sweep_request
from autotune.tuning.runners.script_trace.launches import (
    script_of,
    stage_launch,
    trainer_command,
    trial_command,
)
from autotune.tuning.runners.script_trace.process import (
    RankLaunch,
    Script,
    TracedRank,
    TracingProcess,
    rank_variables,
)
from autotune.tuning.sweep import sweep
from pretraining.tracing import PRETRAIN_GPT, tracing_process
from support.requests import problem_of
from support.traces import TOY_FLAGS, TOY_GPT, TRACED, allow_traces

CLUSTER = problem_of("model=gpt2 cluster=h100 cluster.devices=1024").cluster
LAUNCH_SCRIPT = f"""#!/bin/bash
touch started
export CUDA_DEVICE_MAX_CONNECTIONS=1
cd code
srun {sys.executable} -m torch.distributed.run --nproc-per-node 8 --nnodes $SLURM_NNODES \\
  pretrain_gpt.py {" ".join(TOY_FLAGS)} $MORE_FLAGS \\
  --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 \\
  --num-experts 16 --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall \\
  --moe-grouped-gemm --disable-bias-linear --swiglu --log-params-norm --log-num-zeros-in-grad \\
  --tokenizer-type HuggingFaceTokenizer --tokenizer-model $TOKENIZER --data-path missing/web \\
  --save checkpoints --load checkpoints --save-interval 1 --tensorboard-dir boards \\
  --wandb-project large --wandb-exp-name first
"""
TITAN_PIPELINE = (
    "--training.disable_cuda_graphs --training.local_batch_size 4 "
    "--parallelism.tensor_parallel_degree 2 --parallelism.pipeline_parallel_degree 2 "
    "--parallelism.pipeline_parallel_schedule 1F1B"
)
# Before it trains, this does whatever the variable DOES says.
WAYWARD_SCRIPT = f"""
import os, pathlib, runpy, signal, socket, time
exec(os.environ.get("DOES", ""))
runpy.run_path({str(PRETRAIN_GPT)!r}, run_name="__main__")
"""


def request_for(command, *settings):
    return load_sweep_request([*TRACED, *settings], command, None, Observer(), may_run=False)


@pytest.fixture
def launch_script(here):
    (here / "code").mkdir()
    shutil.copy(PRETRAIN_GPT, here / "code")
    (here / "train.sh").write_text(LAUNCH_SCRIPT)
    return ["bash", "train.sh"]


def test_a_launch_script_gives_its_program_its_python_and_its_variables(launch_script, here):
    request = request_for(launch_script)
    script = script_of(trainer_command(request))
    assert (script.python, script.program) == ([sys.executable], str(here / "code/pretrain_gpt.py"))

    recipe = replace(request.baseline, micro_batch=2)
    command, _ = trial_command(request, recipe, Path("trial"))
    launch = stage_launch(request, recipe, command, stage=1)
    assert (launch.environment["RANK"], launch.environment["WORLD_SIZE"]) == ("512", "1024")
    assert launch.environment["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    words = " ".join(launch.arguments)
    assert "--micro-batch-size 2 " in words and "--tokenizer-model $TOKENIZER " in words
    assert "MORE_FLAGS" not in words and "checkpoints" not in words


def test_a_trace_may_have_more_ranks_than_the_launcher_starts_and_says_so(here):
    request = request_for(["torchrun", "--nproc-per-node", "8", "pretrain_gpt.py", *TOY_FLAGS])
    assert request.problem.cluster.devices == 1024
    assert any("starts 8 ranks" in note for note in request.notes)


def test_what_a_trace_cannot_follow_is_searched_only_if_it_is_yours_or_named(here):
    assert request_for(TOY_GPT).axes["cuda_graphs"] == (False,)
    assert request_for(TOY_GPT, "recipe.cuda_graphs=false,true").axes["cuda_graphs"] == (
        False,
        True,
    )
    with_graphs = [*TOY_GPT, "--cuda-graph-impl", "transformer_engine"]
    assert request_for(with_graphs).axes["cuda_graphs"] == (False, True)


def test_any_other_command_is_refused(here):
    with pytest.raises(BadInput, match=r"follows a Megatron-LM or torchtitan command.*train\.py"):
        request_for(["python", "train.py"])


def test_a_script_that_is_not_there_is_refused_before_anything_is_written(here):
    request = request_for(["python", "pretrain_gpt.py", *TOY_FLAGS], "parallelism=none")
    with pytest.raises(BadInput, match=r"pretrain_gpt\.py, which is not in"):
        sweep(request)
    assert not list(here.iterdir())


@pytest.mark.parametrize(
    ("python", "complaint"),
    [
        (["no-such-python"], "cannot start `no-such-python`"),
        ([sys.executable, "-S"], "it has no torch"),
        ([sys.executable], r"no C\+\+ compiler was found"),
    ],
)
def test_a_python_that_cannot_fake_a_gpu_is_told_what_it_lacks(python, complaint, here):
    bare = {"PATH": str(here), "CXX": "", "PYTHONPATH": ""}
    script = Script(framework="megatron", python=python, program="train.py", environment=bare)
    with (
        closing(TracingProcess(script, CLUSTER)) as process,
        pytest.raises(BadInput, match=complaint),
    ):
        process.start()


@pytest.mark.heavy
def test_each_stage_of_a_launch_scripts_moe_is_traced_without_its_files(
    launch_script, here, monkeypatch, quick_mlflow
):
    allow_traces(monkeypatch)
    before = set(here.rglob("*"))
    [trial] = sweep(request_for(launch_script, "search.trials=1")).trials

    outcome = trial.outcome
    assert outcome.status == "ok", outcome.message
    assert outcome.figures.evidence == "predicted/traced"
    assert [stage.stage for stage in outcome.trace.stages] == [0, 1]
    assert outcome.trace.fullest.memory_bytes.keys() >= {"weights", "optimizer", "workspaces"}
    assert outcome.figures.peak_bytes > outcome.trace.fullest.peak_bytes  # by the reserve
    assert outcome.figures.peak_bytes == pytest.approx(trial.prediction.peak_bytes, rel=0.15)
    for stand_in in (
        "in place of Transformer Engine",
        "grouped GEMM",
        "equal loads on the experts",
    ):
        assert stand_in in outcome.message
    written = set(here.rglob("*")) - before
    assert {path.relative_to(here).parts[0] for path in written} == {"sweeps"}


@pytest.mark.heavy
def test_a_setting_that_cannot_be_followed_is_named_and_stays_predicted(
    here, monkeypatch, quick_mlflow
):
    allow_traces(monkeypatch)
    [trial] = sweep(request_for([*TOY_GPT, "--fp8-format", "hybrid"], "search.trials=1")).trials
    assert (trial.outcome.figures.evidence, trial.outcome.trace) == ("predicted", None)
    assert "cannot follow --fp8-format" in trial.outcome.message


@pytest.fixture(scope="module")
def trace_wayward(tmp_path_factory):
    """A function that traces the toy in one warm process, after the script has run some code."""
    folder = tmp_path_factory.mktemp("wayward")
    (folder / "train.py").write_text(WAYWARD_SCRIPT)
    script = Script(framework="megatron", python=[sys.executable], program=str(folder / "train.py"))

    def trace(does, *flags, timeout_s=600):
        environment = rank_variables(0, CLUSTER) | {"DOES": does}
        launch = RankLaunch(arguments=[*TOY_FLAGS, *flags], environment=environment, vocab=8192)
        return process.trace(launch, timeout_s, folder / "log.txt")

    with pytest.MonkeyPatch.context() as monkeypatch:
        allow_traces(monkeypatch)
        with closing(TracingProcess(script, CLUSTER, most_memory_bytes=GIB)) as process:
            yield trace


@pytest.mark.heavy
def test_the_scripts_own_tensors_count_and_its_writes_go_nowhere(trace_wayward, tmp_path):
    (tmp_path / "old.txt").write_text("mine")
    does = (
        f"folder = pathlib.Path({str(tmp_path)!r}); (folder / 'old.txt').write_text('lost'); "
        "(folder / 'new').mkdir(); import torch; torch.save(1, folder / 'model.pt'); "
        "kept = torch.empty(3 * 2**30, dtype=torch.uint8, device='cuda')"
    )
    plain, with_more = (sum(trace_wayward(code).at_peak.values()) for code in ("", does))
    assert with_more - plain == pytest.approx(3 * GIB, abs=MIB)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.txt": "mine"}


LATENT_FLAGS = shlex.split(
    "--multi-latent-attention --q-lora-rank 128 --kv-lora-rank 128 --qk-head-dim 64 "
    "--qk-pos-emb-head-dim 32 --v-head-dim 64 --position-embedding-type rope --rope-type rope "
    "--disable-bias-linear"
)


@pytest.mark.heavy
def test_recompute_that_discards_an_output_saves_what_it_would_in_the_real_run(trace_wayward):
    def peak_bytes(flags, *modules):
        recompute = ["--recompute-granularity", "selective", "--recompute-modules", *modules]
        traced = trace_wayward("", *flags, *(recompute if modules else []))
        assert isinstance(traced, TracedRank), traced
        return sum(traced.in_step.values())

    # Transformer Engine fuses a dense layer's norms with its matmuls, so none is recomputed.
    assert peak_bytes([], "layernorm") == peak_bytes([])
    # Before latent attention the norm stands alone. Each of four layers drops its BF16 output.
    plain = peak_bytes(LATENT_FLAGS)
    norms_bytes = 4 * (4 * 1024 * 512 * 2)
    assert plain - peak_bytes(LATENT_FLAGS, "layernorm") == pytest.approx(norms_bytes, rel=0.05)
    assert plain - peak_bytes(LATENT_FLAGS, "mla_up_proj") > 2 * norms_bytes


@pytest.mark.heavy
def test_fault_tolerance_waits_for_no_peer_and_no_monitor(trace_wayward):
    traced = trace_wayward("", "--inprocess-restart", "--enable-ft-package")
    assert traced.at_peak["weights"] > 0


@pytest.mark.heavy
def test_the_script_reaches_no_host(trace_wayward):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ended = trace_wayward(f"socket.socket().connect({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert ended.status == "failed" and "contacts no host" in ended.reason


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("does", "flags", "status", "reason"),
    [
        ("1 / 0", [], "failed", "stopped at ZeroDivisionError"),
        ("os.kill(os.getpid(), signal.SIGKILL)", [], "failed", "was ended by SIGKILL"),
        ("raise SystemExit", [], "failed", "ended before its second training step"),
        ("", ["--no-such-flag"], "failed", "unrecognized arguments: --no-such-flag"),
        ("import transformer_engine", [], "unfollowed", "the import of transformer_engine"),
        ("", ["--cuda-graph-impl", "local"], "unfollowed", "CUDA graphs"),
        ("", ["--moe-token-dispatcher-type", "flex"], "unfollowed", "flex"),
        ("held = b'x' * 2**30; time.sleep(600)", [], "failed", "took over 1.00 GiB"),
    ],
)
def test_a_trace_that_does_not_end_well_says_why(trace_wayward, does, flags, status, reason):
    ended = trace_wayward(does, *flags)
    assert ended.status == status and reason in ended.reason


@pytest.mark.heavy
def test_a_trace_that_hangs_is_ended_at_its_deadline(trace_wayward):
    assert trace_wayward("time.sleep(600)", timeout_s=0.5).status == "timeout"


@pytest.mark.heavy
def test_torchtitans_config_is_read_where_triton_is_missing(here, monkeypatch):
    allow_traces(monkeypatch)
    words = "-m torch.distributed.run --nproc-per-node 8 -m torchtitan.train --module llama3"
    request = request_for([sys.executable, *words.split(), "--config", "llama3_8b"])
    assert request.problem.job.global_batch == 1024  # one row for each of the ranks asked for


@pytest.mark.heavy
def test_torchtitan_is_traced_without_its_assets_and_names_what_is_not(monkeypatch, tmp_path):
    allow_traces(monkeypatch)
    with tracing_process("torchtitan", CLUSTER) as process:

        def trace(flags, rank=0, config="llama3_debugmodel"):
            arguments = f"--module llama3 --config {config} {flags}".split()
            environment = rank_variables(rank, CLUSTER)
            launch = RankLaunch(arguments=arguments, environment=environment, vocab=2048)
            return process.trace(launch, 600, tmp_path / "log.txt")

        flex = trace("")
        assert "flash attention in place of FlexAttention" in flex.stand_ins[0]
        varlen = trace("", config="llama3_debugmodel_varlen_attn")
        assert "in place of VarlenAttention" in varlen.stand_ins[0]
        assert varlen.in_step["activations"] == flex.in_step["activations"]
        assert trace("--compile.enable").reason.startswith("--compile.enable")
        first, last = trace(TITAN_PIPELINE), trace(TITAN_PIPELINE, rank=512)
    if version("torch").startswith("2.13"):  # Its schedules lack what torchtitan 0.3 calls.
        assert first.status == "unfollowed" and "pipeline parallelism" in first.reason
    else:  # Under 1F1B, the first of two stages holds twice as many micro-batches.
        assert first.in_step["activations"] > last.in_step["activations"]
