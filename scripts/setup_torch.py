"""Give .venv a torch that can use this machine's GPUs, and say which: setup_torch.py PYTHON

scripts/setup runs this with the Python of .venv, before anything is installed there. PYTHON is the
interpreter that the user chose, whose own torch is reused if it works. A machine without a GPU is
left alone.

AUTOTUNE_TORCH_BACKEND names the build to install instead: a value of uv's --torch-backend, such as
cu126, rocm7.2 or cpu, or `default` for the build that pip finds in its own index.
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from autotune.inputs.machine.gpu_drivers import DriverGpu, driver_gpus
from autotune.inputs.machine.torch_builds import PIP_DEFAULT, suited_backend, why_unusable
from autotune.inputs.machine.torch_probe import TorchReport, UnusableGpu, ask_torch

ROOT = Path(__file__).resolve().parent.parent
BACKEND_VARIABLE = "AUTOTUNE_TORCH_BACKEND"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
# This file puts another Python's packages on the path of .venv.
BORROWED_PTH = SITE_PACKAGES / "borrowed-torch.pth"
# While this record of the last run exists, scripts/setup leaves the release of torch alone.
RECORD = Path(sys.prefix) / ".torch.json"
PIP = (sys.executable, "-m", "pip", "--quiet")
PINNED_TORCH = ("--constraint", "constraints.txt", "torch")
PACKAGES_OF_A_BUILD = re.compile(r"torch|(pytorch-)?triton(-.+)?|nvidia-.+-cu\d+")


def main(chosen_python: str) -> None:
    """Reuse or install a torch that suits the GPUs, and record the result for the next run."""
    gpus = driver_gpus()
    asked_backend = os.environ.get(BACKEND_VARIABLE, "")
    if not (gpus or asked_backend) or is_up_to_date(gpus, asked_backend):
        return
    if asked_backend:
        install(asked_backend, gpus)
    elif not try_to_reuse(chosen_python):
        install(suited_backend(gpus), gpus)
    # This takes a new process, since this one has not read a .pth file that was just written.
    version = output_of(sys.executable, "import importlib.metadata as m; print(m.version('torch'))")
    record = {"gpus": labels_of(gpus), "torch": version, "asked": asked_backend}
    RECORD.write_text(json.dumps(record))


def is_up_to_date(gpus: Sequence[DriverGpu], asked_backend: str) -> bool:
    """Return whether the GPUs, the driver and torch are as the last run left them.

    Every scripts/run asks this, so it does not import torch.
    """
    try:
        record = json.loads(RECORD.read_text())
        version = importlib.metadata.version("torch")
    except (OSError, ValueError, importlib.metadata.PackageNotFoundError):
        return False
    is_unchanged = record["gpus"] == labels_of(gpus) and record["torch"] == version
    return is_unchanged and is_new_enough(version) and asked_backend in ("", record["asked"])


def try_to_reuse(chosen_python: str) -> bool:
    """Keep the torch in .venv, or else borrow the chosen Python's. Return whether either works."""
    torch = working_torch(sys.executable)
    if torch:
        say(f"Keeping {torch.label} in .venv. It sees {gpus_seen_by(torch)}.")
        return True

    abi = output_of(chosen_python, "import sysconfig; print(sysconfig.get_config_var('SOABI'))")
    if abi != sysconfig.get_config_var("SOABI"):
        return False
    torch = working_torch(chosen_python)
    if torch is None:
        return False
    remove_torch()
    borrow_packages(chosen_python)
    say(f"Reusing {torch.label} from {chosen_python}. It sees {gpus_seen_by(torch)}.")
    return True


def borrow_packages(python: str) -> None:
    """Put that Python's packages on the path of .venv.

    Unlike a venv's --system-site-packages, this also works when that Python is in a venv itself.
    """
    folders = output_of(python, "import sys; print(*sys.path, sep='\\n')").splitlines()
    lines = [
        f"import site; site.addsitedir({folder!a})\n"
        for folder in folders
        if folder.endswith("-packages")
    ]
    BORROWED_PTH.write_text("".join(lines))


