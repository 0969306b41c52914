"""Say which trials can run on a mixed cluster: full ones on Ray, and traces."""

from autotune.schema.errors import BadInput
from autotune.schema.request import Request

ONE_POOL = "cluster.only_pool={} runs on one pool alone, and `autotune plan` predicts the whole."


def check_trials_on_pools(request: Request) -> None:
    """Raise BadInput if the cluster is mixed, and trials could not put each rank on its pool."""
    cluster, trainer = request.problem.cluster, request.trainer
    if not cluster.pools or not trainer.capabilities.times_steps:
        return
    one_pool = ONE_POOL.format(cluster.pool_names[0])
    if trainer.capabilities.runs_own_command:
        raise BadInput(
            f"Your own command cannot be tuned on the mixed cluster {cluster.label}: its launcher "
            f"decides where each rank runs, so a peak cannot be put down to a pool. {one_pool}"
        )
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
