"""Ask torch, in another process, how it was built and which GPUs it sees.

scripts/setup_torch.py imports this before anything is installed: use only the standard library.
"""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.schema.errors import AutotuneError

PROBE_TIMEOUT_S = 300


class UnusableGpu(AutotuneError):
    """This machine has a GPU, and torch cannot use it."""


@dataclass(frozen=True, kw_only=True)
class TorchReport:
    """One installation of torch, as `trainers/probe.py` describes it."""

    version: str
    cuda: str | None
    rocm: str | None
    gpus: list[dict[str, Any]]
    without_kernels: list[str]
    """The names of the GPUs that it sees but was not compiled for."""
    warning: str
    """The first warning that it gave while it looked for GPUs."""

    @property
    def uses_gpus(self) -> bool:
        """Whether it sees GPUs, and has kernels for all of them."""
        return bool(self.gpus) and not self.without_kernels

    @property
    def label(self) -> str:
        """Its version and build, for messages."""
        if self.rocm:
            major_and_minor = ".".join(self.rocm.split(".")[:2])
            return f"torch {self.version} (a build for ROCm {major_and_minor})"
        if self.cuda:
            return f"torch {self.version} (a build for CUDA {self.cuda})"
        return f"torch {self.version} (a build for the CPU)"


def ask_torch(probe_command: Sequence[str]) -> TorchReport:
    """Return the probe's report. Raise UnusableGpu if it fails, as when torch does not import."""
    try:
        process = subprocess.run(
            probe_command, capture_output=True, text=True, check=True, timeout=PROBE_TIMEOUT_S
        )
    except subprocess.SubprocessError as error:
        lines = str(getattr(error, "stderr", None) or error).strip().splitlines()
        reason = lines[-1] if lines else ""
        raise UnusableGpu(
            f"Torch could not list this machine's GPUs: {reason}\nUse cluster=cpu to do without."
        ) from error
    return TorchReport(**json.loads(process.stdout.splitlines()[-1]))
