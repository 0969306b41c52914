"""The manual, typed as it stands. Every page finds the sweep of quick-start.md in sweeps/mine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.inputs.config.request import load_request
from autotune.tuning.dry_run import dry_run
from support.commands import BIN
from support.network import (
    WHAT_TRACING_NEEDS,
    addresses_in,
    assert_only_loopback,
    can_trace,
    traced,
)

ROOT = Path(__file__).parents[2]
QUICK_START = ROOT / "docs/quick-start.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS_THE_READERS_FILES = re.compile(
    r"\.yaml|\.json|\.log|\.txt|\.toml|=\w+\.sh|=sweeps\b| -- |--config-dir"
)
# Any other Python block is a part of the reader's script.
WHOLE_PROGRAMS = ("import autotune\n", "import optuna\n")
READERS_BENCHMARK = "def my_benchmark(batch, fused): return batch, 1e9\n"


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def transcripts(page):
    """Return each command that follows a `$`, with the output that is shown for it."""
    texts = [text.replace("\\\n", "") for text in blocks(page, "text") if text.startswith("$ ")]
    return [text.removeprefix("$ ").split("\n", 1) for text in texts]


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(command, folder):
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "AUTOTUNE_CACHE_DIR": str(folder / "cache"),  # as for a reader, it is calibrated only once
    }
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
    return done.stdout


def follow(page, folder, calls_path=None):
    """Run the page's commands. Those of its first block record their network calls, if asked."""
    for text in blocks(page, "yaml", "python"):
        saved = re.search(r"Saved as (\S+)\.$", text, re.MULTILINE)
        if saved:
            (folder / saved[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / saved[1]).write_text(text)
    for index, text in enumerate(blocks(page, "sh")):
        command = ["bash", "-euo", "pipefail", "-c", text]
        run(traced(command, calls_path) if calls_path and index == 0 else command, folder)
    for text in blocks(page, "python"):
        if text.startswith(WHOLE_PROGRAMS):
            run([sys.executable, "-c", READERS_BENCHMARK + text], folder)


@pytest.fixture(scope="module")
def after_the_quick_start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    follow(QUICK_START, folder, folder / "calls" if can_trace() else None)
    return folder


@pytest.mark.heavy
def test_the_quick_starts_sweep_contacts_nothing_beyond_loopback(after_the_quick_start):
    if not can_trace():
        pytest.skip(WHAT_TRACING_NEEDS)
    assert_only_loopback(addresses_in(after_the_quick_start / "calls"))
    assert (after_the_quick_start / "sweeps/mlflow.db").exists()


@pytest.mark.heavy
@for_pages([page for page in PAGES if blocks(page, "sh", "python") and page != QUICK_START])
def test_a_pages_commands_run(page, after_the_quick_start, tmp_path):
    follow(page, shutil.copytree(after_the_quick_start, tmp_path / "copy"))


def single_spaced(text):
    return " ".join(text.split())


@pytest.mark.heavy
@for_pages([page for page in PAGES if transcripts(page)])
def test_the_output_that_is_shown_is_what_is_printed(page, tmp_path):
    for command, excerpt in transcripts(page):
        printed = single_spaced(run(["bash", "-c", f"{command} 2>&1 || [ $? = 3 ]"], tmp_path))
        shown = [single_spaced(line).strip(".") for line in excerpt.splitlines()]
        assert [line for line in shown if line not in printed] == []


def sweeps_in_bash_blocks():
    text = "".join(block for page in PAGES for block in blocks(page, "bash"))
    lines = text.replace("\\\n", "").splitlines()
    sweeps = {line for line in lines if line.startswith("autotune sweep")}
    return sorted(line for line in sweeps if not NEEDS_THE_READERS_FILES.search(line))


@pytest.mark.heavy
@pytest.mark.parametrize("line", sweeps_in_bash_blocks())
def test_a_sweep_that_needs_hardware_or_time_has_a_first_trial(line, here):
    settings = [word for word in shlex.split(line, comments=True)[2:] if word != "--dry-run"]
    assert dry_run(load_request(settings)).first


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_pages(PAGES)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in anchors(target)


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/([^)#]*\.md)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.name for page in ROOT.glob("docs/*.md")}


@for_pages(PAGES)
def test_the_source_files_that_it_names_exist(page):
    folders = "autotune|conf|scripts|tests|trainers"
    paths = re.findall(rf"`((?:{folders})/[a-z0-9_./-]*)[` ]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
