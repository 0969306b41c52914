"""Print a plan: one cluster's ranked recipes, or several clusters side by side."""

import shlex
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from autotune.display.terminal.console import (
    autotune_command,
    new_console,
    new_table,
    print_line,
    print_lines,
    print_next,
    print_table,
)
from autotune.display.terminal.estimates import (
    print_findings,
    print_offload,
    print_training,
    print_trial_limits,
)
from autotune.display.text.lines import under_heading
from autotune.display.text.pools import arguments_alone, pool_lines
from autotune.display.text.predictions import (
    ESTIMATE_HEADERS,
    caveat_lines,
    clusters_without_recipe,
    count_recipes,
    describe_cluster_verdict,
    estimate_cells,
    evidence_sentence,
    limit_lines,
    pinned_arguments,
    risk_lines,
    riskier_on_clusters,
    training_figures,
    training_headers,
)
from autotune.display.text.problem import describe_framework, describe_job, problem_sentence
from autotune.display.text.tuned import edit_lines
from autotune.inputs.commands.request import AXIS_GROUPS
from autotune.planning.estimate import Estimate
from autotune.planning.plan import Plan
from autotune.planning.pools_alone import better_alone
from autotune.schema.units import counted, format_bytes, rounded


def print_plan(plan: Plan, words: Sequence[str], command: Sequence[str] = ()) -> None:
    """Print the result of `autotune plan`. The command to type next repeats what was typed."""
    console = new_console()
    if len(plan.clusters) == 1:
        _print_recipes(console, plan, words, command)
    else:
        _print_clusters(console, plan)


def _print_recipes(
    console: Console, plan: Plan, words: Sequence[str], command: Sequence[str]
) -> None:
    [cluster] = plan.clusters
    best = cluster.ranked[0]
    console.print(problem_sentence(best.problem))
    console.print(f"{count_recipes(cluster)}. {evidence_sentence(cluster.ranked)}")
    print_table(console, _recipes_table(cluster.ranked))

    print_line(console, "Best", best.label, "bold green")
    if close := plan.fastest.too_close_to_call:
        text = f"the first {len(close) + 1} are too close to call: only trials can order them"
        print_line(console, "Close", text)
    if cluster.yours:
        print_line(console, "Yours", _describe_yours(cluster.yours, best))
        print_lines(console, edit_lines(cluster.edits))
    print_lines(console, pool_lines(cluster))
    print_lines(console, risk_lines(cluster))
    print_offload(console, best)
    print_training(console, best)
    print_lines(console, limit_lines(cluster))
    print_findings(console, cluster.findings, best)
    print_trial_limits(console, best)
    print_lines(console, caveat_lines(cluster.ranked, cluster.yours))
    if cluster.yours:
        choices = [word for word in words if word.startswith(("recipe.", *AXIS_GROUPS))]
        next_command = (
            "measure it",
            f"{autotune_command()} sweep {shlex.join([*choices, '--', *command])}",
        )
    else:
        next_command = "", f"{autotune_command()} explain {pinned_arguments(words, best)}"
    next_commands = [next_command]
    if alone := better_alone(cluster.pools_alone):
        arguments = arguments_alone(words, alone, command)
        next_commands.append((f"use {alone.pool} alone", f"{autotune_command()} plan {arguments}"))
    print_next(console, next_commands)


def _describe_yours(yours: Estimate, best: Estimate) -> str:
    prediction = yours.prediction
    text = (
        f"{yours.label}: {rounded(prediction.tokens_per_s_per_device)} tokens/s/device, "
        f"peak {format_bytes(prediction.peak_bytes)}"
    )
    if prediction.fit_probability < 0.5:
        return f"{text}, which is unlikely to fit"
    return (
        f"{text}. The best is {prediction.step_time_s / best.prediction.step_time_s:.2f}x as fast"
    )


def _recipes_table(ranked: Sequence[Estimate]) -> Table:
    table = new_table("#", "recipe", "dp", *ESTIMATE_HEADERS, text=["recipe", "fit"])
    for place, estimate in enumerate(ranked, start=1):
        table.add_row(
            str(place),
            estimate.label,
            str(estimate.problem.dp(estimate.recipe)),
            *estimate_cells(estimate),
            style="bold green" if place == 1 else None,
        )
    return table


def _print_clusters(console: Console, plan: Plan) -> None:
    problem = plan.answers[0].problem
    console.print(f"{describe_job(problem)}, in {describe_framework(problem.framework)}.")
    recipes = counted(plan.recipes_scored, "legal recipe")
    console.print(f"{recipes} on {len(plan.clusters)} clusters. {evidence_sentence(plan.answers)}")
    print_table(console, _clusters_table(plan))

    print_line(console, "Fastest", describe_cluster_verdict(plan.fastest))
    if plan.cheapest:
        print_line(console, "Cheapest", describe_cluster_verdict(plan.cheapest))
    for entry in plan.clusters:
        if entry.cluster.pools:
            print_line(console, "Mixed", entry.cluster.label)
            print_lines(console, pool_lines(entry))
        if alone := better_alone(entry.pools_alone):
            print_line(console, "", f"name this cluster alone, and add {' '.join(alone.settings)}")
    print_lines(console, under_heading("Riskier", riskier_on_clusters(plan)))
    print_lines(console, under_heading("No recipe", clusters_without_recipe(plan)))
    print_lines(console, caveat_lines(plan.answers))


def _clusters_table(plan: Plan) -> Table:
    training_names = training_headers(plan.answers)
    headers = "cluster", "best recipe", "tokens/s", *ESTIMATE_HEADERS, "limit", *training_names
    table = new_table(*headers, text=["cluster", "best recipe", "fit", "limit"])
    bottlenecks = {entry.cluster: entry.limit.name for entry in plan.clusters if entry.limit}
    for estimate in plan.answers:
        cluster = estimate.problem.cluster
        training = training_figures(estimate)
        table.add_row(
            cluster.label,
            estimate.label,
            rounded(estimate.tokens_per_s),
            *estimate_cells(estimate),
            bottlenecks[cluster],
            *(training.get(name, "-") for name in training_names),
        )
    return table
