"""These entries count the matmuls that each rank really runs in its optimizer's step."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

from autotune.schema.recipe import Recipe
from autotune.trainers.group import process_group
from autotune.trainers.muon import Muon
from autotune.trainers.optimizer import DeviceOptimizer
from autotune.trainers.training import Training

CPU = torch.device("cpu")


def _flops_of_a_step(optimizer):
    with FlopCounterMode(display=False) as counter:
        optimizer.step_if(lambda _: True)
    return counter.get_total_flops()


def count_flops(run, rank):
    """Take one step of the run, and yield the FLOPs of its optimizer."""
    with process_group(rank, run.problem.cluster.devices, CPU):
        training = Training(run, CPU)
        training.materialize()
        training.forward_backward(training.batch(1))
        yield _flops_of_a_step(training._optimizer)
        del training


def step_one_matrix(run, rank):
    """Step a sharded 5 x 8 matrix and a bias. Yield the FLOPs, and the gap to one process."""
    job, devices = run.problem.job, run.problem.cluster.devices
    weight, grad = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    with process_group(rank, devices, CPU):
        mesh = init_device_mesh("cpu", (devices,))
        matrix = torch.nn.Parameter(distribute_tensor(weight.clone(), mesh, [Shard(0)]))
        matrix.grad = distribute_tensor(grad.clone(), mesh, [Shard(0)])
        bias = torch.nn.Parameter(torch.zeros(5))
        bias.grad = torch.zeros(5)
        recipe = Recipe(zero=3, optimizer="muon", balanced_muon=True)
        yield _flops_of_a_step(
            DeviceOptimizer([matrix, bias], job, recipe, mesh, matrices={matrix: 1})
        )
        Muon(job, weight, 1)(weight, grad)
        yield (matrix.full_tensor() - weight).abs().max().item()
        del matrix, mesh


def newton_schulz_flops_by_rank(ranks, run):
    return [flops for [flops] in ranks.events(run, "support.muon.count_flops")]
