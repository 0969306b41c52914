"""Show a plan in a notebook."""

from collections.abc import Iterator

from autotune.display.notebook.markup import sections_html
from autotune.display.text.duration import duration_lines, time_and_interval
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.pools import pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    count_recipes,
    estimate_cells,
    evidence_sentence,
    limit_lines,
    risk_lines,
    training_figures,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.questions import lists_recipes, question_sections
from autotune.display.text.recipes import estimate_names
from autotune.display.text.row_names import fewest_sentences
from autotune.display.text.section import Section, TextTable
from autotune.display.text.tuned import edit_lines
from autotune.display.text.yours import describe_yours
from autotune.frameworks.vocabulary import recipe_in_words
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.schema.tabular import html_of, summary_of
from autotune.schema.units import counted, format_bytes, rounded


@summary_of.register
def _plan_summary(plan: Plan) -> str:
    superlative, verdict = "fastest", plan.fastest
    if plan.offers and plan.cheapest:
        superlative, verdict = "cheapest", plan.cheapest
    entry, described = plan.entry_of(verdict.winner), describe_estimate(verdict.winner)
    if entry.compared:
        described = f"{' '.join(typed_settings(entry.compared))}: {described}"
    return f"{counted(len(plan.answers), 'answer')}; the {superlative} is {described}"


@html_of.register
def _plan_html(plan: Plan) -> str:
    fewest = under_heading("Fewest", fewest_sentences(plan))
    sections = [Section(title="Fewest devices", lines=fewest)]
    if lists_recipes(plan):
        sections.append(_recipes_section(plan))
    return sections_html([*sections, *question_sections(plan, (), ())], plan.notes)


def describe_estimate(estimate: Estimate) -> str:
    """Return a recipe with its model, its cluster and its predicted speed."""
    problem = estimate.problem
    return (
        f"{problem.model.name} on {problem.cluster.label} with "
        f"{recipe_in_words(problem, estimate.recipe)}, predicted at "
        f"{rounded(estimate.prediction.tokens_per_s_per_device)} tokens/s/device"
        f"{estimate.speed_remark}"
    )


def _recipes_section(plan: Plan) -> Section:
    """Return the ranked recipes of one cluster, above that of the user's own command."""
    [cluster] = plan.clusters
    ranked = cluster.ranked
    by_place = {str(place): estimate for place, estimate in enumerate(ranked, start=1)}
    if cluster.yours:
        by_place["yours"] = cluster.yours
    of_training = list(_training_cells(ranked[0]))
    rows = []
    shared, names = estimate_names(list(by_place.values()))
    for (place, estimate), recipe in zip(by_place.items(), names, strict=True):
        training = [_training_cells(estimate).get(name, "") for name in of_training]
        rows.append([place, *estimate_cells(estimate), *training, recipe])
    headers = ["#", *ESTIMATE_HEADERS, *of_training, "recipe"]
    return Section(
        title="Recipes",
        opening=[
            problem_sentence(ranked[0].problem),
            f"{count_recipes(cluster)}. {evidence_sentence(ranked)}",
            shared,
        ],
        table=TextTable(headers=headers, rows=rows, text_columns=["recipe"], best_row=0),
        lines=list(_advice_lines(plan)),
    )


def _training_cells(estimate: Estimate) -> dict[str, str]:
    """Return the figures of the whole training, with its time in the unit that suits it."""
    cells = training_figures(estimate)
    if estimate.duration is None:
        return cells
    del cells["days"]
    time, interval = time_and_interval(estimate.duration)
    return {"time": f"{time} ({interval})", **cells}


def _advice_lines(plan: Plan) -> Iterator[Line]:
    [cluster] = plan.clusters
    best = cluster.ranked[0]
    yield "Best", best.name
    if close := plan.fastest.too_close_to_call:
        yield "Close", f"only trials can order the first {len(close) + 1}"
    if cluster.yours:
        yield "Yours", describe_yours(cluster.yours, best)
        yield from edit_lines(cluster.edits)
    yield from pool_lines(cluster)
    yield from risk_lines(cluster)
    if best.host_bytes:
        yield "Offload", f"each node holds {format_bytes(best.host_bytes)} in its host memory"
    if best.duration:
        yield from duration_lines(best.duration)
    yield from limit_lines(cluster)
    yield from under_heading("Findings", (finding.message for finding in cluster.findings))
    yield from caveat_lines(cluster.ranked, cluster.yours)
