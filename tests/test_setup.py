"""scripts/setup runs for real in a copy of the checkout, where pip and uv only record calls."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.machines import (
    H100,
    MI300X,
    V100,
    write_nvidia_smi,
    write_rocminfo,
    write_tool,
    write_torch,
)

ROOT = Path(__file__).parent.parent
NEEDED = [
    "scripts/setup",
    "scripts/setup_torch.py",
    "trainers/probe.py",
    "pyproject.toml",
    "constraints.txt",
    "autotune/__init__.py",
    "autotune/inputs/__init__.py",
    "autotune/inputs/machine/__init__.py",
    "autotune/inputs/machine/torch_builds.py",
    "autotune/inputs/machine/gpu_drivers.py",
    "autotune/inputs/machine/torch_probe.py",
    "autotune/schema/__init__.py",
    "autotune/schema/errors.py",
]
# This stands in for pip and uv. Asked for torch, it installs the one that the test has laid out in
# `offered`, and fails if there is none.
INSTALLER = """
import os, shutil, sys
from pathlib import Path

site, words = Path(__file__).parent, sys.argv[1:]
home = Path(sys.prefix).parent.parent
with (home / "calls").open("a") as calls:
    print(os.environ.get("UV_AMD_GPU_ARCHITECTURE", ""), Path(__file__).stem, *words, file=calls)
if "uninstall" in words:
    for folder in site.glob("torch*"):
        shutil.rmtree(folder)
elif "torch" in words:
    shutil.copytree(home / "offered", site, dirs_exist_ok=True)
