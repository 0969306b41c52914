"""The files and packages that a user's command depends on."""

import pytest

from autotune.inputs.config.request import load_request
from autotune.inputs.machine.versions import package_versions
from autotune.inputs.source_files import source_files

FILES = {
    "run.sh": '# not unused.py\npython "$ROOT/code/train.py" --config=recipe.yaml',
    "code/train.py": (
        "import json\nfrom helper import *\nfrom package.model import Net\nopen('extra.toml')"
    ),
    "code/helper.py": "",
    "package/__init__.py": "",
    "package/__main__.py": "import hydra\nhydra.main(config_path='conf')",
    "package/conf/model/small.yaml": "",
    "package/model.py": "from . import layers",
    "package/layers.py": "a syntax error",
    "recipe.yaml": "deepspeed: zero.json",
    "zero.json": "{}",
    "job.sub": "trl sft --config SFT.YML",
    "SFT.YML": "deepspeed: zero.json",
    "extra.toml": "",
    "data.txt": "unused.py",
    "unused.py": "",
}
SCRIPT_FILES = (
    "code/train.py code/helper.py package/__init__.py package/model.py package/layers.py extra.toml"
)


def request_for(command):
    return load_request(
        ["model=gpt2", "cluster=h100", "recipe.zero=0", f"trainer.command={command}"]
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("bash run.sh", f"run.sh recipe.yaml zero.json {SCRIPT_FILES}"),
        ("sbatch job.sub", "job.sub SFT.YML zero.json"),
        ("bash -c 'python code/train.py'", SCRIPT_FILES),
        ("srun --chdir code python helper.py", "code/helper.py"),
        ("bash -c 'cd code && python -m helper'", "code/helper.py"),
        (
            "tool --config=ze{zero}.json {scratch}/extra.toml {compile:extra.toml}",
            "zero.json extra.toml",
        ),
        ("tool --data=data.txt missing.py", "data.txt"),
        (
            "python -m package",
            "package/__init__.py package/__main__.py package/conf/model/small.yaml",
        ),
    ],
)
def test_the_files_that_a_command_depends_on(here, command, expected):
    for name, text in FILES.items():
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(text)
    assert sorted(map(str, source_files(request_for(command)))) == sorted(expected.split())


def test_a_launcher_shows_whose_packages_count(tmp_path):
    python = tmp_path / "python3.9"
    launcher = tmp_path / "torchrun"
    python.write_text("""#!/bin/sh\necho '{"torch": "1.0"}'""")
    launcher.write_text(f"#!{python}\n")
    for program in (python, launcher):
        program.chmod(0o755)
    versions = package_versions(request_for(f"env {launcher} train.py"))
    assert (versions["torch"], versions["trl"]) == ("1.0", "not installed")
