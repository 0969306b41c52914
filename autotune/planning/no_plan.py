"""Word the error of a plan in which no job has a recipe on any cluster."""

from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.nothing_fits import explain_nothing_fits
from autotune.planning.pools_alone import PoolAlone
from autotune.planning.ranker import Ranker
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.request import Request


def no_plan_error(
    largest: Request, refusal: BadInput | None, alone: PoolAlone | None
) -> AutotuneError:
    """Return the error for the request with the most memory, saying which request that is.

    The `refusal` is why it has no legal recipe. `alone` is a pool of it that can run the job.
    """
    error = refusal or NothingFits(explain_nothing_fits(largest, Ranker.for_plan(largest)))
    lines = [str(error)]
    if largest.compared:
        settings = " ".join(typed_settings(dict(largest.compared)))
        lines = [f"None of the listed values has a plan. With {settings}: {error}"]
    if largest.offer and largest.price_list:
        offer, prices = largest.offer, largest.price_list
        lines.insert(
            0,
            f"No offer in {prices.title} can run this job. The most memory that was tried is "
            f"{largest.problem.cluster.label}, from line {offer.line}.",
        )
        lines += [f"Left out: {row}" for row in prices.left_out]
    if alone:
        lines.append(f"The pool {alone.pool} alone can run it: add {' '.join(alone.settings)}.")
    return type(error)("\n".join(lines))
