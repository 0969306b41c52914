"""Give the cost and the hours of a plan's clusters, wherever their prices come from."""

from autotune.planning.offers import JobQuotes, Quote
from autotune.planning.plan import Plan
from autotune.schema.cluster import Cluster
from autotune.schema.offers import Offer


def quotes_by_job(plan: Plan) -> list[JobQuotes]:
    """Return the quotes of `plan.prices`, or else of the clusters that have their own price."""
    if plan.offers:
        return [job for job in plan.offers.jobs if job.quotes]
    quotes = [
        Quote(_as_offer(entry.cluster, price), entry)
        for entry in plan.clusters
        if entry.ranked and (price := entry.cluster.price_per_device_hour)
    ]
    quotes.sort(key=lambda quote: (quote.cost, quote.hours))
    return [JobQuotes(compared={}, quotes=quotes, out=[])] if quotes else []


def _as_offer(cluster: Cluster, price_per_device_hour: float) -> Offer:
    return Offer(
        line=0,
        written=cluster.label,
        cluster=cluster.device,
        name=cluster.name,
        devices=cluster.devices,
        is_machine=True,
        price_per_hour=price_per_device_hour,
        priced_by="device",
        is_pricing_stated=True,
    )
