"""These trainers misbehave on purpose, or make up their steps and so need no torch."""

import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from autotune.schema.formats import bits_of
from autotune.schema.run import Failure, Probe, Started, Step

RAISES, DIES, HANGS, OOM_ALONE, HANGS_IN_TEARDOWN = 101, 102, 103, 104, 105  # values of job.seed


def faulty(run, rank):
    """Run the real trainer, with the fault that job.seed names on rank 1 in the second step."""
    import torch

    from autotune.trainers.full import train
    from autotune.trainers.training import Training

    fault = run.problem.job.seed
    real_step = Training.step
    calls = []

    def step(self, batch):
        calls.append(batch)
        if rank.index == 1 and len(calls) == 2:
            if fault == RAISES:
                raise ValueError("a planted bug")
            if fault == DIES:
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == HANGS:
                time.sleep(3600)
            if fault == OOM_ALONE:
                torch.empty(run.problem.cluster.memory_bytes, dtype=torch.uint8)
        return real_step(self, batch)

    Training.step = step
    try:
        yield from train(run, rank)
    finally:
        Training.step = real_step
    if fault == HANGS_IN_TEARDOWN:
        time.sleep(3600)


def made_up_steps(run, rank):
    yield Started(device_name="stand-in", peak_flops_per_s=1e12)
    for number in range(1, run.steps + 1):
        time_s = 1 / run.recipe.micro_batch / run.problem.model.heads
        yield Step(
            number=number,
            loss=1.0,
            grad_norm=1.0,
            time_s=time_s,
            warmup=number <= 2,
            peak_bytes=2**20,
        )


def reports_its_place(run, rank):
    """Write where this rank runs into the folder that the run's text names.

    Then wait until job.seed ranks have done so.
    """
    import ray

    folder = Path(run.text)
    place = {
        "pid": os.getpid(),
        "rank": rank.index,
        "node": ray.get_runtime_context().get_node_id(),
        "assigned": [str(gpu) for gpu in ray.get_gpu_ids()],
        "device_index": rank.device_index,
        "cuda": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "rocm": os.environ.get("HIP_VISIBLE_DEVICES"),
    }
    (folder / f"{os.getpid()}.json").write_text(json.dumps(place))
    while len(list(folder.iterdir())) < run.problem.job.seed:
        time.sleep(0.05)
    yield from made_up_steps(run, rank)


def crashes_at_micro_batch_2(run, rank):
    if run.recipe.micro_batch == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    yield from made_up_steps(run, rank)


def waits_while_told(run, rank):
    """Wait for as long as the file named in WAIT_FILE exists, unless micro_batch is 1."""
    while run.recipe.micro_batch > 1 and Path(os.environ["WAIT_FILE"]).exists():
        time.sleep(0.05)
    yield from made_up_steps(run, rank)


def fewer_bits_are_faster(run, rank):
    for event in made_up_steps(run, rank):
        if isinstance(event, Step):
            event = replace(event, time_s=event.time_s * bits_of(run.recipe.precision))
        yield event


def made_up_gate(run, rank):
    """Make up a gate run in which mxfp4 learns badly, nvfp4 ends in NaN and fp16 crashes.

    Each run adds a line to the file named in GATE_LOG.
    """
    precision = run.recipe.precision
    with Path(os.environ["GATE_LOG"]).open("a") as log:
        log.write(f"{precision} {run.problem.job.seed} {run.problem.cluster.devices}\n")
    if precision == "fp16":
        os.kill(os.getpid(), signal.SIGKILL)
    if precision == "nvfp4":
        yield Failure(
            status="rejected", message="At step 1 the loss is nan and the gradient norm nan."
        )
        return
    yield Probe(step=1, angle_degrees=3, noise_to_signal=0.01, clipped_share=0)
    loss = 1 + 0.01 * run.problem.job.seed
    if precision == "mxfp4":
        loss += 0.5
    for event in made_up_steps(run, rank):
        yield replace(event, loss=loss + 1 / event.number) if isinstance(event, Step) else event


def troubled_once(run, rank):
    """Fail the first run at each of micro_batch=2, 4 and 8, each in another way.

    Each run leaves a file in the folder that TROUBLE names, or else the run's text.
    """
    folder = Path(os.environ.get("TROUBLE") or run.text)
    size = run.recipe.micro_batch
    earlier = len(list(folder.glob(f"{size}-*")))
    (folder / f"{size}-{earlier}").write_text(str(os.getpid()))
    if size == 8 and not earlier:
        raise RuntimeError("Connection closed by peer [127.0.0.1]:1234")
    if size in (2, 4) and not earlier:
        os.kill(os.getpid(), signal.SIGKILL if size == 2 else signal.SIGSTOP)
    yield from made_up_steps(run, rank)


def has_a_bug(run, rank):
    raise ValueError(f"no tokenizer in process {os.getpid()}")
    yield


def has_one_bad_gpu(run, rank):
    if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    yield from made_up_steps(run, rank)
