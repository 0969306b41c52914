"""A failure's cause is found in logs that use the words of each library and scheduler."""

import pytest

from autotune.inputs.logs.output import ProcessOutput

PEER = "RuntimeError: Connection closed by peer"
OWN = "ValueError: no tokenizer"
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T10:00:00 {}***"
WATCHDOG = (
    "[E101 ProcessGroupNCCL.cpp:616] [Rank 3] "
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
)


def output_of(*lines):
    output = ProcessOutput()
    output.read("\n".join(lines) + "\n")
    return output


@pytest.mark.parametrize(
    "line",
    [
        "Failed to CUDA calloc 10485760 bytes",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "RuntimeError: CUDA driver error: out of memory",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "torch.OutOfMemoryError: HIP out of memory.",
    ],
)
def test_each_librarys_oom(line):
    output = output_of("torch.distributed.DistBackendError: NCCL error in: x.cpp", line, PEER)
    assert output.device_oom == line


@pytest.mark.parametrize(
    "lines",
    [
        [OWN, CANCELLED.format("DUE TO PREEMPTION ")],
        [CANCELLED.format("")],
        ["collect2: error: ld returned 1 exit status", WATCHDOG],
        ["collect2: error: ld returned 1 exit status", "RuntimeError: EADDRINUSE"],
        ["cp: cannot create 'ckpt': No space left on device"],
        [WATCHDOG, *["frame #1: 0x7f"] * 100, LAUNCHER],
        ["OSError: [Errno 116] Stale file handle: '/data/shard'"],
        [
            "huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url",
            "OSError: no config",
        ],
        ["KeyError: 'not in the cache'", "OSError: [Errno 28] No space left on device"],
        [LAUNCHER, "traceback : Signal 15 (SIGTERM) received by PID 5"],
    ],
)
def test_a_cause_outside_the_recipe(lines):
    assert output_of(*lines).shows_infrastructure_failure


@pytest.mark.parametrize(
    "lines",
    [
        [OWN, PEER, WATCHDOG],
        [OWN, CANCELLED.format("")],
        [OWN, LAUNCHER, "traceback : Signal 15 (SIGTERM) received by PID 5"],
        ["HTTP Error 429 thrown while requesting HEAD", "Retrying in 1s [Retry 1/5].", OWN],
    ],
)
def test_what_follows_a_scripts_own_error_is_not_the_cause(lines):
    output = output_of(*lines)
    assert (output.shows_infrastructure_failure, output.cause) == (False, OWN)
