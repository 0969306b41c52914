"""Work out which formats torch can run on a GPU, and which device of the catalogue it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.inputs.machine.catalogue import Entry, device_names, entries_called, entry_of
from autotune.inputs.sizes import parse_bytes
from autotune.schema.cluster import Platform
from autotune.schema.units import MIB

MEMORY_TOLERANCE = 0.05  # the driver keeps some for itself
# A trial names an AMD GPU like this. See `device_name` in trainers/device.py.
AMD_TRIAL_NAME = re.compile(
    r"(?P<name>.*?) ?\((?P<architecture>gfx\w+), (?P<compute_units>\d+) CUs, (?P<mib>\d+) MiB\)"
)


@dataclass(frozen=True)
class Gpu:
    """A GPU as torch describes it."""

    name: str
    platform: Platform
    memory_bytes: int
    bf16: bool
    capability: Sequence[int] | None = None
    """Its CUDA compute capability, as major and minor."""
    architecture: str | None = None
    """Its AMD architecture, such as gfx942."""
    compute_units: int | None = None
    toolkit: Sequence[int] | None = None
    """The version of CUDA or ROCm that torch was built with, as major and minor."""

    @property
    def formats(self) -> list[str]:
        """The formats that torch has kernels for on this GPU."""
        formats = ["fp32", "bf16"] if self.bf16 else ["fp32"]
        if self.capability:
            formats += _cuda_formats((self.capability[0], self.capability[1]))
        if self.architecture:
            formats += self._rocm_formats(self.architecture)
        return formats

    @property
    def compute_capability(self) -> float | None:
        """Its capability as `cluster.compute_capability` has it, such as 8.6."""
        return float(f"{self.capability[0]}.{self.capability[1]}") if self.capability else None

    @property
    def is_hopper(self) -> bool:
        """Whether it is of the H100's generation."""
        return bool(self.capability and self.capability[0] == 9)

    @property
    def has_blockwise_fp8(self) -> bool:
        """Whether torch can run FP8 with blockwise scaling on it."""
        return self.is_hopper and self._is_built_with(12, 9)  # the first cuBLAS with that scaling

    @property
    def device(self) -> str:
        """Its name in the catalogue, or else its own name in the same style."""
        return self._catalogue_name() or _hyphenated(self.name) or f"amd-{self.architecture}"

    def is_device(self, device: str) -> bool:
        """Return whether this value of `cluster.device` may mean this GPU."""
        if device in (self.device, _catalogue_name_in(self.name)):
            return True
        # For a "Tesla T4", a user's file says t4 and a stored sweep tesla-t4.
        return f"-{_hyphenated(self.name)}".endswith(f"-{device}")

    def _rocm_formats(self, architecture: str) -> list[str]:
        # The conditions are those of torch.testing._internal.common_cuda.
        if architecture == "gfx950" and self._is_built_with(7, 0):
            return ["fp16", "fp8", "mxfp8", "mxfp4"]
        if architecture.startswith("gfx94"):
            return ["fp16", "fp8"]
        if architecture.startswith("gfx120") and self._is_built_with(6, 3):
            return ["fp16", "fp8"]
        return ["fp16"]

    def _is_built_with(self, major: int, minor: int) -> bool:
        """Return whether torch's toolkit is this version or later. An unknown one counts."""
        return self.toolkit is None or tuple(self.toolkit) >= (major, minor)

    def _catalogue_name(self) -> str | None:
        if re.search(r"\bMIG\b", self.name):  # a part of a GPU has only a part of its rates
            return None
        by_name = _catalogue_name_in(self.name)
        if self.architecture is None:
            return by_name
        # ROCm often calls a GPU "AMD Radeon Graphics", so its properties must identify it.
        by_properties = [name for name in device_names() if self._has_properties_of(entry_of(name))]
        # If the name says which part it is, the two must agree. An MI350X differs from an MI355X
        # only in its name, and a partition from the whole GPU only in its properties.
        if re.search(r"(MI|RX |W)\d{2}", self.name):
            return by_name if by_name in by_properties else None
        return max(by_properties, key=lambda name: entry_of(name)["bf16_tflops"], default=None)

    def _has_properties_of(self, entry: Entry) -> bool:
        if self.architecture != entry.get("architecture"):
            return False
        units = entry["compute_units"]
        if entry["architecture"].startswith("gfx1"):  # torch counts a Radeon's CUs in pairs
            units //= 2
        memory_share = self.memory_bytes / parse_bytes("cluster.memory", entry["memory"])
        return self.compute_units in (None, units) and abs(memory_share - 1) < MEMORY_TOLERANCE


def gpu_called(name: str) -> Gpu:
    """Return the GPU that a trial reported by this name, with just enough to tell its `device`."""
    amd = AMD_TRIAL_NAME.fullmatch(name)
    if amd is None:
        return Gpu(name, "cuda", memory_bytes=0, bf16=False)
    return Gpu(
        amd["name"],
        "rocm",
        memory_bytes=int(amd["mib"]) * MIB,
        bf16=True,
        architecture=amd["architecture"],
        compute_units=int(amd["compute_units"]),
    )


def _cuda_formats(capability: tuple[int, int]) -> list[str]:
    # The conditions are those of torch's `scaled_mm`.
    formats = []
    if capability >= (7, 0):
        formats.append("fp16")
    if capability >= (8, 9):
        formats.append("fp8")
    if capability >= (10, 0):
        formats.append("mxfp8")
        if capability[0] == 10:  # this kernel is for the B200 and B300 alone
            formats.append("mxfp4")
        formats.append("nvfp4")
    return formats


def _catalogue_name_in(name: str) -> str | None:
    devices = [device for device in entries_called(name) if "driver_names" in entry_of(device)]
    return devices[0] if len(devices) == 1 else None


def _hyphenated(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))
