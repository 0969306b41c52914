"""Trace some runs, each with the command that `export` writes for it."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from autotune.frameworks.targets import target_named
from autotune.schema.cluster import Cluster
from autotune.schema.run import Run
from autotune.tuning.runners.script_trace.process import (
    RankLaunch,
    Script,
    TracedRank,
    TracingProcess,
    Untraced,
    rank_variables,
)

TARGETS = Path(__file__).parents[2] / ".venv/targets"
PRETRAIN_GPT = Path(__file__).with_name("pretrain_gpt.py")
MEGATRON_FLAGS = "--train-iters 4 --lr 1e-4"
TIMEOUT_S = 900
LOG_TAIL_CHARACTERS = 3000


def tracing_process(
    target: str, cluster: Cluster, release: str | None = None
) -> closing[TracingProcess]:
    """Return a process for that framework, as `scripts/setup-targets` installs it.

    A `release` that has a file in scripts/targets/ takes the place of the one in targets.txt.
    """
    folders = [TARGETS / "releases" / release, TARGETS] if release else [TARGETS]
    script = Script(
        framework=target,
        python=[sys.executable],
        program=str(PRETRAIN_GPT) if target == "megatron" else "torchtitan.train",
        is_module=target != "megatron",
        environment={"PYTHONPATH": os.pathsep.join(map(str, folders))},
    )
    return closing(TracingProcess(script, cluster))


def trace_export(
    process: TracingProcess,
    run: Run,
    rank: int,
    flags: Sequence[str] = (),
    *,
    keeps_placeholders: bool = True,
) -> TracedRank | Untraced:
    """Return one rank's memory, with these flags added. A failure prints the end of its log."""
    target = run.problem.framework.target
    export = target_named(target).export(run)
    own_flags = MEGATRON_FLAGS.split() if target == "megatron" else []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in export.files.items():
            Path(folder, name).write_text(text)
        launch = RankLaunch(
            arguments=[*export.arguments(Path(folder)), *own_flags, *flags],
            environment=export.environment | rank_variables(rank, run.problem.cluster),
            vocab=run.problem.model.vocab,
            import_paths=[folder],
            keeps_placeholders=keeps_placeholders,
        )
        log = Path(folder, "log.txt")
        traced = process.trace(launch, TIMEOUT_S, log)
        if isinstance(traced, Untraced) and traced.status != "unfollowed":
            print(log.read_text()[-LOG_TAIL_CHARACTERS:], file=sys.stderr)
    return traced
