"""Lay out the rows of a plan that compares jobs, or values of a cluster's figure."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from autotune.display.text.duration import deadline_cell
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.predictions import caveat_lines, evidence_sentence, fit_cell, riskier
from autotune.display.text.problem import problem_sentence
from autotune.display.text.recipes import split_names
from autotune.display.text.row_names import has_several_clusters, row_name
from autotune.display.text.section import TextTable
from autotune.inputs.config.comparisons import typed_settings, typed_value
from autotune.inputs.config.keys import is_figure
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.figures import SAME_FIGURE, figure_of
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.problem import Problem
from autotune.schema.units import format_bytes, rounded

INTERVAL_HEADER = f"{INTERVAL:.0%} interval"
RECIPE_HEADER = "best recipe"
# A listed value may change these too. Each gets a column if it differs among the rows.
SIDE_EFFECTS: dict[str, Callable[[Problem], object]] = {
    "seq_len": lambda problem: problem.job.seq_len,
    "global_batch": lambda problem: problem.job.global_batch,
    "framework": lambda problem: problem.framework.name,
}


def compared_table(
    plan: Plan, entries: Sequence[ClusterPlan], chosen: ClusterPlan | None
) -> TextTable:
    """Return a row for each entry, with its speed against the fastest's or why it has none."""
    fastest = plan.fastest.winner
    names = [_name_cells(plan, entry) for entry in entries]
    figures = [_figure_cells(entry, fastest) for entry in entries]
    headers = list(dict.fromkeys(header for cells in names + figures for header in cells))
    recipes = iter(split_names([entry.ranked[0] for entry in entries if entry.ranked])[1])
    rows = []
    for entry, name_cells, figure_cells in zip(entries, names, figures, strict=True):
        cells = name_cells | figure_cells
        last = next(recipes) if entry.ranked else why_no_recipe(entry)
        rows.append([*(cells.get(header, "-") for header in headers), last])
    return TextTable(
        headers=[*headers, RECIPE_HEADER],
        rows=rows,
        text_columns=["cluster", "fit", RECIPE_HEADER],
        best_row=next((row for row, entry in enumerate(entries) if entry is chosen), None),
    )


def table_notes(plan: Plan) -> Iterator[Line]:
    """Yield what the table's recipes share, which faster ones are risky, and what is assumed."""
    if common := split_names(plan.answers)[0]:
        yield "All have", common
    yield from under_heading("Riskier", _riskier_recipes(plan))
    answers = plan.answers
    yield from caveat_lines(answers, plan.entry_of(answers[0]).yours)


def opening_sentences(plan: Plan, entries: Sequence[ClusterPlan]) -> list[str]:
    """Return the first row that has a recipe in full, and what the other rows change."""
    first = next(entry for entry in entries if entry.ranked)
    varied = [*plan.compared_keys, *(["the cluster"] if has_several_clusters(plan) else [])]
    text = f"The rows vary {' and '.join(varied)}."
    if any(answer.problem.job.lengths for answer in plan.answers):
        text += " Speeds count real tokens, and no padding."
    return [problem_sentence(first.request.problem), f"{text} {evidence_sentence(plan.answers)}"]


def why_no_recipe(entry: ClusterPlan) -> str:
    """Return in one line why an entry has no recipe, and what would help if that is known."""
    if entry.least_peak_bytes is None:
        return str(entry.problem).splitlines()[0]
    if entry.would_fit_with:
        return f"nothing fits: it would with {entry.would_fit_with}"
    if entry.least_peak_bytes < 0.9 * entry.cluster.memory_bytes:
        return "nothing fits: the host has no room for what must be offloaded"
    peak = f"{format_bytes(entry.least_peak_bytes)} of {entry.cluster.memory_in_words}"
    return f"nothing fits: the lowest peak is {peak}"


def plan_command(words: Sequence[str], settings: Mapping[str, Any], command: Sequence[str]) -> str:
    """Return the arguments that plan again, with these values in place of their keys' lists."""
    pinned = dict(zip(settings, typed_settings(settings), strict=True))
    arguments = [pinned.get(word.lstrip("+").partition("=")[0], word) for word in words]
    return shlex.join(["plan", *arguments, *(["--", *command] if command else [])])


def _name_cells(plan: Plan, entry: ClusterPlan) -> dict[str, str]:
    cells = {
        key.partition(".")[2]: typed_value(key, value) for key, value in entry.compared.items()
    }
    if any(map(is_figure, entry.compared)):
        cells["hardware"] = _hardware_cell(entry)
    if has_several_clusters(plan):
        is_a_stand_in = entry.is_refused and plan.fewest
        cells["cluster"] = entry.cluster.device if is_a_stand_in else entry.cluster.label
    for name, value_of in SIDE_EFFECTS.items():
        differs = len({value_of(answer.problem) for answer in plan.answers}) > 1
        if differs and name not in cells:
            cells[name] = "-" if entry.is_refused else str(value_of(entry.request.problem))
    return cells


def _hardware_cell(entry: ClusterPlan) -> str:
    if entry.is_refused:
        return "-"
    if entry.is_hypothetical or entry.own_cluster is None:
        return "hypothetical"
    keys = filter(is_figure, entry.compared)
    own = entry.own_cluster
    is_exact = all(figure_of(entry.cluster, key) == figure_of(own, key) for key in keys)
    return "as it is" if is_exact else f"within {SAME_FIGURE:.0%}"


def _figure_cells(entry: ClusterPlan, fastest: Estimate) -> dict[str, str]:
    if not entry.ranked:
        return {}
    best = entry.ranked[0]
    low, high = map(rounded, best.uncertainty.interval(best.tokens_per_s))
    star = "*" if best.uncertainty.unlike else ""
    cells = {
        "tokens/s": rounded(best.tokens_per_s),
        INTERVAL_HEADER: f"{low}-{high}{star}",
        "of the\nfastest": f"{best.tokens_per_s / fastest.tokens_per_s:.0%}",
    }
    if duration := best.duration:
        if 24 * (fastest.days or 0) < 1:
            cells["minutes"] = rounded(24 * 60 * duration.days)
        else:
            cells["hours"] = rounded(24 * duration.days)
        if duration.deadline_days:
            cells["deadline"] = deadline_cell(duration)
    if best.cost:
        cells["cost"] = rounded(best.cost)
    elif best.cost_per_billion_tokens:
        cells["cost/Gtoken"] = rounded(best.cost_per_billion_tokens)
    cells["peak"] = format_bytes(best.prediction.peak_bytes)
    cells["fit"] = fit_cell(best)
    return cells


def _riskier_recipes(plan: Plan) -> Iterator[str]:
    for entry in plan.clusters:
        if borderline := riskier(entry):
            gain = borderline.tokens_per_s / entry.ranked[0].tokens_per_s - 1
            yield (
                f"{row_name(plan, entry)} is {gain:.0%} faster with {borderline.name}, "
                f"but that is {fit_cell(borderline)} to fit"
            )
