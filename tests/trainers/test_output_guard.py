"""Under the hook, a script can do as it likes with its files, and the user's stay as they are."""

import os
import subprocess
import sys

import pytest

from autotune.schema.template import Command
from autotune.tuning.runners.command.pool import write_run_files
from autotune.tuning.runners.hook.files import copy_hook, hooked

IMPORTS = "import glob, os, shutil, tempfile\nfrom pathlib import Path\n"
USERS_FILES = ("real/notes.txt", "real/last.pt", "real/checkpoint-2/a", "model.pt", "old/run/a")
# This stands in for torch, whose import takes seconds. Like torch, it writes from outside `open`.
TORCH = """
import posix
def manual_seed(seed): pass
def save(content, f):
    posix.write(posix.open(f, posix.O_CREAT | posix.O_WRONLY | posix.O_TRUNC), content)
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "script",
    [
        "Path('out/notes.txt').write_text('new'); assert open('out/notes.txt').read() == 'new'",
        "Path('out/notes.txt').unlink(); shutil.rmtree(Path('out').resolve())",
        "shutil.rmtree('old'); os.remove('model.pt'); open('old/run/a', 'w').write('new')",
        "os.makedirs('new/a'); shutil.copy2('model.pt', 'new/a'); Path('new/b').touch()\n"
        "assert sorted(os.listdir('new')) == ['a', 'b']; shutil.rmtree('new')",
        "with tempfile.NamedTemporaryFile(dir='out') as file: assert os.path.exists(file.name)",
        "os.rename('out/notes.txt', 'out/was.txt'); assert open('out/was.txt').read() == 'mine'",
        "open('out/x', 'w'); assert sorted(glob.glob('out/*')) == ['out/notes.txt', 'out/x']\n"
        "assert not os.path.exists('out/last.pt') and open('out/checkpoint-2/a').read() == 'mine'",
        "import torch; torch.save(b'new', 'model.tmp'); os.replace('model.tmp', 'model.pt')\n"
        "assert open('model.pt').read() == 'new'",
        "import torch, subprocess, sys; torch.save(b'new', 'old/cache.pt')\n"
        "subprocess.run([sys.executable, '-c', 'open(\"old/cache.pt\")'], check=True)",
        "os.makedirs('old', exist_ok=True); os.chdir('old'); assert os.listdir() == ['run']",
    ],
)
def test_the_script_works_and_changes_nothing(script, tmp_path):
    project, sweep = tmp_path / "project", tmp_path / "sweep"
    for name in USERS_FILES:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("mine")
    (project / "out").symlink_to("real")
    (project / "torch.py").write_text(TORCH)
    before = contents(project)

    python = os.environ.get("HOOKED_PYTHON", sys.executable)  # to try an older one
    command, files = hooked(
        Command((python, "-B", "-c", IMPORTS + script), {}),
        copy_hook(sweep),
        sweep / "run",
        steps=3,
        times_any_loop=False,
        output_folders=["out", "new"],
    )
    write_run_files(sweep / "run", command, files)
    subprocess.run(
        command.words, env={**os.environ, **command.environment}, cwd=project, check=True
    )
    assert contents(project) == before
