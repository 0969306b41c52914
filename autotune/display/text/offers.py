"""Put the ranking of `plan.prices` into words."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.display.text.duration import deadline_cell
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.predictions import caveat_lines, evidence_sentence, fit_cell
from autotune.display.text.price_list import money, reading_lines
from autotune.display.text.problem import describe_framework, describe_job
from autotune.display.text.recipes import split_names
from autotune.display.text.section import Section, TextTable
from autotune.display.text.tuned import edit_lines
from autotune.frameworks.vocabulary import settings_in_words, uses_tool_keys
from autotune.inputs.config.comparisons import typed_settings, typed_value
from autotune.inputs.config.offer_requests import PRICES_KEY
from autotune.inputs.config.unsized import DEVICES_KEY, FEWEST
from autotune.inputs.sizes import format_exact_bytes
from autotune.planning.offers import NOT_WORTH_WAITING, JobQuotes, Quote, RankedOffers
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL, SAFE
from autotune.schema.problem import Problem
from autotune.schema.units import counted, format_bytes, rounded

MOST_NAMED = 4


def offer_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Section]:
    """Return each job's ranking. The last also says how the table was read, and what to rent."""
    offers = plan.offers
    assert offers is not None
    *earlier, last = [_job_section(job, offers) for job in offers.jobs]
    jobs = [job for job in offers.jobs if job.quotes]
    choice = offers.choice
    lines = [
        *last.lines,
        *reading_lines(offers.prices),
        *caveat_lines([quote.estimate for quote in offers.quotes], choice.entry.yours),
        *under_heading("Rent", [_advice(job, offers.prices.currency) for job in jobs]),
    ]
    if offers.is_per_billion_tokens:
        lines.append(("", "for the whole job, add job.tokens=, such as 200M, or job.dataset="))
    if choice.entry.yours and len(jobs) == 1:
        devices = counted(choice.entry.cluster.devices, "device")
        lines.append(("", f"have your command's launcher start on {devices}"))
        lines += edit_lines(choice.entry.edits)
    next_commands = _next_commands(plan, choice, words, command)
    return [*earlier, replace(last, lines=lines, next_commands=next_commands)]


def _job_section(job: JobQuotes, offers: RankedOffers) -> Section:
    settings = _compared_words(offers.quotes[0].estimate.problem, job.compared)
    title = f"Offers, with {settings}" if settings else "Offers"
    out = under_heading("Out", map(str, job.out))
    if not job.quotes:
        if len({row.reason for row in job.out}) == 1:
            out = [("Out", job.out[0].reason)]
        return Section(title=title, opening=[f"No offer can run {settings}."], lines=out)

    problem = job.cheapest.estimate.problem
    tokens = f"{problem.job.tokens:,.0f}" if problem.job.tokens else "a billion"
    count = counted(len({quote.offer for quote in job.quotes}), "offer")
    evidence = evidence_sentence([quote.estimate for quote in job.quotes])
    opening = [
        f"{describe_job(problem)}, in {describe_framework(problem.framework)}.",
        f"{count} from {offers.prices.title}, by the cost of {tokens} tokens. {evidence}",
    ]
    if settings:
        opening.insert(0, f"With {settings}:")
    currency = offers.prices.currency
    common, names = split_names([quote.estimate for quote in job.quotes])
    rows = [
        _cells(quote, job, currency) | {"best recipe": name}
        for quote, name in zip(job.quotes, names, strict=True)
    ]
    table = TextTable(
        headers=list(rows[0]),
        rows=[list(row.values()) for row in rows],
        text_columns=["offer", "fit", "best recipe"],
        best_row=job.quotes.index(job.choice),
    )
    lines = [*_verdict_lines(job, currency), *_offload_lines(job), *out]
    if common:
        lines.insert(0, ("All have", common))
    return Section(title=title, opening=opening, table=table, lines=lines)


def _cells(quote: Quote, job: JobQuotes, currency: str | None) -> dict[str, str]:
    """Return a row's cells by their headers, but for its recipe."""
    estimate = quote.estimate
    interval = f"({INTERVAL:.0%} interval)"
    star = "*" if estimate.uncertainty.unlike else ""
    costs = "-".join(money(cost) for cost in quote.cost_interval)
    hours = "-".join(map(rounded, quote.hours_interval))
    cells = {
        "line": str(quote.offer.line),
        "offer": _label(quote),
        f"{currency or 'price'}/h": f"{quote.price_per_hour:,.2f}",
        f"cost\n{interval}": f"{money(quote.cost)} ({costs})",
        f"hours\n{interval}": f"{rounded(quote.hours)} ({hours}){star}",
    }
    if estimate.duration and estimate.duration.deadline_days:
        cells["deadline"] = deadline_cell(estimate.duration)
    if any(other.estimate.prediction.fit_probability < SAFE for other in job.quotes):
        cells["fit"] = fit_cell(estimate)
    return cells


def _verdict_lines(job: JobQuotes, currency: str | None) -> Iterator[Line]:
    if len(job.quotes) == 1:
        return
    yield "Cheapest", _with_close(job.cheapest, job.close_in_cost)
    yield "Fastest", _with_close(job.fastest, job.close_in_hours)
    cheapest, *dearer = job.worth_considering
    trades = [
        f"{_label(quote)} saves {_time(cheapest.hours - quote.hours)} "
        f"for {money(quote.cost - cheapest.cost, currency)} more"
        for quote in dearer
        if quote.hours < cheapest.hours
    ]
    if not trades:
        yield "Consider", "only the cheapest, since no other offer is faster"
        return
    if len(job.worth_considering) < len(job.quotes):
        trades.append("every other offer is beaten on both cost and hours")
    yield from under_heading("Consider", trades)


