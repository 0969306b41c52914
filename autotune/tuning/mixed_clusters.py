"""Say which trials can run on a mixed cluster: full ones on Ray, and traces."""

from pathlib import Path

from autotune.inputs.config.compose import compose_config
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.config.presets import find_presets
from autotune.schema.errors import BadInput
from autotune.schema.request import Request

ONE_POOL = "cluster.only_pool={} runs on one pool alone, and `autotune plan` predicts the whole."
NO_OWN_COMMAND = (
    "Your own command cannot be tuned on a mixed cluster: its launcher decides where each rank "
    "runs, so a peak cannot be put down to a pool."
)


def check_trials_on_pools(request: Request) -> None:
    """Raise BadInput if the cluster is mixed, and trials could not put each rank on its pool."""
    cluster, trainer = request.problem.cluster, request.trainer
    if not cluster.pools or not trainer.capabilities.times_steps:
        return
    one_pool = ONE_POOL.format(cluster.pool_names[0])
    if trainer.capabilities.runs_own_command:
        raise BadInput(f"{NO_OWN_COMMAND} {one_pool}")
    if not trainer.capabilities.runs_whole_job:
        raise BadInput(
            f"trainer={trainer.kind} times one device, which says nothing of the other pools of "
            f"{cluster.label}. Use trainer=trace, or trainer=full with ray.address=. {one_pool}"
        )
    if request.ray.address is None:
        raise BadInput(
            f"Trials on the mixed cluster {cluster.label} need ray.address=, for a Ray cluster "
            f"that has its pools. trainer=trace needs no device. {one_pool}"
        )


def check_command_on_pools(typed: Overrides, how_to_run: Request, config_dir: Path | None) -> None:
    """Raise the same for a command after `--`, before its first run has given it a request."""
    if "cluster" not in typed.groups or not how_to_run.trainer.capabilities.times_steps:
        return
    of_the_cluster = Overrides(
        groups={"cluster": typed.groups["cluster"]},
        values={key: value for key, value in typed.values.items() if key.startswith("cluster.")},
    )
    section = compose_config(of_the_cluster, find_presets(config_dir), config_dir).config["cluster"]
    if pools := section.get("pools"):
        raise BadInput(f"{NO_OWN_COMMAND} {ONE_POOL.format(next(iter(pools)))}")
