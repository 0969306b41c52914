"""Find the versions of torch and the training frameworks in the Python that runs the trials."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.inputs.machine.cache import installed_version
from autotune.inputs.source_files import source_files
from autotune.schema.errors import AutotuneError
from autotune.schema.request import Request
from autotune.schema.template import Template

BUILT_IN_TRAINER_PACKAGES = ("torch", "torchao", "triton")
TRANSFORMERS_PACKAGES = (
    *BUILT_IN_TRAINER_PACKAGES,
    *("transformers", "accelerate", "peft", "trl", "diffusers", "bitsandbytes"),
    *("flash-attn", "liger-kernel", "mamba-ssm", "causal-conv1d", "flash-linear-attention"),
)
COMMAND_PACKAGES = (
    *BUILT_IN_TRAINER_PACKAGES,
    # Fine-tuning
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "axolotl",
    "llamafactory",
    "ms-swift",
    "unsloth",
    "lightning",
    # Distributed training
    "deepspeed",
    "megatron-core",
    "megatron-bridge",
    "nemo-toolkit",
    "torchtitan",
    "torchtune",
    "nanotron",
    # Kernels
    "transformer-engine",
    "flash-attn",
    "xformers",
    "liger-kernel",
    "bitsandbytes",
    "apex",
)
NOT_INSTALLED = "not installed"
PYTHON_NAME = re.compile(r"python[\d.]*")
UV_PYTHON = ".venv/bin/python"  # in the project that `uv run` enters
PROBE_TIMEOUT_S = 120
# This runs in the user's Python, which may be older than ours and need not have autotune.
PROBE = """
import sys
sys.path = [folder for folder in sys.path if folder]
import json
from importlib.metadata import distributions
found = {}
for name in sys.argv[1:]:
    for distribution in distributions(name=name):
        found.setdefault(name, distribution.version)
print(json.dumps(found))
"""


def package_versions(request: Request) -> dict[str, str]:
    """Return each package's version by its name. No package is imported."""
    if request.problem.trials_in_transformers:
        return {name: installed_version(name) or NOT_INSTALLED for name in TRANSFORMERS_PACKAGES}
    if not request.trainer.command:
        return {
            name: installed_version(name) or NOT_INSTALLED for name in BUILT_IN_TRAINER_PACKAGES
        }
    template = Template(request.trainer.command)
    environment = {**os.environ, **template.variables}
    python = next(_candidate_pythons(request, template, environment.get("PATH")), sys.executable)
    found = _versions_in(python, environment)
    return {name: found.get(name, NOT_INSTALLED) for name in COMMAND_PACKAGES}


def _candidate_pythons(
    request: Request, template: Template, search_path: str | None
) -> Iterator[str]:
    """Yield the interpreters that the command may use, the likeliest first."""
    for word in template.words:
        if word == "{python}":
            yield sys.executable
        if word == "uv" and Path(UV_PYTHON).exists():
            yield UV_PYTHON
        program = shutil.which(word, path=search_path)
        if program:
            yield from _python_of(Path(program))
    for file in source_files(request):
        if file.name == "activate":  # a shell script enters a virtual environment
            yield str(file.with_name("python"))
    for name in ("python", "python3"):
        program = shutil.which(name, path=search_path)
        if program:
            yield program


def _python_of(program: Path) -> Iterator[str]:
    """Yield the program if it is a Python, or else the Python in its #! line, as torchrun has."""
    if PYTHON_NAME.fullmatch(program.name):
        yield str(program)
    elif os.access(program, os.R_OK):
        with program.open("rb") as file:
            first_line = file.readline(1024).decode(errors="replace")
        interpreter = re.match(rf"#! *(/\S*/{PYTHON_NAME.pattern})\s", first_line)
        if interpreter:
            yield interpreter[1]


def _versions_in(python: str, environment: Mapping[str, str]) -> dict[str, str]:
    command = [python, "-c", PROBE, *COMMAND_PACKAGES]
    try:
        process = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
        )
        return dict(json.loads(process.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired as error:
        raise AutotuneError(
            f"{python} did not list its packages in {PROBE_TIMEOUT_S} s. Is its disk slow?"
        ) from error
    except (OSError, ValueError, IndexError):
        # A Python that cannot run the probe cannot train either, and the trial will say why.
        return {}
