"""Have transformers read a config in another process, and keep its answers in the cache."""

import json
import os
import subprocess
import sys
from functools import lru_cache
from typing import Any

from autotune.inputs.machine.cache import answer_path, read_answer, write_answer
from autotune.schema.errors import BadInput

READER = "autotune.trainers.profiling"
TIMEOUT_S = 300
LIBRARIES = ("transformers", "diffusers", "torch")


def read_section(source: str, config: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Return the `model` section for a config, or raise BadInput that calls it `source`.

    The options are those of `trainers/profiling/answers.py`.
    """
    request = json.dumps({"config": config, **options}, sort_keys=True)
    # Remote code can change while its config stays the same.
    answer = ask(request) if options.get("remote_source") else _cached_answer(request)
    if "refusal" in answer:
        raise BadInput(f"model={source} cannot be estimated: {answer['refusal'].rstrip('.')}.")
    return dict(answer["section"])


def ask(request: str) -> dict[str, Any]:
    """Return the reader's answer to a request."""
    # Reading needs no GPU, and fetches nothing but the code that the user allowed.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["OMP_NUM_THREADS"] = "1"
    if not json.loads(request).get("remote_source"):
        environment["HF_HUB_OFFLINE"] = "1"
    command = [sys.executable, "-P", "-m", READER]
    try:
        process = subprocess.run(
            command,
            input=request,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return {"refusal": f"transformers did not build it within {TIMEOUT_S} s"}
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
        return {"refusal": f"the process that reads it ended with {last_line}"}
    answer: dict[str, Any] = json.loads(process.stdout.splitlines()[-1])
    return answer


@lru_cache(maxsize=64)
def _cached_answer(request: str) -> dict[str, Any]:
    path = answer_path("models", request, LIBRARIES, READER)
    answer = read_answer(path)
    if not isinstance(answer.get("section"), dict):
        answer = ask(request)
        if "section" in answer:
            write_answer(path, answer)
    return answer
