"""The manual, typed as it stands. Every page finds the sweep of first-sweep.md in sweeps/mine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli.main import COMMANDS
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.tuning.dry_run import dry_run
from support.commands import BIN

ROOT = Path(__file__).parents[2]
FIRST = ROOT / "docs/first-sweep.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_MORE = re.compile(
    r"\.yaml|\.json|\.log|\.txt|=sweeps\b|HuggingFaceTB"
)  # the reader's files, or the network


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def shown(page):
    return [text[2:].split("\n", 1) for text in blocks(page, "text") if text.startswith("$ ")]


def run(command, folder):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
    return done.stdout


def follow(page, folder):
    for text in blocks(page, "yaml"):
        if saved := re.search(r"Saved as (\S+)\.$", text, re.MULTILINE):
            (folder / saved[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / saved[1]).write_text(text)
    for text in blocks(page, "sh"):
        run(["bash", "-euo", "pipefail", "-c", text], folder)
    for text in blocks(page, "python"):
        if text.startswith(
            ("import autotune\n", "import optuna\n")
        ):  # the others are parts of the reader's script
            run(
                [
                    sys.executable,
                    "-c",
                    f"def my_benchmark(batch, fused): return batch, 1e9\n{text}",
                ],
                folder,
            )


@pytest.fixture(scope="module")
def after_the_first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    follow(FIRST, folder)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh", "python") and page != FIRST],
    ids=lambda page: page.name,
)
def test_a_pages_commands_run(page, after_the_first, tmp_path):
    follow(page, shutil.copytree(after_the_first, tmp_path / "copy"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page", [page for page in PAGES if shown(page)], ids=lambda page: page.name
)
def test_the_output_that_is_shown_is_what_is_printed(page, tmp_path):
    for command, excerpt in shown(page):
        printed = " ".join(run(["bash", "-c", f"{command} 2>&1 || [ $? = 3 ]"], tmp_path).split())
        assert [
            line
            for line in excerpt.splitlines()
            if " ".join(line.split()).strip(".") not in printed
        ] == []


def unrun_sweeps():
    lines = (
        line
        for page in PAGES
        for text in blocks(page, "bash")
        for line in text.replace("\\\n", "").splitlines()
    )
    return sorted(
        {
            line
            for line in lines
            if line.startswith("autotune sweep") and not NEEDS_MORE.search(line)
        }
    )


@pytest.mark.heavy
@pytest.mark.parametrize("line", unrun_sweeps())
def test_a_sweep_that_needs_hardware_or_time_has_a_first_trial(line, here):
    assert dry_run(
        load_request([word for word in shlex.split(line, comments=True)[2:] if word != "--dry-run"])
    ).first


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            }


def test_every_command_and_setting_is_in_the_reference():
    text, config = (ROOT / "docs/settings.md").read_text(), to_config(load_request([]))
    keys = [
        f"{section}.{key}"
        for section, values in config.items()
        if section != "framework"
        for key in values or ()
    ]
    assert [
        name
        for name in (*keys, *(f"autotune {name}" for name in COMMANDS))
        if f"`{name}" not in text
    ] == []
