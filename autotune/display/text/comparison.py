"""Set a plan's clusters side by side."""

from collections.abc import Iterator

from autotune.display.text.lines import Line, under_heading
from autotune.display.text.pools import pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    clusters_without_recipe,
    describe_cluster_verdict,
    estimate_cells,
    evidence_sentence,
    riskier_on_clusters,
    training_figures,
    training_headers,
)
from autotune.display.text.problem import describe_framework, describe_job
from autotune.display.text.recipes import split_names
from autotune.display.text.section import Section, TextTable
from autotune.planning.plan import Plan
from autotune.planning.pools_alone import better_alone
from autotune.schema.units import counted, rounded


def comparison_sections(plan: Plan) -> list[Section]:
    """Return the best recipe of each of several clusters, and the verdict among them."""
    problem = plan.answers[0].problem
    recipes = counted(plan.recipes_scored, "legal recipe")
    opening = [
        f"{describe_job(problem)}, in {describe_framework(problem.framework)}.",
        f"{recipes} on {len(plan.clusters)} clusters. {evidence_sentence(plan.answers)}",
    ]
    return [
        Section(title="Side by side", opening=opening, table=_table(plan), lines=list(_lines(plan)))
    ]


def _lines(plan: Plan) -> Iterator[Line]:
    yield "Fastest", describe_cluster_verdict(plan.fastest)
    if plan.cheapest:
        yield "Cheapest", describe_cluster_verdict(plan.cheapest)
    for entry in plan.clusters:
        if entry.cluster.pools:
            yield "Mixed", entry.cluster.label
            yield from pool_lines(entry)
        if alone := better_alone(entry.pools_alone):
            yield "", f"name this cluster alone, and add {' '.join(alone.settings)}"
    if common := split_names(plan.answers)[0]:
        yield "All have", common
    yield from under_heading("Riskier", riskier_on_clusters(plan))
    yield from under_heading("No recipe", clusters_without_recipe(plan))
    yield from caveat_lines(plan.answers)


def _table(plan: Plan) -> TextTable:
    training_names = training_headers(plan.answers)
    headers = "cluster", "tokens/s", *ESTIMATE_HEADERS, "limit", *training_names, "best recipe"
    rows = []
    for estimate, recipe in zip(plan.answers, split_names(plan.answers)[1], strict=True):
        entry = plan.entry_of(estimate)
        training = training_figures(estimate)
        rows.append(
            [
                entry.cluster.label,
                rounded(estimate.tokens_per_s),
                *estimate_cells(estimate),
                entry.limit.name if entry.limit else "-",
                *(training.get(name, "-") for name in training_names),
                recipe,
            ]
        )
    return TextTable(
        headers=headers, rows=rows, text_columns=["cluster", "best recipe", "fit", "limit"]
    )
