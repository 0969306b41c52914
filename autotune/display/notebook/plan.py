"""Show a plan in a notebook, with a row of its DataFrame for each answer."""

from autotune.display.notebook.columns import estimate_row
from autotune.display.notebook.markup import sections_html
from autotune.display.text.duration import fewest_sentence
from autotune.display.text.lines import under_heading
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
    training_headers,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.questions import lists_recipes, question_sections
from autotune.display.text.recipes import estimate_names
from autotune.display.text.row_names import row_name
from autotune.display.text.section import Section, TextTable
from autotune.display.text.tuned import edit_lines
from autotune.frameworks.vocabulary import recipe_in_words
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.schema.tabular import Row, html_of, rows_of, summary_of
from autotune.schema.units import GIB, counted, rounded


@rows_of.register
def _plan_rows(plan: Plan) -> list[Row]:
    """Return a row for each answer, which starts with the settings that were compared."""
    return [_compared_columns(plan.entry_of(one)) | estimate_row(one) for one in plan.answers]


def _compared_columns(entry: ClusterPlan) -> Row:
    document = entry.compared_json()
    columns: Row = {}
    for key, value in document["compared"].items():
        is_size = hasattr(entry.cluster, f"{key.removeprefix('cluster.')}_bytes")
        if is_size:
            columns[f"{key}_gib"] = None if value is None else value / GIB
        else:
            columns[key] = value
    return columns | {"hypothetical": document["hypothetical"]} if columns else {}


@summary_of.register
def _plan_summary(plan: Plan) -> str:
    first = plan.answers[0]
    entry, described = plan.entry_of(first), describe_estimate(first)
    if entry.compared:
        described = f"{row_name(plan, entry)}: {described}"
    return f"{counted(len(plan.answers), 'answer')}; the fastest is {described}"


@html_of.register
def _plan_html(plan: Plan) -> str:
    fewest = under_heading("Fewest", map(fewest_sentence, plan.fewest))
    sections = [Section(title="Fewest devices", lines=fewest)]
    if lists_recipes(plan):
        sections.append(_recipes_section(plan.clusters[0]))
    return sections_html([*sections, *question_sections(plan, (), ())], plan.notes)


def describe_estimate(estimate: Estimate) -> str:
    """Return a recipe with its model, its cluster and its predicted speed."""
    problem = estimate.problem
    return (
        f"{problem.model.name} on {problem.cluster.label} with "
        f"{recipe_in_words(problem, estimate.recipe)}, predicted at "
        f"{rounded(estimate.prediction.tokens_per_s_per_device)} tokens/s/device"
    )


def _recipes_section(cluster: ClusterPlan) -> Section:
    """Return the ranked recipes of one cluster, above that of the user's own command."""
    ranked = cluster.ranked
    by_place = {str(place): estimate for place, estimate in enumerate(ranked, start=1)}
    if cluster.yours:
        by_place["yours"] = cluster.yours
    of_training = training_headers(ranked)
    rows = []
    shared, names = estimate_names(list(by_place.values()))
    for (place, estimate), recipe in zip(by_place.items(), names, strict=True):
        training = [training_figures(estimate).get(name, "") for name in of_training]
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
        lines=[
            *(edit_lines(cluster.edits) if cluster.yours else ()),
            *pool_lines(cluster),
            *risk_lines(cluster),
            *limit_lines(cluster),
            *caveat_lines(ranked, cluster.yours),
        ],
    )