"""


def new_venv(folder):
    """Create an empty venv, and return its site-packages."""
    venv.create(folder, symlinks=True)
    [site_packages] = folder.glob("lib/python*/site-packages")
    return site_packages


class Machine:
    """This is a folder with a checkout, its .venv, the user's own Python and the GPU tools."""

    def __init__(self, home):
        self.home = home
        self.tools = home / "tools"
        self.offered = home / "offered"
        for name in NEEDED:
            (home / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / "clone" / name)
        self.own = new_venv(home / "clone/.venv")
        self.chosen = new_venv(home / "chosen")
        write_tool(home / "clone/.venv/bin", "pip", "")
        for name in ("pip", "uv"):
            (self.own / f"{name}.py").write_text(INSTALLER)
        for name in ("nvidia-smi", "rocminfo"):  # in case this machine has real ones
            write_tool(self.tools, name, "exit 6")

    def setup(self, *extras, status=0, **variables):
        """Run scripts/setup, keep the installers' calls, and return what it said."""
        (self.home / "calls").write_text("")
        environment = {
            "PATH": f"{self.tools}:{os.defpath}",
            "PYTHON": str(self.home / "chosen/bin/python"),
        }
        command = [self.home / "clone/scripts/setup", *extras]
        done = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        self.calls = [line.strip() for line in (self.home / "calls").read_text().splitlines()]
        return done.stderr

    @property
    def torch_installs(self):
        return [call for call in self.calls if call.endswith(" torch") and "uninstall" not in call]

    @property
    def torch_in_use(self):
        python = self.home / "clone/.venv/bin/python"
        command = [python, "-P", "-c", "import torch; print(torch.__version__)"]
        return subprocess.run(command, env={}, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def machine(tmp_path):
    if Path("/dev/kfd").exists() or sys.platform != "linux":
        pytest.skip("needs Linux, and no AMD driver of its own")
    return Machine(tmp_path / "a home")


@pytest.fixture
def h100(machine):
    write_nvidia_smi(machine.tools, H100["name"], "550.90.07", "9.0")
    return machine


def test_without_a_gpu_pip_installs_the_pinned_release_once(machine):
    assert "torch" not in machine.setup()
    assert machine.calls == ["pip install --quiet --constraint constraints.txt --editable ."]
    assert (machine.setup(), machine.calls) == ("", [])


def test_hidden_gpus_count_as_none(h100):
    assert "torch" not in h100.setup(CUDA_VISIBLE_DEVICES="")


def test_the_chosen_pythons_torch_is_reused_and_never_replaced(h100):
    write_torch(h100.chosen, "2.12.1+cu126", cuda="12.6", gpus=[H100, H100])
    write_torch(h100.own, "2.13.0+cpu")
    said = h100.setup()
    assert "Reusing torch 2.12.1+cu126 (a build for CUDA 12.6)" in said
    assert "2 x NVIDIA H100" in said
    assert (h100.torch_in_use, h100.torch_installs) == ("2.12.1+cu126", [])
    assert (h100.setup(), h100.calls) == ("", [])
    h100.setup("test", CUDA_VISIBLE_DEVICES="")
    assert h100.calls == ["pip install --quiet --constraint /dev/null --editable .[test]"]


def test_a_working_torch_in_the_venv_is_kept(h100):
    write_torch(h100.own, "2.11.0+cu126", cuda="12.6", gpus=[H100])
    assert "Keeping torch 2.11.0+cu126" in h100.setup()
    assert len(h100.calls) == 1 and "constraints.txt" not in h100.calls[0]


def test_a_torch_that_is_too_old_is_not_reused(h100):
    write_torch(h100.chosen, "2.9.1+cu126", cuda="12.6", gpus=[H100])
    write_torch(h100.offered, "2.13.0+cu126", cuda="12.6", gpus=[H100])
    said = h100.setup()
    assert "older than autotune needs" in said and "Installed torch 2.13.0+cu126" in said
    assert h100.torch_installs[0].endswith(
        "--torch-backend=cu126 --constraint constraints.txt torch"
    )


def test_a_build_without_kernels_for_the_gpu_is_replaced(machine):
    write_nvidia_smi(machine.tools, V100["name"], "580.65.06", "7.0")
    write_torch(machine.own, "2.13.0", cuda="13.0", gpus=[V100])
    write_torch(machine.offered, "2.13.0+cu126", cuda="12.6", gpus=[V100])
    assert "warning" not in machine.setup()
    assert "--torch-backend=cu126" in machine.torch_installs[0]
    assert machine.torch_in_use == "2.13.0+cu126"


def test_a_new_driver_needs_only_pip(machine):
    write_nvidia_smi(machine.tools, H100["name"], "580.65.06", "9.0")
    write_torch(machine.offered, "2.13.0", cuda="13.0", gpus=[H100])
    said = machine.setup()
    assert "Installed torch 2.13.0 (a build for CUDA 13.0). It sees 1 x NVIDIA H100" in said
    assert machine.torch_installs == ["pip --quiet install --constraint constraints.txt torch"]


def test_an_amd_machine_gets_the_rocm_build_for_its_architecture(machine):
    write_rocminfo(machine.tools, "gfx942")
    write_torch(machine.own, "2.13.0", cuda="13.0")
    write_torch(machine.offered, "2.13.0+rocm7.2", hip="7.2.26015", gpus=[MI300X])
    assert "(a build for ROCm 7.2). It sees 1 x AMD" in machine.setup()
    [call] = machine.torch_installs
    assert call.startswith("gfx942 uv pip install") and "--torch-backend=auto" in call


def test_the_users_choice_of_build_holds_in_later_runs(h100):
    write_torch(h100.own, "2.13.0+cu126", cuda="12.6", gpus=[H100])
    write_torch(h100.offered, "2.13.0+cpu")
    assert "no code for any GPU" in h100.setup(AUTOTUNE_TORCH_BACKEND="cpu")
    assert "--torch-backend=cpu" in h100.torch_installs[0]
    assert (h100.setup(), h100.torch_in_use) == ("", "2.13.0+cpu")


def test_a_driver_that_is_too_old_is_named_and_its_update_is_noticed(machine):
    write_nvidia_smi(
        machine.tools, V100["name"], "470.82.01", 'Field \\"compute_cap\\" is not a valid field'
    )
    write_torch(machine.offered, "2.13.0", cuda="13.0")
    assert "Update NVIDIA's driver to 525 or later" in machine.setup()
    write_nvidia_smi(machine.tools, V100["name"], "550.90.07", "7.0")
    write_torch(machine.offered, "2.13.0+cu126", cuda="12.6", gpus=[V100])
    assert "It sees 1 x Tesla V100" in machine.setup()


def test_a_failed_download_stops_the_set_up_and_is_tried_again(h100):
    assert "error: torch was not installed" in h100.setup(status=1)
    assert not any("--editable" in call for call in h100.calls)
    write_torch(h100.offered, "2.13.0+cu126", cuda="12.6", gpus=[H100])
    assert "Installed torch" in h100.setup()
