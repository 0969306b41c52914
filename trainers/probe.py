"""Print the GPUs that torch sees, as JSON. The driver runs this in a process of its own, and so stays free of torch."""

import json
from typing import Any

import torch

from .device import gpu_platform


def describe_gpus() -> list[dict[str, Any]]:
    platform = gpu_platform()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count() if platform else 0)]
    # BF16 came with compute capability 8; torch takes every ROCm GPU to have it.
    return [
        {
            "name": gpu.name,
            "platform": platform,
            "memory_bytes": gpu.total_memory,
            "bf16": platform == "rocm" or gpu.major >= 8,
            "capability": None if platform == "rocm" else [gpu.major, gpu.minor],
        }
        for gpu in gpus
    ]


if __name__ == "__main__":
    print(json.dumps(describe_gpus()))
