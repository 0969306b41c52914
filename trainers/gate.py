"""The quality gate's trainer runs on one device.

It reports a loss curve, and how far a lossy recipe's gradients are from fp32's.
"""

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
from .device import device_name, synchronize
from .failures import diverged
from .group import process_group
from .lifecycle import run_on_device
from .memory import memory_meter
from .model import Decoder
from .parallel.simulated import SimulatedRanks
from .precision.casts import counting_clips
from .training import Training
from .weights import local_shard

PROBES = 5
NO_LIMIT_BYTES = 2**62


def learn(run: Run, rank: Rank) -> Iterator[Event]:
    """Yield the steps of one gate run, with a few probes of the gradient if its recipe is lossy.

    Every matrix that any layout could quantise is quantised, so the verdict holds for all layouts.
    If the recipe quantises its collectives, the device plays several ranks in turn.
    """
    return run_on_device(run, rank, partial(process_group, rank, 1), _learn)


def _learn(run: Run, device: torch.device) -> Iterator[Event]:
    yield Started(device_name=device_name(device), peak_flops_per_s=math.inf)
    meter = memory_meter(device, NO_LIMIT_BYTES)
    training_class = SimulatedRanks if run.recipe.collective_dtype else Training
    training = training_class(run, device, kept_in_bf16=())
    training.materialize()
    # Whatever its seed, a run reads the same batches, so that curves compare step by step.
    job = replace(run.problem.job, seed=0)
    tokens = tokenize(run.text, run.problem.model.vocab)
    probed_steps = _probed_steps(run, training.decoder)
    for number in range(1, run.steps + 1):
        batch = local_batch(tokens, job, number, dp_rank=0, dp=1).to(device)
        if number in probed_steps:
            probe = _probe(training, batch, number)
            if probe is not None:
                yield probe
        start_s = time.perf_counter()
        loss, grad_norm = training.step(batch)
        synchronize(device)
        time_s = time.perf_counter() - start_s
        step = Step(
            number=number,
            loss=loss.item(),
            grad_norm=None if grad_norm is None else grad_norm.item(),
            time_s=time_s,
            warmup=False,
            peak_bytes=meter.peak_bytes,
        )
        if failure := diverged(step):
            yield failure
            return
        yield step


def _probed_steps(run: Run, decoder: Decoder) -> set[int]:
    """Return evenly spaced steps if the recipe is lossy and has a gradient to probe."""
    if choice_of(run.recipe, run.problem) == reference_of(run.recipe):
        return set()
    if not _has_comparable_gradient(run, decoder):
        return set()
    return {math.ceil(run.steps * number / PROBES) for number in range(1, PROBES + 1)}


def _has_comparable_gradient(run: Run, decoder: Decoder) -> bool:
    """Return whether backward gives the plain model's gradients, whichever optimizer steps."""
    name = run.recipe.technique
    if name is None:
        return True
    if not run.problem.technique(name).cost.has_backward:
        return False
    with torch.device("meta"):
        plain = Decoder(decoder.model)
    return _trained_shapes(decoder) == _trained_shapes(plain)


def _trained_shapes(decoder: Decoder) -> list[torch.Size | None]:
    """Return each parameter's shape, or None for one that is frozen."""
    return [weight.shape if weight.requires_grad else None for weight in decoder.parameters()]


def _probe(training: Training, batch: Tensor, step: int) -> Probe | None:
    """Compare the lossy gradient with fp32's, at the weights that the lossy run has reached.

    Return None if the gradients are not finite.
    """
    with counting_clips() as clips:
        training.forward_backward(batch)
    scaled_grads = _matrix_gradients(training.decoder)
    training.decoder.zero_grad()

    reference = _fp32_copy(training.decoder, batch.device)
    reference(batch[:, :-1], batch[:, 1:]).backward()

    squared_norms = torch.zeros(3, dtype=torch.float64, device=batch.device)
    for scaled, exact in zip(scaled_grads, _matrix_gradients(reference), strict=True):
        lossy = scaled.float() / training.loss_scale.value
        terms = [grad.square().sum() for grad in (exact, lossy, lossy - exact)]
        squared_norms += torch.stack(terms)
    signal, lossy_signal, noise = squared_norms.tolist()
    if not (signal > 0 and math.isfinite(signal + noise)):
        return None
    cosine = 0.0
    if lossy_signal:  # by the law of cosines
        cosine = (signal + lossy_signal - noise) / (2 * math.sqrt(signal * lossy_signal))
    return Probe(
        step=step,
        angle_degrees=math.degrees(math.acos(max(-1, min(1, cosine)))),
        noise_to_signal=noise / signal,
        clipped_share=clips.clipped / max(1, clips.values),
    )


def _fp32_copy(decoder: Decoder, device: torch.device) -> Decoder:
    """Return a decoder with the same weights and no technique applied."""
    with torch.device("meta"):
        copy = Decoder(decoder.model)
    copy.to_empty(device=device).tie_embeddings()
    for target, source in zip(copy.parameters(), decoder.parameters(), strict=True):
        target.detach().copy_(local_shard(source))
    return copy


def _matrix_gradients(decoder: Decoder) -> list[Tensor]:
    """Return the gradients of the layers' matrices.

    The embedding's and the head's are left out: they are large, and would hide the error.
    """
    return [
        local_shard(parameter.grad)
        for parameter in decoder.layers.parameters()
        if parameter.ndim == 2 and parameter.grad is not None
    ]
