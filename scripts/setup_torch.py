"""Give .venv a torch that can use this machine's GPUs, and say which: setup_torch.py PYTHON

scripts/setup runs this with the Python of .venv, before anything is installed there. PYTHON is the interpreter that
the user chose, whose own torch is reused if it works. A machine without a GPU is left alone.

AUTOTUNE_TORCH_BACKEND names the build to install instead: a value of uv's --torch-backend, such as cu126, rocm7.2
or cpu, or `default` for the build that pip finds in its own index.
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

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from autotune.inputs.machine import drivers  # noqa: E402
from autotune.inputs.machine.drivers import DriverGpu, TorchReport  # noqa: E402

BACKEND_VARIABLE = "AUTOTUNE_TORCH_BACKEND"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
BORROWED = SITE_PACKAGES / "borrowed-torch.pth"
RECORD = (
    Path(sys.prefix) / ".torch.json"
)  # while it exists, scripts/setup leaves the release of torch alone
PIP = (sys.executable, "-m", "pip", "--quiet")
PINNED_TORCH = ("--constraint", "constraints.txt", "torch")
PARTS_OF_A_BUILD = re.compile(r"torch|(pytorch-)?triton(-.+)?|nvidia-.+-cu\d+")


def main(chosen_python: str) -> None:
    gpus = drivers.driver_gpus()
    asked = os.environ.get(BACKEND_VARIABLE, "")
    if not (gpus or asked) or is_up_to_date(gpus, asked):
        return
    if asked or not reuse(chosen_python):
        install(asked or drivers.suited_backend(gpus), gpus)
    # A new process, since this one has not read a .pth file that was just written.
    version = output_of(sys.executable, "import importlib.metadata as m; print(m.version('torch'))")
    RECORD.write_text(json.dumps({"gpus": labels_of(gpus), "torch": version, "asked": asked}))


def is_up_to_date(gpus: Sequence[DriverGpu], asked: str) -> bool:
    """Whether the GPUs, the driver and torch are as the last run left them. Every scripts/run asks, so it is quick."""
    try:
        record, version = json.loads(RECORD.read_text()), importlib.metadata.version("torch")
    except (OSError, ValueError, importlib.metadata.PackageNotFoundError):
        return False
    is_the_same = record["gpus"] == labels_of(gpus) and record["torch"] == version
    return is_the_same and is_new_enough(version) and asked in ("", record["asked"])


def reuse(chosen_python: str) -> bool:
    """Keep the torch in .venv, or else borrow the chosen Python's. Returns whether either can use the GPUs."""
    if torch := working_torch(sys.executable):
        say(f"Keeping {torch.label} in .venv. It sees {names_of(torch)}.")
        return True
    abi = output_of(chosen_python, "import sysconfig; print(sysconfig.get_config_var('SOABI'))")
    torch = working_torch(chosen_python) if abi == sysconfig.get_config_var("SOABI") else None
    if torch is None:
        return False
    remove_torch()
    # Unlike a venv's --system-site-packages, this also works when the chosen Python is in a venv itself.
    folders = output_of(chosen_python, "import sys; print(*sys.path, sep='\\n')").splitlines()
    lines = [
        f"import site; site.addsitedir({folder!a})\n"
        for folder in folders
        if folder.endswith("-packages")
    ]
    BORROWED.write_text("".join(lines))
    say(f"Reusing {torch.label} from {chosen_python}. It sees {names_of(torch)}.")
    return True


def install(backend: str | None, gpus: Sequence[DriverGpu]) -> None:
    """Without a backend that suits the driver, the default build still serves `plan` and cluster=cpu."""
    purpose = f" for {gpus[0].label}" if gpus else ""
    if backend in (None, drivers.INDEX_DEFAULT):
        say(f"Installing pip's default build of torch{purpose}. It takes a few minutes.")
        if backend is not None:
            remove_torch()
        run(*PIP, "install", *PINNED_TORCH)
    else:
        is_rocm = backend == "auto" and bool(gpus) and gpus[0].platform == "rocm"
        say(
            f"Installing the {'ROCm' if is_rocm else backend} build of torch{purpose}. It takes a few minutes."
        )
        if is_rocm:  # uv would look for a tool of ROCm's, and without it take the CPU's build
            os.environ.setdefault("UV_AMD_GPU_ARCHITECTURE", gpus[0].name)
        run(*PIP, "install", "--upgrade", "uv")
        remove_torch()
        uv = (sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable)
        run(*uv, f"--torch-backend={backend}", *PINNED_TORCH)
    report_installed(gpus)


def report_installed(gpus: Sequence[DriverGpu]) -> None:
    try:
        torch = probe(sys.executable)
    except drivers.UnusableGpu as error:
        sys.exit(
            f"error: {str(error).splitlines()[0]}\nSet {BACKEND_VARIABLE} to install another build."
        )
    say(f"Installed {torch.label}. It sees {names_of(torch)}.")
    if gpus and not torch.uses_gpus:
        say(
            f"warning: {drivers.why_unusable(gpus, torch)}\nTo choose a build yourself, set {BACKEND_VARIABLE}."
        )


def remove_torch() -> None:
    """Take out the build that is there. Pip takes any build of a release for the same, and their libraries clash."""
    BORROWED.unlink(missing_ok=True)
    installed = [
        package.name for package in importlib.metadata.distributions(path=[str(SITE_PACKAGES)])
    ]
    if parts := [name for name in installed if PARTS_OF_A_BUILD.fullmatch(name)]:
        run(*PIP, "uninstall", "--yes", *parts)


def working_torch(python: str) -> TorchReport | None:
    """That Python's torch, if it has one that is new enough and can use the GPUs."""
    try:
        torch = probe(python)
    except drivers.UnusableGpu:
        return None
    if torch.uses_gpus and not is_new_enough(torch.version):
        say(f"{python} has {torch.label}, which is older than autotune needs.")
        return None
    return torch if torch.uses_gpus else None


def probe(python: str) -> TorchReport:
    return drivers.ask_torch([python, "-P", str(ROOT / "trainers/probe.py")])


def is_new_enough(version: str) -> bool:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = [name for name in dependencies if name.startswith("torch>=")]
    # Releases such as NVIDIA's 2.11.0a0 come before 2.11 to pip, which would replace them.
    least = major_and_minor(requirement)
    is_early = major_and_minor(version) == least and re.match(r"\d+\.\d+\.0(a|b|rc|\.dev)", version)
    return major_and_minor(version) >= least and not is_early


def major_and_minor(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def labels_of(gpus: Sequence[DriverGpu]) -> list[str]:
    return sorted({gpu.label for gpu in gpus})


def names_of(torch: TorchReport) -> str:
    return f"{len(torch.gpus)} x {torch.gpus[0]['name']}" if torch.gpus else "no GPU"


def output_of(python: str, code: str) -> str:
    return subprocess.run([python, "-P", "-c", code], capture_output=True, text=True).stdout.strip()


def run(*command: str) -> None:
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(
            "error: torch was not installed. Name a Python whose torch sees the GPUs in PYTHON, or another build in "
            f"{BACKEND_VARIABLE}, such as cu126, rocm7.2, cpu or default."
        )


def say(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
