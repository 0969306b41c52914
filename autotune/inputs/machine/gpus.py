"""A GPU as torch describes it: the formats that torch can run on it, and its name in the catalogue."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.schema.cluster import Platform
from autotune.schema.units import GIB, MIB

CATALOGUE_NAMES = {
    r"V100-SXM2-32GB": "v100",
    r"A100-SXM4-40GB": "a100-40gb",
    r"A100-SXM4-80GB": "a100-80gb",
    r"H100 (80GB HBM3|SXM)": "h100",
    r"H100 PCIe": "h100-pcie",
    r"\bH200\b(?! NVL)": "h200",
    **{rf"\b{name}\b": name.lower() for name in ("B200", "B300", "GB200", "GB300", "L40S")},
    **{rf"RTX {number}$": f"rtx{number}" for number in (3090, 4090, 4060)},
    **{name: name.lower() for name in ("MI250X", "MI300X", "MI325X", "MI355X")},
}
# ROCm often calls a GPU just "AMD Radeon Graphics". These tell the parts apart: architecture, CUs and memory.
AMD_PARTS = {
    "mi250x": ("gfx90a", 110, 64 * GIB),
    "mi300x": ("gfx942", 304, 192 * GIB),
    "mi325x": ("gfx942", 304, 256 * GIB),
    "mi355x": ("gfx950", 256, 288 * GIB),
}
MEMORY_TOLERANCE = 0.05  # the driver keeps some for itself
# How a trial names an AMD GPU. See `device_name` in trainers/device.py.
AMD_TRIAL_NAME = re.compile(r"(.*?) ?\((gfx\w+), (\d+) CUs, (\d+) MiB\)")


@dataclass(frozen=True)
class Gpu:
    name: str
    platform: Platform
    memory_bytes: int
    bf16: bool
    capability: Sequence[int] | None = None  # CUDA's, as major and minor
    architecture: str | None = None  # AMD's, such as gfx942
    compute_units: int | None = None
    toolkit: Sequence[int] | None = (
        None  # the CUDA or ROCm that torch was built with, as major and minor
    )

    @property
    def formats(self) -> list[str]:
        """The formats that torch has kernels for on this GPU."""
        formats = ["fp32", "bf16"] if self.bf16 else ["fp32"]
        if self.capability:
            formats += _cuda_formats((self.capability[0], self.capability[1]))
        if self.architecture:
            formats += self._rocm_formats(self.architecture)
        return formats

    def _rocm_formats(self, architecture: str) -> list[str]:
        """The same conditions as in torch.testing._internal.common_cuda."""
        if architecture == "gfx950" and self._is_built_with(7, 0):
            return ["fp16", "fp8", "mxfp8", "mxfp4"]
        if architecture.startswith("gfx94") or (
            architecture.startswith("gfx120") and self._is_built_with(6, 3)
        ):
            return ["fp16", "fp8"]
        return ["fp16"]

    @property
    def is_hopper(self) -> bool:
        return bool(self.capability and self.capability[0] == 9)

    @property
    def has_blockwise_fp8(self) -> bool:
        return self.is_hopper and self._is_built_with(12, 9)  # the first cuBLAS with that scaling

    def _is_built_with(self, major: int, minor: int) -> bool:
        return self.toolkit is None or tuple(self.toolkit) >= (major, minor)

    @property
    def device(self) -> str:
        """Its name in the catalogue, or else its own in the same style."""
        return self._catalogue_name() or _hyphenated(self.name) or f"amd-{self.architecture}"

    def _catalogue_name(self) -> str | None:
        if re.search(r"\bMIG\b", self.name):  # a part of a GPU has only a part of its rates
            return None
        named = _catalogue_name_in(self.name)
        if self.architecture is None:
            return named
        by_properties = next((part for part in AMD_PARTS if self._has_properties_of(part)), None)
        names_a_part = re.search(r"MI\d{2}", self.name)
        # An MI350X differs from an MI355X only in its name, and a partition from the whole only in its properties.
        return None if names_a_part and named != by_properties else by_properties

    def _has_properties_of(self, part: str) -> bool:
        architecture, compute_units, memory_bytes = AMD_PARTS[part]
        return (
            self.architecture == architecture
            and self.compute_units in (None, compute_units)
            and abs(self.memory_bytes / memory_bytes - 1) < MEMORY_TOLERANCE
        )

    def is_device(self, device: str) -> bool:
        """Whether `cluster.device` may mean this GPU. A file says t4 for "Tesla T4", and a stored sweep tesla-t4."""
        by_name_alone = _catalogue_name_in(self.name)
        return device in (self.device, by_name_alone) or f"-{_hyphenated(self.name)}".endswith(
            f"-{device}"
        )


def _cuda_formats(capability: tuple[int, int]) -> list[str]:
    """The same conditions as in torch's `scaled_mm`."""
    supported = {
        "fp16": capability >= (7, 0),
        "fp8": capability >= (8, 9),
        "mxfp8": capability >= (10, 0),
        "mxfp4": capability[0] == 10,  # its kernel is for the B200 and B300 alone
        "nvfp4": capability >= (10, 0),
    }
    return [name for name, is_supported in supported.items() if is_supported]


def _catalogue_name_in(name: str) -> str | None:
    return next(
        (device for pattern, device in CATALOGUE_NAMES.items() if re.search(pattern, name)), None
    )


def _hyphenated(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))


def gpu_called(name: str) -> Gpu:
    """The GPU that a trial reported by this name, as far as the name tells which device it is."""
    if found := AMD_TRIAL_NAME.fullmatch(name):
        return Gpu(
            found[1],
            "rocm",
            int(found[4]) * MIB,
            True,
            architecture=found[2],
            compute_units=int(found[3]),
        )
    return Gpu(name, "cuda", memory_bytes=0, bf16=False)
