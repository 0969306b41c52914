"""ZeRO++ in plain NumPy, after DeepSpeed's kernels, and trainers that show what ranks exchange."""

import math
from collections import Counter
from functools import partial

import numpy as np


def deepspeed_weight_groups(elements):
    """Return the number of groups that `ZeROWeightQuantizer.quantize` searches for."""
    groups = math.ceil(elements / 8000)
    while elements % (8 * groups):
        groups += 1
    return groups


def sent_in_groups(values, groups, bits):
    """Return the fp16 values that come of quantising and dequantising so many equal groups."""
    arrived = []
    for group in np.split(values.astype(np.float16).ravel(), groups):
        largest = np.float32(np.abs(group).max())
        scale = np.float32(2**bits) / (2 * largest) if largest else np.float32(1)
        codes = np.clip(np.rint(group * scale), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        arrived.append((codes * (np.float32(1) / scale)).astype(np.float16))
    return np.concatenate(arrived).reshape(values.shape)


def gathered(matrix, ranks):
    shards = np.split(matrix, ranks)
    return np.concatenate([sent_in_groups(s, deepspeed_weight_groups(s.size), 8) for s in shards])


def reduced(gradients_by_node):
    """Return `all_to_all_quant_reduce` of one matrix, with all the ranks' shards joined."""
    ranks = sum(map(len, gradients_by_node))
    groups = max(*gradients_by_node[0][0].shape, ranks)
    node_sums = [sum(sent_in_groups(g, groups, 4) for g in node) for node in gradients_by_node]
    return sum(sent_in_groups(total, groups, 4) for total in node_sums) / np.float16(ranks)


MATRIX, BIAS, ODD = (24, 48), (6,), (3, 3)


def values_of(rank, shape):
    return np.random.default_rng(rank).standard_normal(shape, dtype=np.float32)


def exchanges_known_values(run, rank, size=1):
    """Yield what a unit with a bias, a matrix and an odd one gathers and reduces, by shape."""
    import torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    from autotune.trainers.group import process_group
    from autotune.trainers.parallel.meshes import Meshes
    from autotune.trainers.parallel.quantised import apply_quantised_collectives

    class Unit(nn.ParameterList):
        def forward(self):
            self.seen = [weight.detach().clone().numpy() for weight in self]
            gradients = [torch.from_numpy(values_of(rank.index, weight.shape)) for weight in self]
            return sum((w * gradient).sum() for w, gradient in zip(self, gradients, strict=True))

        __call__ = nn.Module.__call__

    def exchange():
        shapes = BIAS, MATRIX, ODD
        unit = Unit([torch.from_numpy(values_of(99, shape)) for shape in shapes])
        meshes = Meshes(run.problem, run.recipe, "cpu")
        fully_shard(unit, mesh=meshes.dense.weights)
        apply_quantised_collectives(unit, run.recipe, meshes)
        (size * unit()).backward()
        gradients = [weight.grad.full_tensor().numpy() for weight in unit]
        return dict(zip(shapes, unit.seen, strict=True)), dict(zip(shapes, gradients, strict=True))

    with process_group(rank, run.problem.cluster.devices, torch.device("cpu")):
        yield exchange()


exchanges_tiny_gradients = partial(exchanges_known_values, size=1e-10)
exchanges_huge_gradients = partial(exchanges_known_values, size=1e6)


def counts_bytes(run, rank):
    """Yield the bytes that a real step's collectives have this rank send, by their kind.

    Each sends a part of its larger buffer to every other rank of its group.
    """
    import torch

    from autotune.trainers.group import process_group
    from autotune.trainers.internals.collectives import collective_call
    from autotune.trainers.internals.dispatch import TorchDispatchMode, has_wrapper_subclass
    from autotune.trainers.training import Training

    sent = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if has_wrapper_subclass(types):
                return NotImplemented
            call = collective_call(func, args)
            if call is not None:
                size_bytes = max(tensor.nbytes for tensor in (*call.inputs, *call.outputs))
                sent[call.kind] += size_bytes * (1 - 1 / call.group.size())
            return func(*args, **(kwargs or {}))

    def count():
        training = Training(run, torch.device("cpu"))
        training.materialize()
        with Counting():
            training.forward_backward(training.batch(1))

    with process_group(rank, run.problem.cluster.devices, torch.device("cpu")):
        count()
        yield sent
