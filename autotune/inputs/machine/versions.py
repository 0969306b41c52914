"""The versions of torch and the training frameworks, in the Python that runs a sweep's trials."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from autotune.inputs.source_files import source_files
from autotune.schema.errors import AutotuneError
from autotune.schema.request import Request
from autotune.schema.template import Template

OF_THE_BUILT_IN_TRAINER = ("torch", "torchao", "triton")
OF_A_COMMAND = (
    *OF_THE_BUILT_IN_TRAINER,
    *(
        "transformers",
        "accelerate",
        "peft",
        "trl",
        "axolotl",
        "llamafactory",
        "ms-swift",
        "unsloth",
        "lightning",
    ),
    *(
        "deepspeed",
        "megatron-core",
        "megatron-bridge",
        "nemo-toolkit",
        "torchtitan",
        "torchtune",
        "nanotron",
    ),
    *("transformer-engine", "flash-attn", "xformers", "liger-kernel", "bitsandbytes", "apex"),
)
NOT_INSTALLED = "not installed"
PYTHON = re.compile(r"python[\d.]*")
UV_PYTHON = ".venv/bin/python"  # of the project that `uv run` enters
PROBE_TIMEOUT_S = 120
# It runs in the user's Python, which may be older than ours and need not have autotune.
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
    if not request.trainer.command:
        return {name: _own_version(name) for name in OF_THE_BUILT_IN_TRAINER}
    template = Template(request.trainer.command)
    environment = {**os.environ, **template.variables}
    python = next(_pythons(request, template, environment.get("PATH")), sys.executable)
    found = _versions_in(python, environment)
    return {name: found.get(name, NOT_INSTALLED) for name in OF_A_COMMAND}


def _own_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return NOT_INSTALLED


def _pythons(request: Request, template: Template, search_path: str | None) -> Iterator[str]:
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
        yield from filter(None, [shutil.which(name, path=search_path)])


def _python_of(program: Path) -> Iterator[str]:
    """Yield the program if it is a Python, or the Python that a launcher such as torchrun names in its first line."""
    if PYTHON.fullmatch(program.name):
        yield str(program)
    elif os.access(program, os.R_OK):
        with program.open("rb") as file:
            first_line = file.readline(1024).decode(errors="replace")
        interpreter = re.match(rf"#! *(/\S*/{PYTHON.pattern})\s", first_line)
        if interpreter:
            yield interpreter[1]


def _versions_in(python: str, environment: Mapping[str, str]) -> dict[str, str]:
    command = [python, "-c", PROBE, *OF_A_COMMAND]
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired as error:
        raise AutotuneError(
            f"{python} did not list its packages in {PROBE_TIMEOUT_S} s. Is its disk slow?"
        ) from error
    except (
        OSError,
        ValueError,
        IndexError,
    ):  # a Python that cannot run this cannot train, and the trial says why
        return {}
