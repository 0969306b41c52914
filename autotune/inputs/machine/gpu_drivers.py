"""List the GPUs that this machine's driver shows, whether or not torch can use them.

scripts/setup_torch.py imports this before anything is installed: use only the standard library.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

KFD_DEVICE = Path("/dev/kfd")  # AMD's compute driver
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# The driver shows the graphics inside Ryzen processors too, but torch has no build for them.
INTEGRATED_AMD_GRAPHICS = (
    "gfx902",
    "gfx909",
    "gfx90c",
    "gfx1033",
    "gfx1035",
    "gfx1036",
    "gfx1037",
    "gfx1103",
    "gfx1152",
    "gfx1153",
)
VISIBILITY_VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
}
VALUES_THAT_HIDE_ALL = ("", "-1", "none", "nodevfiles")  # the last is Slurm's
TOOL_TIMEOUT_S = 60


@dataclass(frozen=True, kw_only=True)
class DriverGpu:
    """A GPU as its driver describes it."""

    platform: Literal["cuda", "rocm"]
    name: str
    """Its name or, for an AMD GPU, its architecture, such as gfx942."""
    driver: int | None = None
    """The major version of NVIDIA's driver. It is None if the driver does not answer."""
    capability: tuple[int, int] | None = None
    """Its CUDA compute capability, as major and minor."""

    @property
    def label(self) -> str:
        """The GPU's name for messages."""
        if self.platform == "rocm":
            return f"AMD {self.name}"
        return f"{self.name} (driver {self.driver})" if self.driver else self.name


def driver_gpus() -> list[DriverGpu]:
    """Return the GPUs that the driver shows, or none if the user has hidden them all."""
    gpus = _nvidia_gpus() or _amd_gpus()
    return [gpu for gpu in gpus if not _is_hidden(gpu.platform)]


def _is_hidden(platform: str) -> bool:
    values = [os.environ[name] for name in VISIBILITY_VARIABLES[platform] if name in os.environ]
    return any(value.strip().lower() in VALUES_THAT_HIDE_ALL for value in values)


def _nvidia_gpus() -> list[DriverGpu]:
    listing = _output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if "version mismatch" in listing:
        return [DriverGpu(platform="cuda", name="an NVIDIA GPU")]
    rows = re.findall(r"^(.+), (\d+)\.\d+", listing, re.MULTILINE)
    if not rows:
        return []
    capabilities = _nvidia_capabilities(len(rows))
    return [
        DriverGpu(platform="cuda", name=name, driver=int(driver), capability=capability)
        for (name, driver), capability in zip(rows, capabilities, strict=True)
    ]


def _nvidia_capabilities(gpu_count: int) -> list[tuple[int, int] | None]:
    # This has a query of its own, since an old driver refuses any query with this field in it.
    listing = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    rows = re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)
    if len(rows) != gpu_count:
        return [None] * gpu_count
    return [(int(major), int(minor)) for major, minor in rows]


def _amd_gpus() -> list[DriverGpu]:
    # The kernel lists them without any of ROCm installed. Under WSL, only rocminfo does.
    architectures = _kfd_architectures() or _rocminfo_architectures()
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
            match = re.search(r"^gfx_target_version (\d+)", path.read_text(), re.MULTILINE)
        except OSError:  # the GPU belongs to another job
            continue
        version = int(match[1]) if match else 0  # 90010 is gfx90a, and a CPU has 0
        if version:
            architectures.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return architectures


def _rocminfo_architectures() -> list[str]:
    return re.findall(r"^\s*Name:\s+(gfx\w+)", _output_of("rocminfo"), re.MULTILINE)


def _output_of(*command: str) -> str:
    """Return what a vendor's tool prints, or nothing if it is not installed or hangs."""
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TOOL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return process.stdout
