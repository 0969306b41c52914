"""These context managers plant bugs in the trainer, to show that the fake GPU's checks can fail.

The last one stands in for packages instead.
"""

import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

TRAINERS = "autotune.trainers"


def forward_set_on_instances():
    def set_forward(module, subclass):
        module.forward = partial(subclass.forward, module)
        return module

    return mock.patch(f"{TRAINERS}.precision.layers.change_class", set_forward)


def cache_not_emptied():
    return mock.patch(f"{TRAINERS}.lifecycle.release_cached_gpu_memory")


def backward_thread_not_cleared():
    return mock.patch(f"{TRAINERS}.lifecycle.clear_dtensor_caches_of_backward")


def model_kept_alive():
    from autotune.trainers.training import Training

    return mock.patch.object(
        Training, "materialize", autospec=True, side_effect=Training.materialize
    )


def _rotation_moved(move):
    from autotune.trainers.blocks.rope import rope_rotation

    return mock.patch(f"{TRAINERS}.model.rope_rotation", partial(move, rope_rotation))


def rotation_left_on_the_host():
    return _rotation_moved(
        lambda rotation, model, positions, dtype: rotation(model, positions.cpu(), dtype)
    )


def rotation_computed_on_the_host():
    def there_and_back(rotation, model, positions, dtype):
        return tuple(
            table.to(positions.device) for table in rotation(model, positions.cpu(), dtype)
        )

    return _rotation_moved(there_and_back)


def rotation_on_the_first_gpu():
    return _rotation_moved(
        lambda rotation, model, positions, dtype: rotation(model, positions.to("cuda:0"), dtype)
    )


def figures_gathered_on_the_host():
    from autotune.trainers.group import from_every_rank

    return mock.patch(
        f"{TRAINERS}.full.from_every_rank", lambda figures, _: from_every_rank(figures, "cpu")
    )


def nothing_pinned():
    from autotune.trainers.offload.host import Host

    in_memory = Host.in_memory
    return mock.patch.object(
        Host, "in_memory", lambda host, count, dtype, **_: in_memory(host, count, dtype)
    )


def step_runs_out_of_memory():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    return mock.patch(f"{TRAINERS}.training.Training.step", partial(_raise, error))


def communicator_runs_out_of_memory():
    error = RuntimeError(
        "NCCL error: unhandled cuda error. Last error: Failed to CUDA calloc 10485760 bytes"
    )
    return mock.patch("torch.distributed.init_process_group", partial(_raise, error))


def mxfp4_refused():
    from autotune.trainers.internals.kernels import mx_matmul

    def only_mxfp8(a_MK, *others):
        if a_MK.dtype == torch.uint8:
            raise NotImplementedError("No such kernel.")
        return mx_matmul(a_MK, *others)

    return mock.patch(f"{TRAINERS}.precision.native.mx_matmul", only_mxfp8)


def _raise(error, *_, **__):
    raise type(error)(*error.args)


@contextmanager
def flash_packages_installed():
    """Stand in for FlashAttention 3 and 4, with what torch looks for when it activates them."""
    library = torch.library.Library("flash_attn_3", "FRAGMENT")
    library.define("fwd(Tensor q) -> Tensor")
    library.define("bwd(Tensor q) -> Tensor")
    cute = SimpleNamespace(_flash_attn_fwd=None, _flash_attn_bwd=None)
    modules = {"flash_attn_interface": SimpleNamespace(), "flash_attn.cute.interface": cute}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        library._destroy()