def install(backend: str | None, gpus: Sequence[DriverGpu]) -> None:
    """Install a build of torch, and say what it sees.

    None means that no build suits the driver. Pip's default still serves `plan` and cluster=cpu.
    """
    purpose = f" for {gpus[0].label}" if gpus else ""
    if backend in (None, PIP_DEFAULT):
        say(f"Installing pip's default build of torch{purpose}. It takes a few minutes.")
        if backend == PIP_DEFAULT:
            remove_torch()
        run_installer(*PIP, "install", *PINNED_TORCH)
    else:
        is_rocm = backend == "auto" and bool(gpus) and gpus[0].platform == "rocm"
        build = "ROCm" if is_rocm else backend
        say(f"Installing the {build} build of torch{purpose}. It takes a few minutes.")
        if is_rocm:  # uv would look for a tool of ROCm's, and without it take the CPU's build
            os.environ.setdefault("UV_AMD_GPU_ARCHITECTURE", gpus[0].name)
        run_installer(*PIP, "install", "--upgrade", "uv")
        remove_torch()
        uv_install = (sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable)
        run_installer(*uv_install, f"--torch-backend={backend}", *PINNED_TORCH)
    report_installed(gpus)


def report_installed(gpus: Sequence[DriverGpu]) -> None:
    """Say what the new torch sees, and warn if it cannot use the GPUs. Exit if it does not run."""
    try:
        torch = probe(sys.executable)
    except UnusableGpu as error:
        reason = str(error).splitlines()[0]
        sys.exit(f"error: {reason}\nSet {BACKEND_VARIABLE} to install another build.")
    say(f"Installed {torch.label}. It sees {gpus_seen_by(torch)}.")
    if gpus and not torch.uses_gpus:
        say(f"warning: {why_unusable(gpus, torch)}")
        say(f"To choose a build yourself, set {BACKEND_VARIABLE}.")


def remove_torch() -> None:
    """Uninstall the build that is in .venv.

    Pip takes all builds of a release for the same package, and their libraries clash.
    """
    BORROWED_PTH.unlink(missing_ok=True)
    installed = importlib.metadata.distributions(path=[str(SITE_PACKAGES)])
    names = [package.name for package in installed if PACKAGES_OF_A_BUILD.fullmatch(package.name)]
    if names:
        run_installer(*PIP, "uninstall", "--yes", *names)


def working_torch(python: str) -> TorchReport | None:
    """Return that Python's torch, if it has one that is new enough and can use the GPUs."""
    try:
        torch = probe(python)
    except UnusableGpu:
        return None
    if not torch.uses_gpus:
        return None
    if not is_new_enough(torch.version):
        say(f"{python} has {torch.label}, which is older than autotune needs.")
        return None
    return torch


def probe(python: str) -> TorchReport:
    """Return the report on that Python's torch, or raise UnusableGpu if it has none that runs."""
    return ask_torch([python, "-P", str(ROOT / "trainers/probe.py")])


def is_new_enough(version: str) -> bool:
    """Return whether a version of torch meets the requirement in pyproject.toml."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = [name for name in dependencies if name.startswith("torch>=")]
    minimum = major_and_minor(requirement)
    # To pip, a pre-release such as NVIDIA's 2.11.0a0 comes before 2.11, so it would be replaced.
    if re.match(r"\d+\.\d+\.0(a|b|rc|\.dev)", version):
        return major_and_minor(version) > minimum
    return major_and_minor(version) >= minimum


def major_and_minor(text: str) -> list[int]:
    """Return the first two numbers in a version or a requirement."""
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def labels_of(gpus: Sequence[DriverGpu]) -> list[str]:
    """Return the kinds of GPU, with their driver, in a form that compares between runs."""
    return sorted({gpu.label for gpu in gpus})


def gpus_seen_by(torch: TorchReport) -> str:
    """Return a phrase such as "8 x NVIDIA H100 80GB HBM3" or "no GPU"."""
    return f"{len(torch.gpus)} x {torch.gpus[0]['name']}" if torch.gpus else "no GPU"


def output_of(python: str, code: str) -> str:
    """Return what the code prints in that Python."""
    return subprocess.run([python, "-P", "-c", code], capture_output=True, text=True).stdout.strip()


def run_installer(*command: str) -> None:
    """Run pip or uv, and exit with a suggestion if it fails."""
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(
            "error: torch was not installed. Name a Python whose torch sees the GPUs in PYTHON, "
            f"or another build in {BACKEND_VARIABLE}, such as cu126, rocm7.2, cpu or default."
        )


def say(message: str) -> None:
    """Print to standard error, since standard output belongs to the command that follows."""
    print(message, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
