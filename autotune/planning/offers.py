"""Rank the rows of `plan.prices` by what the job costs on each, and by how long it takes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.goodput import HOUR_S
from autotune.planning.history import estimator_for
from autotune.planning.ranker import Ranker
from autotune.schema.cluster import Cluster
from autotune.schema.offers import LeftOut, Offer, PriceList
from autotune.schema.request import Request, SearchSettings

TOKENS_WITHOUT_A_JOB = 1e9
NO_SIZE = "The search found no size that will do. Its note says why."
# Two figures that agree this closely differ only by rounding.
SAME = 1 + 1e-9
# No prediction is sure of a smaller saving, so it is no reason to wait longer.
NOT_WORTH_WAITING = 0.02


@dataclass(frozen=True, eq=False)
class Quote:
    """A quote is an offer at one size, with its best recipe's hours and cost.

    These are for `job.tokens`, with failures and checkpoints. Without it, they are for the steps of
    a billion tokens.
    """

    offer: Offer
    entry: ClusterPlan = field(repr=False)

    @property
    def estimate(self) -> Estimate:
        """The fastest recipe that fits safely, or at the risk that the user has set."""
        return self.entry.ranked[0]

    @property
    def price_per_hour(self) -> float:
        """The price of all the devices that train."""
        return self.offer.price_per_device_hour * self.entry.cluster.devices

    @cached_property
    def hours(self) -> float:
        """The median hours."""
        if days := self.estimate.days:
            return 24 * days
        return TOKENS_WITHOUT_A_JOB / self.estimate.tokens_per_s / HOUR_S

    @cached_property
    def hours_interval(self) -> tuple[float, float]:
        """The prediction interval of the hours."""
        if days := self.estimate.days_interval:
            return 24 * days[0], 24 * days[1]
        return self.estimate.uncertainty.interval(self.hours)

    @property
    def cost(self) -> float:
        """The cost of the median hours."""
        return self.price_per_hour * self.hours

    @property
    def cost_interval(self) -> tuple[float, float]:
        """The prediction interval of the cost."""
        low, high = self.hours_interval
        return self.price_per_hour * low, self.price_per_hour * high

    @property
    def meets_deadline(self) -> bool:
        """Whether the median hours are within `job.days`, if that is set."""
        return self.estimate.duration is None or self.estimate.duration.meets_deadline

    def beats(self, other: "Quote") -> bool:
        """Return whether it is cheaper or faster than the other, and neither dearer nor slower."""
        is_no_worse = self.cost <= SAME * other.cost and self.hours <= SAME * other.hours
        return is_no_worse and (SAME * self.cost < other.cost or SAME * self.hours < other.hours)


@dataclass(frozen=True, kw_only=True)
class JobQuotes:
    """These are the offers for one job. A plan has several jobs if a `job` key has a list."""

    compared: dict[str, Any]
    quotes: list[Quote]
    """The cheapest is first. There is none if no offer can run this job."""
    out: list[LeftOut]
    """The offers that cannot run it."""

    @property
    def cheapest(self) -> Quote:
        """The quote with the least cost."""
        return self.quotes[0]

    @property
    def fastest(self) -> Quote:
        """The quote with the fewest hours. The cheaper one wins a tie."""
        return min(self.quotes, key=lambda quote: quote.hours)

    @property
    def choice(self) -> Quote:
        """The quote to rent: the cheapest that meets `job.days`, or the fastest if none does.

        A faster one that costs about the same is taken in its place.
        """
        in_time = [quote for quote in self.quotes if quote.meets_deadline] or [self.fastest]
        most = (1 + NOT_WORTH_WAITING) * in_time[0].cost
        return min((quote for quote in in_time if quote.cost <= most), key=lambda one: one.hours)

    @property
    def close_in_cost(self) -> list[Quote]:
        """The quotes that may turn out cheaper than the cheapest."""
        return self._close_to(self.cheapest, lambda quote: quote.cost_interval)

    @property
    def close_in_hours(self) -> list[Quote]:
        """The quotes that may turn out faster than the fastest."""
        return self._close_to(self.fastest, lambda quote: quote.hours_interval)

    @cached_property
    def worth_considering(self) -> list[Quote]:
        """The quotes that no other beats on both cost and hours. Each is faster than the last."""
        quotes = self.quotes
        return [quote for quote in quotes if not any(other.beats(quote) for other in quotes)]

    def _close_to(
        self, winner: Quote, interval: Callable[[Quote], tuple[float, float]]
    ) -> list[Quote]:
        # The same hardware at another price errs just as the winner does, so their order is sure.
        others = [quote for quote in self.quotes if quote.hours != winner.hours]
        return [quote for quote in others if interval(quote)[0] <= interval(winner)[1]]


@dataclass(frozen=True)
class RankedOffers:
    """This is the answer to `plan.prices`."""

    prices: PriceList
    jobs: list[JobQuotes]

    @property
    def quotes(self) -> list[Quote]:
        """The quotes of all the jobs, the cheapest first."""
        return sorted((quote for job in self.jobs for quote in job.quotes), key=_cost_then_hours)

    @property
    def choice(self) -> Quote:
        """The cheapest of the jobs' choices, among those that meet `job.days` if any does."""
        choices = [job.choice for job in self.jobs if job.quotes]
        return min(choices, key=lambda quote: (not quote.meets_deadline, quote.cost))

    @property
    def is_per_billion_tokens(self) -> bool:
        """Whether the costs and the hours are for a billion tokens, since `job.tokens` is unset."""
        return self.quotes[0].estimate.duration is None

    def to_json(self) -> dict[str, Any]:
        """Return the `offers` key of a plan's document."""
        job_by_quote = {quote: job for job in self.jobs for quote in job.quotes}
        left_out: list[dict[str, Any]] = []
        for job in self.jobs:
            rows = sorted((*self.prices.left_out, *job.out), key=lambda row: row.line)
            left_out += [asdict(row) | {"compared": job.compared} for row in rows]
        return {
            "file": self.prices.path,
            "currency": self.prices.currency,
            "ranked": [_quote_json(quote, job_by_quote[quote]) for quote in self.quotes],
            "left_out": left_out,
            "remarks": list(self.prices.remarks),
        }


