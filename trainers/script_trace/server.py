"""Trace each rank that standard input asks for in a fork, and answer on standard output.

A framework keeps global state, so it runs once in a process. Forking spares its slow import.
"""

import importlib
import json
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..fake_gpu.guard import CannotFakeGpu, built_guard, load_guard
from ..fake_gpu.records import Properties
from .confinement import confine
from .libraries import hide_gpu_libraries, stand_in_for_libraries
from .messages import RankLaunch, Session

POLL_S = 0.05
SLOW_IMPORTS = {"megatron": "megatron.core", "torchtitan": "torchtitan.trainer"}


def serve() -> None:
    """Read a `Session`, and then a `RankLaunch` from each line, until the driver has gone."""
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever is printed belongs in the log
    session = Session(**json.loads(sys.stdin.readline()))
    try:
        framework = _prepare(session)
    except CannotFakeGpu as error:
        _answer(answers, {"cannot_start": str(error)})
        return
    _answer(answers, {})
    for line in sys.stdin:
        launch = RankLaunch(**json.loads(line))
        if rank := os.fork():
            _answer(answers, _wait_for(rank, Path(session.scratch, f"{rank}.json")))
        else:
            _run_fork(session, launch, framework)


def _prepare(session: Session) -> Any:
    """Install the fake GPU, and return the module that adapts the framework to it."""
    guard = load_guard(built_guard(Path(session.cache)))
    confine(Path(session.scratch))
    hide_gpu_libraries()
    try:
        from ..fake_gpu import counting

        counting.install(guard, Properties(**session.properties))
    except (ImportError, AttributeError, AssertionError) as error:
        traceback.print_exc()
        raise CannotFakeGpu(f"its torch lacks what torch 2.13 has ({error!r})") from error
    stand_in_for_libraries()
    framework = importlib.import_module(f".{session.framework}_rank", __package__)
    folder = Path.cwd() if session.is_module else Path(session.program).resolve().parent
    sys.path.insert(0, str(folder))
    with suppress(Exception):  # The script's own import will say what is wrong.
        if not _picks_its_own_imports(session):
            importlib.import_module(SLOW_IMPORTS[session.framework])
    return framework


def _picks_its_own_imports(session: Session) -> bool:
    """Return whether the script may import another copy of the framework than this would."""
    return not session.is_module and b"sys.path" in Path(session.program).read_bytes()


def _run_fork(session: Session, launch: RankLaunch, framework: Any) -> None:
    from .rank import trace_rank

    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        result = trace_rank(session, launch, framework)
        Path(session.scratch, f"{os.getpid()}.json").write_text(json.dumps(result))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # The script's exit handlers would save, or wait for their peers.


def _wait_for(rank: int, result: Path) -> Any:
    """Return the fork's result. If the driver has gone, end this whole session of processes."""
    while True:
        ended, status = os.waitpid(rank, os.WNOHANG)
        if ended:
            break
        if select.select([sys.stdin], [], [], POLL_S)[0]:
            os.killpg(os.getpgrp(), signal.SIGKILL)
    if result.exists():
        return json.loads(result.read_text())
    code = os.waitstatus_to_exitcode(status)
    ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    return {"error": ending}


def _answer(descriptor: int, answer: Any) -> None:
    with os.fdopen(descriptor, "w", closefd=False) as answers:
        answers.write(json.dumps(answer) + "\n")
