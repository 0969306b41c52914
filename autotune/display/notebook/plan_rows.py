"""Give a plan's DataFrame a row for each answer, and then one for each entry that has none."""

from autotune.display.notebook.columns import estimate_row, problem_columns
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.offers import TOKENS_WITHOUT_A_JOB, Quote, RankedOffers
from autotune.planning.plan import Plan
from autotune.schema.tabular import Row, rows_of
from autotune.schema.units import GIB


@rows_of.register
def _plan_rows(plan: Plan) -> list[Row]:
    """Return the rows, each of which starts with the settings that were compared."""
    if plan.offers:
        return _offer_rows(plan.offers)
    answered = [
        _compared_columns(plan.entry_of(answer)) | estimate_row(answer) | {"problem": None}
        for answer in plan.answers
    ]
    return [*answered, *(_unanswered_row(entry) for entry in plan.clusters if not entry.ranked)]


def _unanswered_row(entry: ClusterPlan) -> Row:
    # The request of a refused entry is a stand-in, so its settings would mislead.
    settings = {} if entry.is_refused else problem_columns(entry.request.problem)
    return settings | _compared_columns(entry) | {"problem": entry.problem}


def _compared_columns(entry: ClusterPlan) -> Row:
    document = entry.compared_json()
    columns: Row = {}
    for key, value in document["compared"].items():
        is_size = hasattr(entry.cluster, f"{key.removeprefix('cluster.')}_bytes")
        if is_size:
            # A size that was refused is still text.
            columns[f"{key}_gib"] = value / GIB if isinstance(value, int | float) else None
        else:
            columns[key] = value
    if columns or document["hypothetical"]:
        columns["hypothetical"] = document["hypothetical"]
    return columns


def _offer_rows(offers: RankedOffers) -> list[Row]:
    """Return the offers from the cheapest on, and then the table's rows that are not ranked."""
    rows = [_quote_row(quote, offers.prices.currency) for quote in offers.quotes]
    left_out = [(job.compared, row) for job in offers.jobs for row in job.out]
    left_out += [({}, row) for row in offers.prices.left_out]
    for compared, row in left_out:
        settings = {key: value for key, value in compared.items() if key in rows[0]}
        rows.append(settings | {"line": row.line, "offer": row.written, "problem": row.reason})
    return rows


def _quote_row(quote: Quote, currency: str | None) -> Row:
    head = {
        **_compared_columns(quote.entry),
        "line": quote.offer.line,
        "offer": quote.offer.written,
        "currency": currency,
        "price_per_hour": quote.price_per_hour,
        "tokens": quote.estimate.problem.job.tokens or TOKENS_WITHOUT_A_JOB,
        "cost": quote.cost,
        "hours": quote.hours,
        "days": quote.hours / 24,
    }
    rest = {name: value for name, value in estimate_row(quote.estimate).items() if name not in head}
    return head | rest | {"problem": None}
