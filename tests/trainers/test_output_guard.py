"""Under the hook, a script can do as it likes with its files, and the user's stay as they are."""

import os
import subprocess
import sys

import pytest

from autotune.schema.template import Command
from autotune.trainers.attach.mirror import MOST_COPIED_BYTES
from autotune.tuning.runners.command.pool import write_run_files
from autotune.tuning.runners.hook.files import copy_hook, hooked

IMPORTS = """
import glob, os, shutil, tempfile
from pathlib import Path
def text(name): return Path(name).read_text()
"""
USERS_FILES = ("real/notes.txt", "real/last.pt", "real/checkpoint-2/a", "model.pt", "old/run/a")
# This stands in for torch, whose import takes seconds. Like torch, it writes from outside `open`.
TORCH = """
import posix
def manual_seed(seed): pass
def save(content, f):
    posix.write(posix.open(f, posix.O_CREAT | posix.O_WRONLY | posix.O_TRUNC), content)
"""


def contents(folder):
    return {
        path: path.is_file() and (path.stat().st_mtime, path.read_bytes())
        for path in folder.rglob("*")
    }


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "out").symlink_to("real")
    (folder / "torch.py").write_text(TORCH)
    return folder


def run_hooked(script, project):
    sweep = project.parent / "sweep"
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
        "open('out/notes.txt', 'r+').write('f'); assert open('out/notes.txt').read() == 'fine'",
        "open('old/run/a', 'a').write(' too'); assert open('old/run/a').read() == 'mine too'",
        "os.write(os.open('model.pt', os.O_RDWR), b'f'); assert open('model.pt').read() == 'fine'",
        "os.truncate('model.pt', 2); assert open('model.pt').read() == 'mi'",
        "Path('model.pt').touch(); Path('model.pt').write_text('new'); os.utime('old')",
        "os.rename('model.pt', 'out/was'); open('out/was', 'w').write('new')",
        "import torch; os.rename('model.pt', 'was.pt'); torch.save(b'new', 'was.pt')",
        "os.remove('model.pt'); open('model.pt', 'a').write('a'); assert text('model.pt') == 'a'",
        "os.rename('old', 'b'); open('old/run/a', 'a').write('a'); assert text('old/run/a') == 'a'",
        "open('out/last.pt', 'r+').write('f'); assert text('out/last.pt') == 'fine'",
        "os.rename('out/last.pt', 'out/was.pt'); assert text('out/was.pt') == 'mine'",
        "file = open('out/x', 'w'); os.truncate(file.fileno(), 0); os.utime(file.fileno())",
        "open('out/x', 'w').write('a'); os.symlink('x', 'out/y'); open('out/y', 'a').write('b')\n"
        "assert text('out/x') == 'ab'",
        "os.symlink(os.path.abspath('old'), 'out/data'); open('out/data/run/a', 'w').write('new')",
        "os.link('model.pt', 'out/m'); open('out/m', 'a').write('d')\n"
        "assert text('out/m') == 'mined'",
        "open('out/x', 'w').write('a'); os.rename('out', 'new')\n"
        "assert (text('new/x'), text('new/notes.txt')) == ('a', 'mine')",
        "os.rename('old', 'data'); assert Path('data/run/a').resolve().read_text() == 'mine'",
        "os.rename('model.pt', 'm'); os.rename('m', 'model.pt'); open('model.pt', 'w').write('a')",
        "os.rename('old', 'new'); open('new/run/a', 'a').write('d'); open('new/run/b', 'w')\n"
        "assert open('new/run/a').read() == 'mined'",
    ],
)
def test_the_script_works_and_changes_nothing(script, project):
    before = contents(project)
    run_hooked(script, project)
    assert contents(project) == before


def test_a_large_file_is_not_copied(project):
    size_bytes = MOST_COPIED_BYTES + 1
    os.truncate(project / "model.pt", size_bytes)
    script = "assert open('model.pt', 'r+').read(4) == 'mine'; open('model.pt', 'a').write('more')"
    run_hooked(script, project)
    assert (project / "model.pt").stat().st_size == size_bytes
    assert max(path.stat().st_size for path in (project.parent / "sweep").rglob("*")) < 2**20
