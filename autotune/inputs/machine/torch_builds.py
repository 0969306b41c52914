"""Choose the build of torch that suits this machine's GPUs, and say why another cannot use them.

scripts/setup_torch.py imports this before anything is installed: use only the standard library.
"""

import os
from collections.abc import Sequence

from autotune.inputs.machine.gpu_drivers import KFD_DEVICE, VISIBILITY_VARIABLES, DriverGpu
from autotune.inputs.machine.torch_probe import TorchReport

MIN_DRIVER_BY_CUDA_MAJOR = {11: 450, 12: 525, 13: 580}
MIN_DRIVER_FOR_CUDA_12_9 = 575
# In place of a backend, this names the build that pip finds by itself: on Linux, that for CUDA 13.
PIP_DEFAULT = "default"


def suited_backend(gpus: Sequence[DriverGpu]) -> str | None:
    """Return the build to install, as uv's `--torch-backend` names it, or None if none would work.

    uv's own `auto` goes by the driver alone, and would give a V100 a build without its kernels.
    """
    if gpus[0].platform == "rocm":
        return "auto"  # the newest ROCm that has this architecture and this release of torch
    driver = gpus[0].driver or 0
    capabilities = [gpu.capability for gpu in gpus if gpu.capability]
    if driver < MIN_DRIVER_BY_CUDA_MAJOR[12]:
        return None
    # The builds and their GPUs are listed in torch.cuda.PYTORCH_RELEASES_CODE_CC.
    if any(capability < (7, 5) for capability in capabilities):
        return "cu126"
    if driver >= MIN_DRIVER_BY_CUDA_MAJOR[13]:
        return PIP_DEFAULT
    has_blackwell = any(capability >= (10, 0) for capability in capabilities)
    if has_blackwell or driver >= MIN_DRIVER_FOR_CUDA_12_9:
        return "cu129"
    return "cu126"


def why_unusable(gpus: Sequence[DriverGpu], torch: TorchReport) -> str:
    """Return a message that says why this torch cannot use the driver's GPUs, and what to do."""
    gpu = gpus[0]
    suggestion = _how_to_install(gpus)
    if gpu.platform == "cuda" and gpu.driver is None:
        cause = (
            "NVIDIA's loaded driver and its library differ in version, as they do after an update"
        )
        suggestion = "Restart the machine."
    elif not (torch.cuda or torch.rocm):
        cause = "it has no code for any GPU"
    elif bool(torch.rocm) != (gpu.platform == "rocm"):
        cause = "it is for the other vendor's GPUs"
    elif torch.without_kernels:
        cause = f"it has no kernels for {torch.without_kernels[0]}"
    elif gpu.driver and gpu.driver < _min_driver(torch):
        cause = f"it needs driver {_min_driver(torch)} or later"
    else:
        cause = f'it says "{torch.warning}"' if torch.warning else "it finds no device"
        suggestion = _what_to_check(gpu)
    return f"This machine has {gpu.label}, which {torch.label} cannot use: {cause}.\n{suggestion}"


def _min_driver(torch: TorchReport) -> int:
    cuda_major = int(str(torch.cuda).split(".")[0])
    return MIN_DRIVER_BY_CUDA_MAJOR.get(cuda_major, 0)


def _how_to_install(gpus: Sequence[DriverGpu]) -> str:
    backend = suited_backend(gpus)
    if backend is None:
        return (
            f"Update NVIDIA's driver to {MIN_DRIVER_BY_CUDA_MAJOR[12]} or later, "
            "and then run scripts/setup."
        )
    if backend == PIP_DEFAULT:
        backend = "cu130"
    return (
        "In a clone, scripts/setup installs the build that suits it. Elsewhere, run: "
        f"uv pip install --reinstall-package torch --torch-backend={backend} torch"
    )


def _what_to_check(gpu: DriverGpu) -> str:
    for name in VISIBILITY_VARIABLES[gpu.platform]:
        if name in os.environ:
            return f"Check that {name}={os.environ[name]} names GPUs of this machine."
    if gpu.platform == "rocm":
        return (
            f"Check that you may open {KFD_DEVICE} and /dev/dri, "
            "which usually takes the groups render and video."
        )
    return (
        "Check that `python -c 'import torch; torch.cuda.init()'` works, and mend what it reports."
    )
