"""The commands that take a winner to its real run."""

import shlex

from autotune.frameworks.targets import TARGETS
from autotune.schema.result import SweepResult
from autotune.schema.sweep_files import BEST_RUN
from autotune.schema.template import Template
from autotune.schema.trial import Trial

LONGER_RUN_STEPS = 100
OF_A_TRIAL = {"steps": "number of steps", "scratch": "scratch folder"}


def launch_commands(
    result: SweepResult, best: Trial, *, autotune: str = "autotune", torchrun: str = "torchrun"
) -> list[tuple[str, str]]:
    """Each after its purpose."""
    out, cluster, framework = (
        shlex.quote(str(result.out)),
        result.problem.cluster,
        result.problem.framework.name,
    )
    if not result.request.is_native:
        launched = best.outcome.launched
        fields = (
            Template(result.request.trainer.command).fields
            if result.request.trainer.command
            else set()
        )
        of_a_trial = " and ".join(name for field, name in OF_A_TRIAL.items() if field in fields)
        purpose = (
            f"the winner, as trial {best.number} ran it"
            + f"; change its {of_a_trial} first" * bool(of_a_trial)
        )
        own = [(purpose, launched.command)] if launched else []
        if framework in TARGETS:
            return [*own, (f"write its launch for {framework}", f"{autotune} export {out}")]
        return own or [("show each of its settings", f"{autotune} explain {out} --json")]
    nodes = "--standalone"
    if cluster.nodes > 1:
        nodes = f"--nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29400"
    torchrun += f" {nodes} --nproc-per-node {cluster.devices_on_a_node}"
    in_full = best.outcome.trainer == "full"
    return [
        (
            "train the winner for longer"
            if in_full
            else "measure the winner, on the whole cluster",
            f"{autotune} train {out} trainer.steps={LONGER_RUN_STEPS}",
        ),
        (
            "or without Ray" + (", on every node" if cluster.nodes > 1 else ""),
            f"{torchrun} -m autotune.trainers {shlex.quote(str(result.out / BEST_RUN))} --steps {LONGER_RUN_STEPS}",
        ),
        (
            "write its launch; --to torchtitan, megatron, deepspeed or transformers",
            f"{autotune} export {out}",
        ),
    ]
