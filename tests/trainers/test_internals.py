"""Torch's private APIs behave as the proxies need them to."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.pipelining import PipelineStage, schedules

from autotune.trainers.group import fake_process_group
from autotune.trainers.internals import collectives, dispatch, fsdp, pipelining
from autotune.trainers.proxies.fakes import (
    filled_first,
    gathers_in_one_copy,
    on_fake_tensors,
    outputs_written,
)


class Spy(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += filter(None, [collectives.collective_call(func, args)])
        return func(*args, **(kwargs or {}))


WHOLE, PART = 8, 2


@pytest.mark.parametrize(
    ("kind", "elements", "call"),
    [
        ("all_gather", PART, lambda whole, part: collectives.all_gather_single(whole, part)),
        (
            "reduce_scatter",
            WHOLE,
            lambda whole, part: collectives.reduce_scatter_single(part, whole),
        ),
        ("all_reduce", WHOLE, lambda whole, _: dist.all_reduce(whole)),
        ("all_to_all", WHOLE, lambda whole, _: dist.all_to_all_single(whole.clone(), whole)),
        ("broadcast", WHOLE, lambda whole, _: dist.broadcast(whole, 0)),
        ("send", PART, lambda _, part: dist.send(part, 1)),
        (
            "all_reduce",
            WHOLE,
            lambda whole, _: functional.all_reduce(whole, "sum", dist.group.WORLD).wait(),
        ),
    ],
)
@pytest.mark.heavy
def test_each_collective_is_recognised_with_its_input_and_group(kind, elements, call):
    with fake_process_group(0, 4), Spy() as spy:
        call(torch.ones(WHOLE), torch.ones(PART))
        [seen] = spy.calls
        assert (seen.kind, seen.inputs[0].numel(), seen.group.size()) == (kind, elements, 4)


def test_every_operator_and_method_that_is_named_exists():
    for operator in collectives.COLLECTIVES:
        namespace, name = operator.split("::")
        assert hasattr(getattr(torch.ops, namespace), name)
    assert all(hasattr(PipelineStage, name) for name in pipelining.STAGE_PASSES)
    assert hasattr(schedules, "_batch_p2p")


def test_a_fake_collective_leaves_no_output_unwritten():
    with fake_process_group(0, 4):
        for_this_release = outputs_written(torch.device("cpu"))
        for_older_releases = dispatch.kernels_wrapped(
            collectives.WRITING_COLLECTIVES, "CPU", filled_first
        )
        for written in (for_this_release, for_older_releases):
            part, whole = torch.full((PART,), torch.nan), torch.full((WHOLE,), torch.nan)
            with written:
                collectives.reduce_scatter_single(part, torch.ones(WHOLE))
                dist.all_to_all_single(whole, torch.ones(WHOLE))
                scattered = functional.reduce_scatter_tensor(
                    torch.ones(WHOLE), "sum", 0, dist.group.WORLD
                ).wait()
            assert scattered.tolist() == [1] * PART
            assert part.isfinite().all()
            assert whole.isfinite().all()


def test_a_gather_from_512_ranks_is_a_few_copies():
    whole = torch.zeros(512, PART)
    whole[0] = 7
    with (
        fake_process_group(0, 512),
        gathers_in_one_copy(torch.device("cpu")),
        torch.profiler.profile() as profile,
    ):
        collectives.all_gather_single(whole.view(-1), whole[0], async_op=True).wait()
    assert (whole == 7).all()
    assert sum(event.name == "aten::copy_" for event in profile.events()) < 8


def test_fake_tensors_have_a_size_and_no_memory():
    with dispatch.fake_tensors():
        vast = torch.empty(2**40)
    assert dispatch.is_fake(vast)
    assert vast.untyped_storage().nbytes() == 2**42


def test_a_fake_storage_is_freed_once_no_tensor_is_set_to_it():
    with dispatch.fake_tensors():
        storage = torch.empty(16).untyped_storage()
        on_fake_tensors(torch.ops.aten.set_.source_Storage, (torch.empty(0), storage), {})
        alive = weakref.ref(storage)
        del storage
        gc.collect()
        assert alive() is None


def test_parameters_are_trainable_again_once_integer_weights_are_sharded():
    with fsdp.integer_weights_shardable():
        assert not torch.nn.Parameter(torch.zeros(1, dtype=torch.uint8)).requires_grad
    assert torch.nn.Parameter(torch.zeros(1)).requires_grad
