"""Build and load guard.cpp, which lets a tensor name a "cuda" device where there is none."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("guard.cpp")
QUOTED_CHARACTERS = 500


class CannotFakeGpu(Exception):
    """This Python lacks something that the fake GPU needs. The message says what."""


def compiler() -> list[str] | None:
    """Return the words that start a C++ compiler, or None if there is none."""
    for words in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]):
        if words and shutil.which(words[0]):
            return words
    return None


def built_guard(cache: Path) -> Path:
    """Return the library, which is built in that folder once for each install of torch."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise CannotFakeGpu("it has no torch")
    torch_folder = Path(spec.origin).parent.resolve()
    release = (torch_folder / "version.py").read_bytes()
    key = hashlib.sha256(SOURCE.read_bytes() + release + bytes(torch_folder)).hexdigest()[:16]
    library = cache / f"guard-{key}.so"
    if not library.exists():
        _compile(torch_folder, library)
    return library


def load_guard(library: Path) -> ctypes.CDLL:
    """Load the library. That must come before torch is imported, which looks for CUDA once."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise CannotFakeGpu(f"its torch does not load {library}: {error}") from error


def _compile(torch_folder: Path, library: Path) -> None:
    words = compiler()
    if words is None:
        raise CannotFakeGpu("no C++ compiler was found. Install g++ 10 or later, or set CXX")
    library.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be building it too, so it is moved into place only when it is whole.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        command = [*words, "-std=c++20", "-shared", "-fPIC", str(SOURCE), "-o", str(built)]
        command += [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        command.append(f"-Wl,-rpath,{torch_folder}/lib")
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr]
            raise CannotFakeGpu(
                f"{words[0]} could not build {SOURCE.name} against its torch, which takes C++20: "
                f"{errors[0][-QUOTED_CHARACTERS:]}"
            )
        built.replace(library)
