"""Fake a GPU machine, with a vendor's tools on PATH and a torch that answers only the probe."""

import shutil

from autotune.schema.units import GIB

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "total_memory": 79 * GIB,
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
}
V100 = {
    "name": "Tesla V100-SXM2-32GB",
    "total_memory": 32 * GIB,
    "major": 7,
    "minor": 0,
    "multi_processor_count": 80,
}
MI300X = {
    "name": "AMD Radeon Graphics",
    "total_memory": 196592 * 2**20,
    "gcnArchName": "gfx942:sramecc+:xnack-",
    "multi_processor_count": 304,
}
COMPILED_FOR = {
    "12.6": ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    "12.9": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    "13.0": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    None: ["gfx90a", "gfx942", "gfx950"],
}
TORCH = """
from types import SimpleNamespace

__version__ = {release!r}
version = SimpleNamespace(cuda={cuda!r}, hip={hip!r})
_gpus = {gpus!r}
cuda = SimpleNamespace(
    is_available=lambda: bool(_gpus),
    device_count=lambda: len(_gpus),
    get_device_properties=lambda index: SimpleNamespace(**_gpus[index]),
    get_arch_list=lambda: {compiled_for!r} if _gpus else [],
)
"""


def write_torch(folder, release="2.13.0", *, cuda=None, hip=None, gpus=()):
    """Install a torch that sees these GPUs in the folder, in place of any other."""
    for old in folder.glob("torch*"):
        shutil.rmtree(old)
    source = TORCH.format(
        release=release, cuda=cuda, hip=hip, gpus=list(gpus), compiled_for=COMPILED_FOR[cuda]
    )
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {release}\n"
    for path, text in [
        ("torch/__init__.py", source),
        (f"torch-{release}.dist-info/METADATA", metadata),
    ]:
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(text)


def write_tool(folder, name, script):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def write_nvidia_smi(folder, name, driver, capability):
    script = (
        f'case "$1" in *compute_cap*) echo "{capability}" ;; *) echo "{name}, {driver}" ;; esac'
    )
    write_tool(folder, "nvidia-smi", script)


def write_rocminfo(folder, architecture):
    lines = ["AMD EPYC 9654", architecture, f"amdgcn-amd-amdhsa--{architecture}:sramecc+:xnack-"]
    write_tool(folder, "rocminfo", "\n".join(f'echo "  Name:      {line}"' for line in lines))
