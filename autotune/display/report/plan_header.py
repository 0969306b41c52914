"""Answer the question of a plan in its page's headline and tiles."""

from collections.abc import Iterator

from autotune.display.report.page import Page, Tile
from autotune.display.text.duration import time_and_interval
from autotune.display.text.predictions import fit_cell
from autotune.display.text.price_list import money
from autotune.display.text.problem import problem_sentence
from autotune.display.text.row_names import row_name
from autotune.planning.estimate import Estimate
from autotune.planning.largest import Largest
from autotune.planning.offers import RankedOffers
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.units import counted, format_bytes, format_seconds, rounded

PREDICTED_WITHIN = f"predicted, {INTERVAL:.0%} interval"


def headed_page(plan: Plan) -> tuple[Page, Estimate]:
    """Return a page with no sections yet, and the estimate that its headline is about."""
    if plan.largest:
        return _largest_page(plan)
    if plan.offers:
        return _offers_page(plan, plan.offers)
    if plan.fewest and not plan.what_ifs:
        return _fewest_page(plan)
    best = plan.answers[0]
    if len(plan.clusters) == 1:
        return _page("Best", best.name, best, list(_tiles(best))), best
    title = f"Fastest of {len(plan.clusters)}"
    if plan.compared_keys and plan.recommended.ranked[0] is not best:
        best = plan.recommended.ranked[0]
        title = "The least that is enough" if plan.what_ifs else f"Best of {len(plan.clusters)}"
    name = row_name(plan, plan.entry_of(best))
    low, high = map(rounded, best.uncertainty.interval(best.tokens_per_s))
    total = Tile(
        rounded(best.tokens_per_s),
        f"tokens/s in all{best.speed_remark}",
        f"{PREDICTED_WITHIN} {low}-{high}",
    )
    _, *others = _tiles(best)
    return _page(title, name, best, [total, *others]), best


def _largest_page(plan: Plan) -> tuple[Page, Estimate]:
    answer = max(plan.largest, key=lambda answer: answer.value)
    best = answer.best
    if answer.is_length:
        title, headline = "Longest context", counted(answer.value, "token")
    else:
        title, headline = "Largest micro-batch", f"micro-batch of {answer.value:,}"
    if len(plan.clusters) > 1:
        entry = next(entry for entry in plan.clusters if entry.request is answer.request)
        headline += f", for {row_name(plan, entry)}"
    return _page(title, headline, best, [*_without_offload_tiles(answer), *_tiles(best)]), best


def _without_offload_tiles(answer: Largest) -> Iterator[Tile]:
    """Yield the size that needs no offload, which many would rather run."""
    steps = answer.steps
    if len(steps) > 1 and steps[-1].name == "offload" and steps[-2].reach:
        yield Tile(f"{steps[-2].reach.size:,}", "with no offload", "predicted")


def _offers_page(plan: Plan, offers: RankedOffers) -> tuple[Page, Estimate]:
    quote = offers.choice
    best = quote.estimate
    title = "Cheapest offer" if quote is offers.quotes[0] else "The offer to rent"
    if days := best.problem.job.days:
        title += f", within {days:g} days" if quote.meets_deadline else ", though it is too slow"
    amount = "a billion tokens" if offers.is_per_billion_tokens else "the whole job"
    costs = "-".join(map(money, quote.cost_interval))
    hours = "-".join(map(rounded, quote.hours_interval))
    cost = money(quote.cost, offers.prices.currency)
    speed, peak, *_ = _tiles(best)
    tiles = [
        Tile(cost, f"the cost of {amount}{best.speed_remark}", f"{PREDICTED_WITHIN} {costs}"),
        Tile(rounded(quote.hours), f"hours for {amount}", f"{PREDICTED_WITHIN} {hours}"),
        speed,
        peak,
    ]
    return _page(title, row_name(plan, quote.entry), best, tiles), best


def _fewest_page(plan: Plan) -> tuple[Page, Estimate]:
    bests = [answer.best for answer in plan.fewest]
    best = min(bests, key=lambda best: (best.problem.cluster.devices, -best.tokens_per_s))
    return _page("Fewest devices", best.problem.cluster.label, best, list(_tiles(best))), best


def _page(title: str, headline: str, best: Estimate, tiles: list[Tile]) -> Page:
    recipe = best.name
    return Page(
        kicker=f"{title}, by the prior: nothing was run",
        headline=headline,
        recipe="" if headline == recipe else recipe,
        subject=problem_sentence(best.problem),
        tiles=tiles,
        sections={},
    )


def _tiles(best: Estimate) -> Iterator[Tile]:
    problem, prediction = best.problem, best.prediction
    low, high = map(rounded, best.speed_interval)
    speed = rounded(prediction.tokens_per_s_per_device)
    yield Tile(speed, f"tokens/s/device{best.speed_remark}", f"{PREDICTED_WITHIN} {low}-{high}")
    yield Tile(
        format_bytes(prediction.peak_bytes),
        f"peak, of {problem.cluster.memory_in_words}",
        f"predicted, {fit_cell(best)}",
    )
    step = format_seconds(prediction.step_time_s)
    yield Tile(f"{best.mfu:.1%}", f"MFU, at {step} a step", "predicted")
    if duration := best.duration:
        median, interval = time_and_interval(duration)
        tokens = f"for {problem.job.tokens:,.0f} tokens{best.speed_remark}"
        yield Tile(median, tokens, f"{PREDICTED_WITHIN} {interval}")
