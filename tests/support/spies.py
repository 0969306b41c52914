"""Run these in a rank's process, to watch or to steer its next run."""

from collections import Counter
from functools import partial
from unittest import mock

_seen = {}


def _patch(owner, name, replacement):
    mock.patch.stopall()
    mock.patch.object(owner, name, replacement).start()


def count_quantised_matmuls():
    from autotune.trainers.precision.schemes import Scheme

    mock.patch.stopall()
    _seen["counts"] = counts = Counter()
    operands = Scheme.operands

    def counting(scheme, a_MK, b_NK, product, **options):
        counts[product] += a_MK.numel() * len(b_NK)
        return operands(scheme, a_MK, b_NK, product, **options)

    _patch(Scheme, "operands", counting)


def quantised_multiplications():
    mock.patch.stopall()
    return _seen["counts"]


def _begin_next_run_with(scale):
    from autotune.trainers import training

    def once(recipe):
        mock.patch.stopall()
        _seen["loss_scale"] = loss_scale = training.LossScale(recipe)
        loss_scale.value = scale
        return loss_scale

    _patch(training, "LossScale", once)


begin_next_run_with_too_large_a_loss_scale = partial(_begin_next_run_with, 2.0**30)
begin_next_run_with_no_loss_scale = partial(_begin_next_run_with, 1.0)


def last_loss_scale():
    return _seen["loss_scale"].value


def note_reduced_dtypes():
    import torch.distributed as dist

    _seen["dtypes"] = dtypes = set()
    all_reduce = dist.all_reduce

    def noting(tensor, *args, **kwargs):
        if tensor.numel() > 1:  # it is not the gradient's norm
            dtypes.add(tensor.dtype)
        return all_reduce(tensor, *args, **kwargs)

    _patch(dist, "all_reduce", noting)


def reduced_dtypes():
    mock.patch.stopall()
    return _seen["dtypes"]
