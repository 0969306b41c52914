"""A wheel, and an install from a git URL, run the main job from somebody else's folder."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.commands import SMALL

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parent.parent
NO_INDEX = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a copy of the working tree as one commit, so uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    listing = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for words in (
        "init",
        "add --all",
        "-c user.name=test -c user.email=test@example.invalid commit --message=copy",
    ):
        call("git", *words.split(), cwd=copy)
    # A clone that has been used holds bytecode, which no package-data pattern may take in.
    compileall.compile_dir(copy / "autotune", quiet=1)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", *NO_INDEX, "--wheel-dir", folder, repository)
    [path] = folder.iterdir()
    return path


def test_the_wheel_has_every_source_file_under_one_top_level_name(wheel, repository):
    tracked = call("git", "ls-files", "autotune", "conf", "trainers", cwd=repository).splitlines()
    expected = {name if name.startswith("autotune/") else f"autotune/{name}" for name in tracked}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job_beside_the_users_own_conf_and_trainers(
    source, wheel, repository, tmp_path
):
    venv, work = tmp_path / "venv", tmp_path / "work"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    # Borrow the dependencies. A folder named in a .pth file has its own .pth files ignored, so the
    # editable install is not borrowed.
    [site_packages] = venv.glob("lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    python = venv / "bin/python"
    call(python, "-m", "pip", "install", *NO_INDEX, "--ignore-installed", target, cwd=tmp_path)

    for name in ("conf", "trainers"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise RuntimeError('not ours')")
    (work / "conf/config.yaml").write_text("not: ours")
    in_work = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(work)}}
    where = call(python, "-c", "import autotune.trainers as t; print(t.__file__)", **in_work)
    assert Path(where.strip()).is_relative_to(venv)
    output = call(venv / "bin/autotune", "sweep", *SMALL, "search.trials=2", "--json", **in_work)
    assert [trial["status"] for trial in json.loads(output)["trials"]] == ["ok", "ok"]
