"""The GPUs that this machine's driver shows, which build of torch suits them, and why another cannot use them.

The set-up script imports this before anything is installed, so it needs only the standard library.
"""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autotune.schema.errors import AutotuneError

KFD_DEVICE = Path("/dev/kfd")  # AMD's compute driver
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# The graphics inside Ryzen processors. The driver shows them, but torch has no build for them.
INTEGRATED_AMD_GRAPHICS = (
    *("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035"),
    *("gfx1036", "gfx1037", "gfx1103", "gfx1152", "gfx1153"),
)
VISIBILITY_VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
}
NO_DEVICES = ("", "-1", "none", "nodevfiles")  # the last is Slurm's

LEAST_DRIVER_BY_CUDA_MAJOR = {11: 450, 12: 525, 13: 580}
DRIVER_OF_CUDA_12_9 = 575
INDEX_DEFAULT = "default"  # in place of a backend: the build that pip finds by itself, which is for CUDA 13 on Linux
TOOL_TIMEOUT_S = 60
PROBE_TIMEOUT_S = 300


class UnusableGpu(AutotuneError):
    """This machine has a GPU, and torch cannot use it."""


@dataclass(frozen=True, kw_only=True)
class DriverGpu:
    platform: Literal["cuda", "rocm"]
    name: str  # of an AMD GPU, its architecture, such as gfx942
    driver: int | None = None  # the major version of NVIDIA's, unless it does not answer
    capability: tuple[int, int] | None = None

    @property
    def label(self) -> str:
        if self.platform == "rocm":
            return f"AMD {self.name}"
        return f"{self.name} (driver {self.driver})" if self.driver else self.name


@dataclass(frozen=True, kw_only=True)
class TorchReport:
    """What `trainers/probe.py` prints."""

    version: str
    cuda: str | None
    rocm: str | None
    gpus: list[dict[str, Any]]
    without_kernels: list[str]  # the names of GPUs that it sees and was not compiled for
    warning: str  # the first that torch gave while it looked for GPUs

    @property
    def uses_gpus(self) -> bool:
        return bool(self.gpus) and not self.without_kernels

    @property
    def label(self) -> str:
        if self.rocm:
            return f"torch {self.version} (a build for ROCm {'.'.join(self.rocm.split('.')[:2])})"
        if self.cuda:
            return f"torch {self.version} (a build for CUDA {self.cuda})"
        return f"torch {self.version} (a build for the CPU)"


def ask_torch(probe_command: Sequence[str]) -> TorchReport:
    """Run the probe. Raises UnusableGpu if it fails, as it does where torch cannot be imported."""
    try:
        done = subprocess.run(
            probe_command, capture_output=True, text=True, check=True, timeout=PROBE_TIMEOUT_S
        )
    except subprocess.SubprocessError as error:
        reason = "".join(str(getattr(error, "stderr", None) or error).strip().splitlines()[-1:])
        raise UnusableGpu(
            f"Torch could not list this machine's GPUs: {reason}\nUse cluster=cpu to do without."
        ) from error
    return TorchReport(**json.loads(done.stdout.splitlines()[-1]))


def driver_gpus() -> list[DriverGpu]:
    """The GPUs that the driver shows, whatever torch sees. There are none if the user has hidden them."""
    found = _nvidia_gpus() or _amd_gpus()
    return [gpu for gpu in found if not _is_hidden(gpu.platform)]


def _is_hidden(platform: str) -> bool:
    values = [os.environ[name] for name in VISIBILITY_VARIABLES[platform] if name in os.environ]
    return any(value.strip().lower() in NO_DEVICES for value in values)


def _output_of(*command: str) -> str:
    """What a vendor's tool prints, or nothing where it is not installed."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TOOL_TIMEOUT_S
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _nvidia_gpus() -> list[DriverGpu]:
    listing = _output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if "version mismatch" in listing:
        return [DriverGpu(platform="cuda", name="an NVIDIA GPU")]
    rows = re.findall(r"^(.+), (\d+)\.\d+", listing, re.MULTILINE)
    if not rows:
        return []
    # An old driver does not know this field, and would refuse the whole of one query.
    listing = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = [
        (int(major), int(minor))
        for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)
    ]
    return [
        DriverGpu(
            platform="cuda",
            name=name,
            driver=int(driver),
            capability=capabilities[index] if len(capabilities) == len(rows) else None,
        )
        for index, (name, driver) in enumerate(rows)
    ]


def _amd_gpus() -> list[DriverGpu]:
    """The kernel's driver lists them without any of ROCm installed. Under WSL only `rocminfo` does."""
    architectures = _kfd_architectures() or re.findall(
        r"^\s*Name:\s+(gfx\w+)", _output_of("rocminfo"), re.MULTILINE
    )
    return [
        DriverGpu(platform="rocm", name=name)
        for name in architectures
        if name not in INTEGRATED_AMD_GRAPHICS
    ]


