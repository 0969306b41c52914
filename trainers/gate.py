"""One run of the quality gate: a loss curve on one device, and how far a lossy recipe's gradients are from fp32's."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from autotune.schema.lossy_choices import choice_of, reference_of
from autotune.schema.run import Event, Probe, Rank, Run, Started, Step

from .data import local_batch, tokenize
from .device import device_name
from .failures import diverged
from .group import process_group
from .lifecycle import run_on_device
from .memory import memory_meter
from .model import Decoder
from .precision.casts import counting_clips
from .training import Training
from .weights import local

PROBES = 5
NO_LIMIT_BYTES = 2**62


def learn(run: Run, rank: Rank) -> Iterator[Event]:
    """A Trainer. Every matrix that a layout could quantise is quantised, so the verdict holds for them all."""
    return run_on_device(run, rank, partial(process_group, rank, 1), _learn)


def _learn(run: Run, device: torch.device) -> Iterator[Event]:
    yield Started(device_name=device_name(device), peak_flops_per_s=math.inf)
    meter = memory_meter(device, NO_LIMIT_BYTES)
    training = Training(run, device, kept_in_bf16=())
    training.materialize()
    # Whatever its seed, a run reads the same batches, so that curves compare step by step.
    tokens, job = tokenize(run.text, run.problem.model.vocab), replace(run.problem.job, seed=0)
    is_lossy = choice_of(run.recipe) != reference_of(run.recipe)
    probed = {math.ceil(run.steps * (index + 1) / PROBES) for index in range(PROBES) if is_lossy}
    for number in range(1, run.steps + 1):
        batch = local_batch(tokens, job, number, 0, 1).to(device)
        if number in probed and (probe := _probe(training, batch, number)):
            yield probe
        start_s = time.perf_counter()
        loss, grad_norm = (figure.item() for figure in training.step(batch))
        time_s = time.perf_counter() - start_s
        step = Step(
            number=number,
            loss=loss,
            grad_norm=grad_norm,
            time_s=time_s,
            warmup=False,
            peak_bytes=meter.peak_bytes,
        )
        if failure := diverged(step):
            yield failure
            return
        yield step


def _probe(training: Training, batch: Tensor, step: int) -> Probe | None:
    """Both gradients are at the weights that the lossy run has reached. None if they are not finite."""
    with counting_clips() as clips:
        training.forward_backward(batch)
    lossy = _matrix_gradients(training.decoder)
    training.decoder.zero_grad()

    with torch.device("meta"):
        twin = Decoder(training.decoder.model)
    twin.to_empty(device=batch.device).tie_embeddings()
    for copy, parameter in zip(twin.parameters(), training.decoder.parameters(), strict=True):
        copy.detach().copy_(local(parameter))
    twin(batch[:, :-1], batch[:, 1:]).backward()

    sums = torch.zeros(3, dtype=torch.float64, device=batch.device)
    for scaled, exact in zip(lossy, _matrix_gradients(twin), strict=True):
        got = scaled.float() / training.loss_scale.value
        sums += torch.stack([each.square().sum() for each in (exact, got, got - exact)])
    signal, length, noise = sums.tolist()
    if not (signal > 0 and math.isfinite(signal + noise)):
        return None
    cosine = (signal + length - noise) / (2 * math.sqrt(signal * length)) if length else 0
    return Probe(
        step=step,
        angle_degrees=math.degrees(math.acos(max(-1, min(1, cosine)))),
        noise_to_signal=noise / signal,
        clipped_share=clips.clipped / max(1, clips.values),
    )


def _matrix_gradients(decoder: Decoder) -> list[Tensor]:
    """Of the layers alone. The embedding's and the head's are large, and would hide the error."""
    return [
        local(each.grad)
        for each in decoder.layers.parameters()
        if each.ndim == 2 and each.grad is not None
    ]