def _offload_lines(job: JobQuotes) -> Iterator[Line]:
    """Yield the host memory that recipes need, since a table of prices does not give it."""
    offloading = [quote for quote in job.quotes if quote.estimate.host_bytes]
    if offloading:
        most = format_bytes(max(quote.estimate.host_bytes for quote in offloading))
        names = _some_labels(offloading)
        text = f"check that a node has up to {most} of host memory to spare, for {names}"
        yield "Offload", f"{text}. recipe.offload=none leaves such recipes out"


def _with_close(winner: Quote, close: Sequence[Quote]) -> str:
    if not close:
        return _label(winner)
    return f"{_label(winner)}, but too close to call against {_some_labels(close)}"


def _some_labels(quotes: Sequence[Quote]) -> str:
    names = ", ".join(map(_label, quotes[:MOST_NAMED]))
    if len(quotes) > MOST_NAMED:
        names += f" and {len(quotes) - MOST_NAMED} more"
    return names


def _advice(quotes: JobQuotes, currency: str | None) -> str:
    """Return what to rent for one job, and what to expect of it."""
    choice = quotes.choice
    problem = choice.estimate.problem
    job = problem.job
    figures = f"about {money(choice.cost, currency)} and {_time(choice.hours)}"
    if currency is None:
        figures = f"about {_time(choice.hours)}, at a cost of {money(choice.cost)}"
    offer = _label(choice)
    if choice.offer.is_pricing_assumed:
        price = money(choice.offer.price_per_hour, currency)
        offer += f", if {price} an hour pays for all {choice.offer.devices}"
    if choice.entry.is_hypothetical:
        offer += ", which is hypothetical"
    if choice.entry.compared:
        offer = f"with {_compared_words(problem, choice.entry.compared)}, {offer}"
    if job.tokens is None:
        figures += " for each billion tokens"
    if not choice.meets_deadline:
        return f"{offer} comes nearest, at {figures}, but no offer meets job.days={job.days:g}"
    if choice is not next(quote for quote in quotes.quotes if quote.meets_deadline):
        figures += f", which is faster than the cheapest for under {NOT_WORTH_WAITING:.0%} more"
    elif job.days:
        figures += f", the cheapest that meets job.days={job.days:g}"
    if job.tokens is None:
        return f"{offer}: {figures}"
    _, most = choice.cost_interval
    return f"{offer}: {figures}. Budget {money(most, currency)}, plus set-up and evaluation"


def _next_commands(
    plan: Plan, choice: Quote, words: Sequence[str], command: Sequence[str]
) -> list[tuple[str, str]]:
    after = ["--", *command] if command else []
    arguments = _with_settings(words, _settings_of(choice), without=PRICES_KEY)
    commands = [("see that offer's recipes", f"plan {shlex.join([*arguments, *after])}")]
    too_small = {entry.request.offer for entry in plan.clusters if entry.least_peak_bytes}
    assert plan.offers is not None
    is_any_too_small = bool(too_small - {quote.offer for quote in plan.offers.quotes})
    if (is_any_too_small or not choice.meets_deadline) and not plan.fewest:
        arguments = _with_settings(words, {DEVICES_KEY: FEWEST})
        purpose = "give each offer as many devices as it needs"
        commands.append((purpose, f"plan {shlex.join([*arguments, *after])}"))
    return commands


def _settings_of(quote: Quote) -> dict[str, str]:
    """Return the settings that plan the same job on this offer alone."""
    offer, request, cluster = quote.offer, quote.entry.request, quote.entry.cluster
    settings = {"cluster": offer.cluster, DEVICES_KEY: str(cluster.devices)}
    if cluster.nodes > 1 and not offer.is_machine:
        settings["cluster.devices_per_node"] = str(cluster.devices_per_node)
    if quote.estimate.host_bytes and cluster.host_memory_bytes and not offer.is_machine:
        settings["cluster.host_memory"] = format_exact_bytes(cluster.host_memory_bytes)
    settings["cluster.price_per_device_hour"] = f"{offer.price_per_device_hour:.6g}"
    settings["job.global_batch"] = str(request.problem.job.global_batch)
    return settings | {key: typed_value(key, value) for key, value in request.compared}


def _with_settings(words: Sequence[str], settings: dict[str, str], without: str = "") -> list[str]:
    """Return the words with these settings in place of their own, and before any flag."""
    kept = [
        word for word in words if word.lstrip("+").partition("=")[0] not in {*settings, without}
    ]
    flags_at = next((index for index, word in enumerate(kept) if word.startswith("--")), len(kept))
    added = [f"{key}={value}" for key, value in settings.items()]
    return [*kept[:flags_at], *added, *kept[flags_at:]]


def _compared_words(problem: Problem, compared: Mapping[str, Any]) -> str:
    if uses_tool_keys(problem):
        return settings_in_words(problem, compared)
    return " ".join(typed_settings(compared))


def _label(quote: Quote) -> str:
    return quote.entry.cluster.label


def _time(hours: float) -> str:
    """Return a time that stays in hours however long it is, since those are what is paid for."""
    if hours >= 1:
        return f"{rounded(hours)} h"
    minutes = 60 * hours
    return f"{rounded(minutes)} min" if minutes >= 1 else f"{rounded(60 * minutes)} s"
