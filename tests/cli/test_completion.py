"""Tab is pressed in a real, interactive bash, whose words also break at `=`."""

import os
import pty
import select
import subprocess
import sys

import pytest

from autotune.inputs.config.key_values import KEYS_NOT_TYPED, KEYS_OF_PATHS, UNTYPED_VALUES
from autotune.inputs.config.keys import KEYS
from support.commands import BIN, in_process

# Ctrl-T writes the line as it stands to a pipe, and clears it.
BASHRC = r"""
eval "$(autotune completion bash)"
bind -x '"\C-t": printf "%s\n" "$READLINE_LINE" >&$LINES_FD; READLINE_LINE='
echo ready >&$LINES_FD
"""
PATIENCE_S = 120


@pytest.fixture(scope="module")
def after_tab(tmp_path_factory):
    """Yield a function that types a line and Tab, and returns the line that results."""
    folder = tmp_path_factory.mktemp("shell")
    (folder / "mine/model").mkdir(parents=True)
    for name in ("mine/model/ours-7b.yaml", "sft.yaml", "my chats.jsonl", "a+b,c.csv"):
        (folder / name).touch()
    (folder / ".bashrc").write_text(BASHRC)
    keyboard, terminal = pty.openpty()
    lines_out, lines_in = os.pipe()
    environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(folder), "TERM": "dumb"}
    shell = subprocess.Popen(
        ["bash", "--noprofile", "--rcfile", ".bashrc", "-i"],
        cwd=folder,
        env=environment | {"LINES_FD": str(lines_in)},
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        pass_fds=[lines_in],
        start_new_session=True,
    )

    def next_line():
        while True:
            readable, _, _ = select.select([lines_out, keyboard], [], [], PATIENCE_S)
            assert readable, "bash did not answer"
            if lines_out in readable:
                return os.read(lines_out, 4096).decode().removesuffix("\n")
            os.read(keyboard, 4096)  # what bash echoes

    def press_tab(line):
        os.write(keyboard, f"{line}\t\x14".encode())
        return next_line()

    try:
        assert next_line() == "ready"
        yield press_tab
    finally:
        shell.kill()
        shell.wait()
        for descriptor in (keyboard, terminal, lines_out, lines_in):
            os.close(descriptor)


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("pl", "an "),
        ("sweep --dr", "y-run "),
        ("export --to torcht", "itan "),
        ("plan jo", "b."),
        ("plan job.seq", "_len="),
        ("plan model=llama3-7", "0b "),
        ("plan --config-dir mine model=ou", "rs-7b "),
        ("plan model=gpt2 --json job.packing=t", "rue "),
        ("plan job.adapter=lora,f", "ull "),
        ("plan cluster=8xh100+8xmi300", "x "),
        ("plan job.dataset=my", "\\ chats.jsonl "),
        ("plan plan.prices=a+b,", "c.csv "),
        ("plan job.tokenizer=e", "stimate "),
        ("plan cluster=sf", "t.yaml "),
        ("plan -- trl sft --config sf", "t.yaml "),
        ("plan -- trl sft --con", ""),
        ("replay sft.yaml ", "search."),
    ],
)
def test_tab_completes_the_word(after_tab, typed, added):
    assert after_tab(f"autotune {typed}") == f"autotune {typed}{added}"


def test_an_answer_loads_nothing_slow():
    line = "autotune plan recipe.recompute=s"
    environment = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "autotune"],
        env=os.environ | environment | {"_ARGCOMPLETE_STDOUT_FILENAME": "/dev/stdout"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "recipe.recompute=selective "
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argcomplete" in imported
    assert imported.isdisjoint({"hydra", "numpy", "optuna", "rich"})


def test_the_keys_that_are_listed_by_hand_exist():
    assert {*KEYS_OF_PATHS, *KEYS_NOT_TYPED, *UNTYPED_VALUES} - set(KEYS) == set()


@pytest.mark.parametrize(
    ("shell", "line"), [("zsh", "#compdef autotune"), ("fish", "complete --command autotune")]
)
def test_other_shells_get_their_own_script(shell, line):
    assert line in in_process("completion", shell).stdout
