"""Print torch's build and the GPUs that it sees, as JSON.

The driver runs this in a process of its own, and so stays free of torch. The set-up script runs it
as a file, before anything is installed, so it may import nothing but torch.
"""

import json
import re
import warnings
from typing import Any

import torch


def describe_gpus() -> list[dict[str, Any]]:
    """Return the fields of a `Gpu` for each GPU that torch sees."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [_describe(torch.cuda.get_device_properties(index)) for index in range(count)]


def _describe(gpu: Any) -> dict[str, Any]:
    common = {
        "name": gpu.name,
        "memory_bytes": gpu.total_memory,
        "compute_units": gpu.multi_processor_count,
    }
    if torch.version.hip:
        # Torch takes every ROCm GPU to have BF16. The architecture comes with flags, as in
        # gfx942:sramecc+:xnack-.
        return common | {
            "platform": "rocm",
            "bf16": True,
            "architecture": gpu.gcnArchName.split(":")[0],
            "toolkit": _major_and_minor(torch.version.hip),
        }
    return common | {
        "platform": "cuda",
        "bf16": gpu.major >= 8,
        "capability": [gpu.major, gpu.minor],
        "toolkit": _major_and_minor(str(torch.version.cuda)),
    }


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def has_kernels(gpu: dict[str, Any], compiled_for: list[str]) -> bool:
    """Return whether a build of torch for these architectures can run on the GPU.

    If it cannot, torch lists the GPU all the same, and fails at its first kernel.
    """
    if not compiled_for:
        return True
    if gpu["platform"] == "rocm":
        return any(
            target.split(":")[0] == gpu["architecture"] or "generic" in target
            for target in compiled_for
        )
    major, minor = gpu["capability"]
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(compiled_for)):
        target = divmod(int(number), 10)
        # Machine code runs within its major version. The driver compiles PTX for any later GPU.
        if target <= (major, minor) and (kind == "compute" or target[0] == major):
            return True
    return False


def describe_torch() -> dict[str, Any]:
    """Return the fields of a `TorchReport`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpus = describe_gpus()
    compiled_for = torch.cuda.get_arch_list()
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "gpus": gpus,
        "without_kernels": [gpu["name"] for gpu in gpus if not has_kernels(gpu, compiled_for)],
        "warning": " ".join(str(caught[0].message).split()) if caught else "",
    }


if __name__ == "__main__":
    print(json.dumps(describe_torch()))
