"""Hide the libraries that need a real GPU, so that a trace is the same wherever it is taken."""

import importlib.util
import sys
import typing
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

from ..attach.patching import Patch, after_import

# Their compiled kernels would read the addresses of fake tensors.
GPU_LIBRARIES = (
    *("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_layer_norm_cuda"),
    *("flash_attn", "flash_attn_3", "flash_attn_interface", "flashinfer", "grouped_gemm"),
    *("deep_ep", "deep_gemm", "mamba_ssm", "causal_conv1d", "fla", "liger_kernel", "cutlass"),
    *("modelopt", "nvidia_resiliency_ext", "pynvml", "triton"),
)
# A Triton kernel is launched as kernel[grid](...).
_IDLE_KERNEL = type("Kernel", (), {"__getitem__": lambda *_: lambda *_, **__: None})()


def hide_gpu_libraries() -> None:
    """Make them fail to import, as they do where they are not installed."""
    sys.modules.update(dict.fromkeys(GPU_LIBRARIES))  # type: ignore[arg-type]


def stand_in_for_libraries() -> None:
    """Provide what the frameworks import whether they use it or not. Torch must be imported."""
    triton = stand_in_module("triton")
    triton.language = stand_in_module("triton.language")
    # A mock would keep every tensor that a kernel is given.
    triton.jit = lambda function=None, **_: _IDLE_KERNEL if function else triton.jit
    triton.autotune = triton.heuristics = lambda *_, **__: triton.jit
    triton.next_power_of_2 = lambda count: 1 << (count - 1).bit_length()
    triton.cdiv = lambda count, size: -(-count // size)
    if importlib.util.find_spec("tensorboard") is None:
        stand_in_module("torch.utils.tensorboard")
    if not hasattr(typing, "override"):  # Megatron is written for Python 3.12
        typing.override = lambda method: method


def stand_in_module(name: str) -> Any:
    """Return a mock, which every import of that name now gets."""
    sys.modules[name] = mock.MagicMock(__version__="3.5.0", __spec__=ModuleSpec(name, None))
    return sys.modules[name]


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch` with the module of this name: now, or else as soon as it is imported."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        after_import(name, patch)
