"""Reading what a log says of a run that ran out of memory."""

import io
import textwrap
from pathlib import Path

import pytest

from autotune.inputs.logs import crash_text
from autotune.inputs.logs.crash import read_crash
from autotune.inputs.logs.crash_device import assumed_cluster
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, MIB
from support.crash_logs import crash_log, message

LOG = crash_log(requested=2, allocated=50, unused=8, others=[20])
TORCH_1 = (
    "RuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 1; 23.69 GiB total "
    "capacity; 20.00 GiB already allocated; 256.00 MiB free; {})"
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "crash.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_crash(path)

    return read


def figures(crash):
    memory = crash.memory
    sizes_bytes = (
        *(crash.requested_bytes, memory.allocated_bytes, memory.unused_bytes),
        *(memory.outside_torch_bytes, memory.other_processes_bytes, memory.free_bytes),
    )
    return [round(size_bytes / GIB, 2) for size_bytes in sizes_bytes]


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def wrapped(text):
    return "\n".join(
        line[start : start + 37] for line in text.splitlines() for start in range(0, len(line), 37)
    )


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        LOG.replace("capacity", "capacty"),
        LOG.replace("CUDA", "HIP"),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        b"\xff\x00\x80" + LOG.encode(),
        " 3%|#  | 3/100\r 4%|#  | 4/100" + LOG.replace("2.00 GiB", "\x1b[1;36m2.00\x1b[0m GiB"),
        wrapped(LOG),
        prefixed("[rank0]: ", wrapped(LOG)),
        prefixed("2026-01-02T03:04:05.678Z 12: [rank12]: ", wrapped(LOG)),
        prefixed("(RayTrainWorker pid=91, ip=10.0.0.2) ", wrapped(LOG)),
        prefixed("│ ", "\n".join(textwrap.fill(line, 60) for line in LOG.splitlines())),
        crash_log(requested=2, allocated=50, unused=8, others=[20], own="Process 7"),
        "step 1\n" * 300_000 + LOG + "NCCL WARN peer has gone\n" * 100_000,
    ],
    ids=range(13),
)
def test_the_figures_survive_whatever_carried_the_log(read, content):
    crash = read(content)
    assert figures(crash) == [2, 50, 8, 0.6, 20, 0.59]
    assert crash.phase == "forward"


@pytest.mark.parametrize("end", ["22.00 GiB reserved in total by PyTorch", "2.00 GiB cached"])
def test_the_messages_before_torch_2_1_are_read(read, end):
    crash = read(TORCH_1.format(end))
    assert figures(crash) == [0.5, 20, 2, 1.44, 0, 0.25]
    assert crash.memory.gpu == 1
    assert crash.memory.is_before_torch_2_1


def test_memory_that_no_process_accounts_for_is_inferred_to_be_anothers(read):
    memory = read(TORCH_1.replace("20.00", "9.00").format("9.44 GiB reserved in total")).memory
    assert memory.other_processes_bytes == pytest.approx(13 * GIB)
    assert memory.are_others_inferred


def test_the_only_process_of_a_container_is_its_own(read):
    assert figures(read(message(own="Process 4021"))) == [0.75, 78, 0.3, 0.6, 0, 0.29]


def test_the_impossible_size_that_windows_reports_is_ignored(read):
    text = message().replace("78.90 GiB", "17179869184.00 GiB")
    assert figures(read(text)) == [0.75, 78, 0.3, 0.6, 0, 0.29]


def test_private_pools_and_a_cap_are_read(read):
    pools = "with 22.00 MiB allocated in private pools (e.g., CUDA Graphs), and"
    text = message().replace("PyTorch, and", f"PyTorch, {pools}")
    memory = read(text.replace("Of the", "40.00 GiB allowed; Of the")).memory
    assert (memory.private_pool_bytes, memory.allowed_bytes) == (22 * MIB, 40 * GIB)
    assert memory.allocated_bytes == 78 * GIB


def test_of_interleaved_ranks_the_one_that_needed_most_is_read_with_its_own_traceback(read):
    first = prefixed("[rank0]: ", crash_log(allocated=70)).splitlines()
    other = prefixed("[rank5]: ", crash_log('File "x.py", line 1, in backward\n', gpu=5))
    pairs = zip(other.splitlines(), first, strict=True)
    crash = read("\n".join(line for pair in pairs for line in pair))
    assert (crash.memory.gpu, crash.phase, crash.least_ranks) == (5, "backward", 6)


def test_of_one_gpus_errors_the_last_is_read(read):
    crash = read(crash_log() + crash_log(allocated=60))
    assert (crash.memory.allocated_bytes, crash.messages) == (60 * GIB, 2)


def test_a_message_that_is_cut_short_still_gives_its_request(read):
    crash = read("CUDA out of memory. Tried to allocate 20.00 MiB. GPU \0")
    assert (crash.kind, crash.requested_bytes, crash.memory) == ("allocator", 20 * MIB, None)


@pytest.mark.parametrize(
    ("functions", "phase"),
    [
        ("train _maybe_log_save_evaluate evaluate prediction_step forward", "evaluation"),
        ("train _maybe_log_save_evaluate _save_checkpoint", "saving"),
        ("main from_pretrained", "loading"),
        ("training_step backward recompute_fn forward", "backward"),
        ("compute_loss forward ForCausalLMLoss", "loss"),
        ("train clip_grad_norm_", "optimizer"),
        ("main", None),
    ],
)
def test_the_phase_comes_from_the_traceback(read, functions, phase):
    frames = "".join(f'  File "a.py", line 1, in {name}\n' for name in functions.split())
    assert read(crash_log(frames)).phase == phase


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it", "library"),
        ("NCCL WARN Failed to CUDA calloc 10485760 bytes", "library"),
        (
            "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9",
            "host",
        ),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=4.0", "host"),
        ("ray.exceptions.OutOfMemoryError: killed due to the node running low on memory", "host"),
        ("exitcode  : -9 (pid: 17)", "killed"),
        ("run.sh: line 3:  4242 Killed    python train.py", "killed"),
    ],
)
def test_failures_outside_the_allocator_are_told_apart(read, line, kind):
    crash = read(f"step 1\n{line}\n")
    assert (crash.kind, crash.line) == (kind, line)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "is empty"),
        ("KeyError: 'text'\nexitcode  : 1", "no sign of running out of memory.*KeyError"),
        ("OutOfMemoryError: out of resource: shared memory. Ignoring this choice", "no sign"),
    ],
)
def test_a_log_without_such_a_failure_is_refused(read, text, error):
    with pytest.raises(BadInput, match=error):
        read(text)


def test_standard_input_is_read_up_to_the_limit(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert read_crash(Path("-")).requested_bytes == 2 * GIB
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    monkeypatch.setattr(crash_text, "MAX_LOG_BYTES", 100)
    with pytest.raises(BadInput, match="tail -c"):
        read_crash(Path("-"))


@pytest.mark.parametrize(
    ("capacity", "more", "words"),
    [
        (79.19, "", ["cluster=h100"]),
        (79.15, "NVIDIA A100-SXM4-80GB", ["cluster=a100-80gb"]),
        (14.74, "", ["cluster=t4"]),
        (39.39, "", ["cluster=a100-40gb"]),
        (191.98, "HIP out of memory", ["cluster=mi300x"]),
        (19.5, "", ["cluster=a10g", "cluster.memory=19968MiB"]),
    ],
)
def test_the_device_is_assumed_from_its_capacity(read, capacity, more, words):
    assert assumed_cluster(read(more + message(allocated=9, capacity=capacity))) == words
