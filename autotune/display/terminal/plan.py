"""Print a plan: one cluster's ranked recipes, or several clusters side by side."""

from collections.abc import Sequence

from rich.console import Console

from autotune.display.terminal.console import (
    autotune_command,
    new_console,
    print_line,
    print_lines,
    print_next,
)
from autotune.display.terminal.estimates import (
    print_findings,
    print_offload,
    print_training,
    print_trial_limits,
)
from autotune.display.terminal.recipe_table import RECIPE, print_recipe_table
from autotune.display.terminal.section import print_section
from autotune.display.text.pools import arguments_alone, pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    count_recipes,
    estimate_cells,
    evidence_sentence,
    limit_lines,
    pinned_arguments,
    risk_lines,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.questions import lists_recipes, question_sections
from autotune.display.text.recipes import estimate_names
from autotune.display.text.section import TextTable
from autotune.display.text.tuned import edit_lines
from autotune.display.text.yours import describe_yours, sweep_arguments
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.planning.pools_alone import better_alone


def print_plan(plan: Plan, words: Sequence[str], command: Sequence[str] = ()) -> None:
    """Print the result of `autotune plan`. The command to type next repeats what was typed."""
    console = new_console()
    next_commands = []
    if lists_recipes(plan):
        _print_recipes(console, plan)
        next_commands = _next_commands(plan.clusters[0], words, command)
    for index, section in enumerate(question_sections(plan, words, command)):
        if index or lists_recipes(plan):
            console.print()
        print_section(console, section)
        next_commands += section.next_commands
    if next_commands:
        program = autotune_command()
        print_next(console, [(purpose, f"{program} {rest}") for purpose, rest in next_commands])


def _print_recipes(console: Console, plan: Plan) -> None:
    [cluster] = plan.clusters
    best = cluster.ranked[0]
    console.print(problem_sentence(best.problem))
    console.print(f"{count_recipes(cluster)}. {evidence_sentence(cluster.ranked)}")
    _print_ranked(console, cluster.ranked)

    print_line(console, "Best", best.name, "bold green")
    if close := plan.fastest.too_close_to_call:
        text = f"the first {len(close) + 1} are too close to call: only trials can order them"
        print_line(console, "Close", text)
    if cluster.yours:
        print_line(console, "Yours", describe_yours(cluster.yours, best))
        print_lines(console, edit_lines(cluster.edits))
    print_lines(console, pool_lines(cluster))
    print_lines(console, risk_lines(cluster))
    print_offload(console, best)
    print_training(console, best)
    print_lines(console, limit_lines(cluster))
    print_findings(console, cluster.findings, best)
    print_trial_limits(console, best)
    print_lines(console, caveat_lines(cluster.ranked, cluster.yours))


def _next_commands(
    cluster: ClusterPlan, words: Sequence[str], command: Sequence[str]
) -> list[tuple[str, str]]:
    if cluster.yours:
        commands = [("measure it", f"sweep {sweep_arguments(words, command)}")]
    else:
        commands = [("", f"explain {pinned_arguments(words, cluster.ranked[0])}")]
    if alone := better_alone(cluster.pools_alone):
        arguments = arguments_alone(words, alone, command)
        commands.append((f"use {alone.pool} alone", f"plan {arguments}"))
    return commands


def _print_ranked(console: Console, ranked: Sequence[Estimate]) -> None:
    shared, names = estimate_names(ranked)
    rows = [
        [str(place), name, str(estimate.problem.dp(estimate.recipe)), *estimate_cells(estimate)]
        for place, (estimate, name) in enumerate(zip(ranked, names, strict=True), start=1)
    ]
    headers = "#", RECIPE, "dp", *ESTIMATE_HEADERS
    table = TextTable(headers=headers, rows=rows, text_columns=(RECIPE, "fit"), best_row=0)
    if shared:
        console.print(shared)
    print_recipe_table(console, table)