def rank_offers(clusters: Sequence[ClusterPlan]) -> RankedOffers | None:
    """Return the clusters as offers, or None if they are not from `plan.prices`."""
    tables = [entry.request.price_list for entry in clusters if entry.request.price_list]
    if not tables:
        return None
    # Each job of a list sizes the offers for itself, and may have remarks of its own.
    remarks = dict.fromkeys(remark for table in tables for remark in table.remarks)
    prices = next(entry.request.price_list for entry in clusters if entry.ranked)
    assert prices is not None
    prices = replace(prices, remarks=tuple(remarks))
    by_job = groupby(clusters, key=lambda entry: entry.request.compared)
    return RankedOffers(prices, [_job_quotes(list(entries), prices) for _, entries in by_job])


def _job_quotes(entries: Sequence[ClusterPlan], prices: PriceList) -> JobQuotes:
    quotes, out = [], []
    too_small: dict[Offer, list[Cluster]] = {}
    for entry in entries:
        offer = entry.request.offer
        assert offer is not None, "every request of a price list has its offer"
        if entry.ranked:
            quotes.append(Quote(offer, entry))
        elif reason := _why_out(entry):
            out.append(LeftOut(line=offer.line, written=offer.written, reason=reason))
        else:
            too_small.setdefault(offer, []).append(entry.cluster)
    out += [_too_small(offer, clusters) for offer, clusters in too_small.items()]
    # The search for `min` or `max` drops a cluster that has no answer, and leaves a note.
    lines_seen = {row.line for row in (*out, *prices.left_out)} | {q.offer.line for q in quotes}
    out += [
        LeftOut(line=offer.line, written=offer.written, reason=NO_SIZE)
        for offer in prices.offers
        if offer.line not in lines_seen
    ]
    return JobQuotes(
        compared=dict(entries[0].request.compared),
        quotes=sorted(quotes, key=_cost_then_hours),
        out=sorted(out, key=lambda row: row.line),
    )


def _cost_then_hours(quote: Quote) -> tuple[float, float]:
    return quote.cost, quote.hours


def _too_small(offer: Offer, clusters: Sequence[Cluster]) -> LeftOut:
    counts = " or ".join(str(cluster.devices) for cluster in clusters)
    device, memory = clusters[0].device, clusters[0].memory_in_words
    reason = f"Nothing fits on {counts} x {device}, with {memory} each."
    return LeftOut(line=offer.line, written=offer.written, reason=reason)


def _why_out(entry: ClusterPlan) -> str | None:
    """Return why an entry has no recipe, or None if it plainly has too little memory."""
    cluster = entry.cluster
    devices = f"{cluster.devices} x {cluster.device}"
    if entry.is_refused:
        return str(entry.problem)
    if not entry.recipes_scored:
        return f"On {devices}: {entry.problem}"
    is_far_too_small = (entry.least_peak_bytes or 0) > cluster.memory_bytes
    chance = 0 if is_far_too_small else _best_chance_to_fit(entry.request)
    if chance < SearchSettings().likely_to_fit:
        return None
    return (
        f"It is only borderline on {devices}: at best {int(100 * chance)}% to fit. "
        "search.min_fit_probability=0.5 takes that risk."
    )


def _best_chance_to_fit(request: Request) -> float:
    estimator = estimator_for(request, lambda note: None)
    likely = request.search.likely_to_fit
    ranking = Ranker.for_plan(request).rank(request.problem, request.axes, likely, estimator)
    return float(ranking.estimates.fit_probability.max())


def _quote_json(quote: Quote, job: JobQuotes) -> dict[str, Any]:
    offer, cluster = quote.offer, quote.entry.cluster
    return {
        "line": offer.line,
        "written": offer.written,
        "cluster": {"device": cluster.device, "devices": cluster.devices, "name": cluster.name},
        "compared": job.compared,
        "priced_by": offer.priced_by,
        "price_per_device_hour": offer.price_per_device_hour,
        "price_per_hour": quote.price_per_hour,
        "tokens": quote.estimate.problem.job.tokens or TOKENS_WITHOUT_A_JOB,
        "cost": quote.cost,
        "cost_interval": list(quote.cost_interval),
        "hours": quote.hours,
        "hours_interval": list(quote.hours_interval),
        "recipe": quote.estimate.recipe.to_json(),
        "fit_probability": quote.estimate.prediction.fit_probability,
        "cheapest": quote is job.cheapest,
        "fastest": quote is job.fastest,
        "recommended": quote is job.choice,
        "close_in_cost": quote in job.close_in_cost,
        "close_in_hours": quote in job.close_in_hours,
        "worth_considering": quote in job.worth_considering,
        "meets_deadline": quote.meets_deadline,
    }
