"""Have another process count a dataset's tokens, and keep its answers in the cache."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import lru_cache
from tempfile import TemporaryFile
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from autotune.inputs.datasets.question import Question
from autotune.inputs.machine.cache import answer_path, read_answer, write_answer

COUNTER = "autotune.inputs.datasets"
LIBRARIES = ("datasets", "transformers", "tokenizers")
ANSWER_KEYS = {"tokenizer", "vocab", "read_as", "examples", "counted", "notes"}


@lru_cache(maxsize=16)
def cached_answer(question: Question) -> dict[str, Any]:
    """Return what `count_tokens` gives, or a `refusal` that says why it gives nothing."""
    # Remote code can change while its tokenizer's files stay the same.
    if question.trust_remote_code:
        return ask(question)
    path = answer_path("datasets", repr(question), LIBRARIES, COUNTER)
    answer = read_answer(path)
    if answer.keys() != ANSWER_KEYS:
        answer = ask(question)
        if "refusal" not in answer:
            write_answer(path, answer)
    return answer


def ask(question: Question) -> dict[str, Any]:
    """Return the counting process's answer. A terminal shows its progress meanwhile."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    if question.revision is None:  # Only a tokenizer that was named by its hub id is fetched.
        environment["HF_HUB_OFFLINE"] = "1"
    answer = None
    with (
        TemporaryFile("w+", errors="replace") as errors,
        _progress_bar() as bar,
        subprocess.Popen(
            [sys.executable, "-P", "-m", COUNTER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
        ) as process,
    ):
        assert process.stdin and process.stdout
        json.dump(asdict(question), process.stdin)
        process.stdin.close()
        task = bar.add_task("Opening", total=None, rows="")
        for line in process.stdout:
            message: dict[str, Any] = json.loads(line)
            if "progress" not in message:
                answer = message
                continue
            stage, done, total = message["progress"]
            rows = f"{done:,} rows" if done else ""
            bar.update(task, description=stage, completed=done, total=total, rows=rows)
        if answer is None:
            status = process.wait()
            errors.seek(0)
            last_line = errors.read().strip().rpartition("\n")[2] or f"status {status}"
            answer = {"refusal": f"the process that reads it ended with {last_line}"}
    return answer


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("job.dataset: {task.description}"),
        BarColumn(),
        TextColumn("{task.fields[rows]}"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
