"""These helpers run traces and slices in the warm ranks, and count what a real step sends."""

from collections import Counter

from autotune.schema.run import Failure

TRACE = "autotune.trainers.proxies.trace.trace"
SLICE = "autotune.trainers.proxies.slice.time_slice"


def _reading(ranks, run, entry):
    *_, reading = ranks.events(run, entry, processes=1)[0]
    assert not isinstance(reading, Failure), f"{run.recipe}\n{reading.traceback or reading.message}"
    return reading


def trace_of(ranks, run):
    return _reading(ranks, run, TRACE)


def slice_of(ranks, run):
    return _reading(ranks, run, SLICE)


def collectives_of_first_rank(ranks, run):
    return ranks.events(run, "support.proxies.counts_collectives")[0][0]


def counts_collectives(run, rank):
    """Yield the collectives of a real second step by kind, as torch's profiler counts them."""
    import torch

    from autotune.trainers.group import process_group
    from autotune.trainers.training import Training

    kinds = {
        "allgather": "all_gather",
        "reduce_scatter": "reduce_scatter",
        "allreduce": "all_reduce",
        "alltoall": "all_to_all",
        "broadcast": "broadcast",
    }

    def count():
        training = Training(run, torch.device("cpu"))
        training.materialize()
        training.step(training.batch(1))
        with torch.profiler.profile() as profile:
            training.step(training.batch(2))
        # profile.events() would take seconds to build a tree.
        events = profile.profiler.kineto_results.events()
        names = [event.name() for event in events if event.name().startswith("c10d::")]
        return Counter(next(kind for part, kind in kinds.items() if part in name) for name in names)

    with process_group(rank, run.problem.cluster.devices, torch.device("cpu")):
        yield count()
