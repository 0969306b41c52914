"""A plan for people: one cluster's ranked recipes, or several clusters side by side."""

from collections.abc import Sequence

from rich.console import Console

from autotune.display.terminal.console import (
    autotune_command,
    describe_job,
    new_table,
    plain_console,
    print_table,
)
from autotune.display.terminal.estimates import (
    SPEED_HEADER,
    print_doubts,
    print_findings,
    print_line,
    print_offload,
    print_problem,
    print_training,
    print_trials,
)
from autotune.display.text.predictions import (
    cluster_verdict,
    figure_cells,
    limit_lines,
    pinned,
    risk_lines,
    training_figures,
)
from autotune.planning.plan import ClusterPlan, Plan
from autotune.schema.units import counted, rounded


def print_plan(plan: Plan, words: Sequence[str]) -> None:
    """`words` are the command's own arguments, for the command to type next."""
    console = plain_console(stderr=False)
    if len(plan.clusters) == 1:
        _print_recipes(console, plan, words)
    else:
        _print_clusters(console, plan)


def _print_recipes(console: Console, plan: Plan, words: Sequence[str]) -> None:
    [cluster] = plan.clusters
    best = cluster.ranked[0]
    print_problem(console, best.problem)
    console.print(
        f"{counted(cluster.recipes_scored, 'legal recipe')}, of which {cluster.recipes_fitting:,} should fit. "
        "Every figure is predicted."
    )
    table = new_table(
        "#", "recipe", "dp", SPEED_HEADER, "step", "MFU", "peak", "fit", text=["recipe", "fit"]
    )
    for place, each in enumerate(cluster.ranked, start=1):
        cells = each.label, str(each.problem.dp(each.recipe)), *figure_cells(each)
        table.add_row(str(place), *cells, style="bold green" if each is best else None)
    print_table(console, table)

    print_line(console, "Best", best.label, "bold green")
    if close := plan.fastest.too_close_to_call:
        print_line(
            console,
            "Close",
            f"the first {len(close) + 1} are too close to call: only trials can order them",
        )
    _print_advice(console, cluster)
    print_trials(console, best)
    print_doubts(console, cluster.ranked)
    console.print("\nNext:", style="bold")
    console.print(f"  {autotune_command()} explain {pinned(words, best)}")


def _print_advice(console: Console, cluster: ClusterPlan) -> None:
    for label, text in risk_lines(cluster):
        print_line(console, label, text)
    print_offload(console, cluster.ranked[0])
    print_training(console, cluster.ranked[0])
    for label, text in limit_lines(cluster):
        print_line(console, label, text)
    print_findings(console, cluster.findings)


def _print_clusters(console: Console, plan: Plan) -> None:
    answers = plan.answers
    console.print(f"{describe_job(answers[0].problem)}, in {answers[0].problem.framework.name}.")
    scored = sum(each.recipes_scored for each in plan.clusters)
    console.print(
        f"{counted(scored, 'legal recipe')} on {len(plan.clusters)} clusters. Every figure is predicted."
    )
    extras = list(dict.fromkeys(name for each in answers for name in training_figures(each)))
    headers = (
        "cluster",
        "best recipe",
        "tokens/s",
        SPEED_HEADER,
        "step",
        "MFU",
        "peak",
        "fit",
        "limit",
        *extras,
    )
    table = new_table(*headers, text=["cluster", "best recipe", "fit", "limit"])
    limits = {each.cluster: each.limit.name for each in plan.clusters if each.limit}
    for each in answers:
        cluster, training = each.problem.cluster, training_figures(each)
        cells = (
            rounded(each.tokens_per_s),
            *figure_cells(each),
            limits[cluster],
            *(training.get(name, "-") for name in extras),
        )
        table.add_row(cluster.label, each.label, *cells)
    print_table(console, table)

    print_line(console, "Fastest", cluster_verdict(plan.fastest))
    if plan.cheapest:
        print_line(console, "Cheapest", cluster_verdict(plan.cheapest))
    for index, failed in enumerate(each for each in plan.clusters if each.problem):
        print_line(
            console, "" if index else "No recipe", f"{failed.cluster.label}: {failed.problem}"
        )
    print_doubts(console, answers)