def _kfd_architectures() -> list[str]:
    if not KFD_DEVICE.exists():  # a container sees the host's /sys even if it was given no GPU
        return []
    architectures = []
    for path in sorted(KFD_NODES.glob("*/properties")):
        try:
            found = re.search(r"^gfx_target_version (\d+)", path.read_text(), re.MULTILINE)
        except OSError:  # the GPU belongs to another job
            continue
        version = int(found[1]) if found else 0  # 90010 is gfx90a, and a CPU has 0
        if version:
            architectures.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return architectures


def suited_backend(gpus: Sequence[DriverGpu]) -> str | None:
    """The build of torch to install, as uv's `--torch-backend` names it. None if the driver allows none.

    uv's own `auto` goes by the driver alone. It would give a V100 a build that has no kernels for it.
    """
    if gpus[0].platform == "rocm":
        return "auto"  # the newest ROCm that has this architecture and this release of torch
    driver = gpus[0].driver or 0
    capabilities = [gpu.capability for gpu in gpus if gpu.capability]
    if driver < LEAST_DRIVER_BY_CUDA_MAJOR[12]:
        return None
    # The builds and their GPUs are listed in torch.cuda.PYTORCH_RELEASES_CODE_CC.
    if any(capability < (7, 5) for capability in capabilities):
        return "cu126"
    if driver >= LEAST_DRIVER_BY_CUDA_MAJOR[13]:
        return INDEX_DEFAULT
    if driver >= DRIVER_OF_CUDA_12_9 or any(capability >= (10, 0) for capability in capabilities):
        return "cu129"
    return "cu126"


def why_unusable(gpus: Sequence[DriverGpu], torch: TorchReport) -> str:
    """Why that torch cannot use the driver's GPUs, and the cure."""
    gpu = gpus[0]
    cure = _how_to_install(gpus)
    if gpu.platform == "cuda" and gpu.driver is None:
        cause = (
            "NVIDIA's loaded driver and its library differ in version, as they do after an update"
        )
        cure = "Restart the machine."
    elif not (torch.cuda or torch.rocm):
        cause = "it has no code for any GPU"
    elif bool(torch.rocm) != (gpu.platform == "rocm"):
        cause = "it is for the other vendor's GPUs"
    elif torch.without_kernels:
        cause = f"it has no kernels for {torch.without_kernels[0]}"
    elif gpu.driver and gpu.driver < _least_driver(torch):
        cause = f"it needs driver {_least_driver(torch)} or later"
    else:
        cause = f'it says "{torch.warning}"' if torch.warning else "it finds no device"
        cure = _what_to_check(gpu)
    return f"This machine has {gpu.label}, which {torch.label} cannot use: {cause}.\n{cure}"


def _least_driver(torch: TorchReport) -> int:
    return LEAST_DRIVER_BY_CUDA_MAJOR.get(int(str(torch.cuda).split(".")[0]), 0)


def _how_to_install(gpus: Sequence[DriverGpu]) -> str:
    backend = suited_backend(gpus)
    if backend is None:
        return f"Update NVIDIA's driver to {LEAST_DRIVER_BY_CUDA_MAJOR[12]} or later, and then run scripts/setup."
    backend = "cu130" if backend == INDEX_DEFAULT else backend
    return (
        "In a clone, scripts/setup installs the build that suits it. Elsewhere, run: "
        f"uv pip install --reinstall-package torch --torch-backend={backend} torch"
    )


def _what_to_check(gpu: DriverGpu) -> str:
    for name in VISIBILITY_VARIABLES[gpu.platform]:
        if name in os.environ:
            return f"Check that {name}={os.environ[name]} names GPUs of this machine."
    if gpu.platform == "rocm":
        return f"Check that you may open {KFD_DEVICE} and /dev/dri, which usually takes the groups render and video."
    return (
        "Check that `python -c 'import torch; torch.cuda.init()'` works, and mend what it reports."
    )
