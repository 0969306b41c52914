"""Set the jobs of a plan side by side, and say what their speeds can and cannot decide."""

import math
from collections.abc import Iterator, Sequence

from autotune.display.text.compared_table import compared_table, plan_command, table_notes
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.predictions import evidence_sentence
from autotune.display.text.problem import problem_sentence
from autotune.display.text.row_names import has_several_clusters, row_name
from autotune.display.text.section import Section
from autotune.frameworks.vocabulary import settings_in_words, uses_tool_keys
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.job_choice import NOT_WORTH_QUALITY, fastest_safe
from autotune.planning.plan import ClusterVerdict, Plan
from autotune.priors.uncertainty import SAFE
from autotune.schema.units import counted, rounded

TITLE = "Jobs side by side"
MOST_NAMED = 3
WHAT_ELSE_CHANGES = {
    "job.adapter": (
        "full fine-tuning, LoRA and QLoRA learn differently: an adapter trains few weights, and "
        "QLoRA also rounds the frozen ones to 4 bits"
    ),
    "job.lora_rank": "the rank sets how much an adapter can learn",
    "job.seq_len": "a shorter length cuts more text, and changes the tokens in a step",
    "job.global_batch": "another batch learns differently, and may need another learning rate",
    "job.packing": (
        "a packed row holds several sequences, so the same job.global_batch makes fewer and "
        "larger steps"
    ),
    "job.group_by_length": "grouping by length makes the batches less random",
    "job.task": "these tasks train for different things, on different data",
}


def job_section(plan: Plan, words: Sequence[str], command: Sequence[str]) -> Section:
    """Return the best recipe of each job on each cluster, and the verdict among them."""
    chosen = plan.recommended
    jobs = counted(len({entry.request.compared for entry in plan.clusters}), "job")
    recipes = counted(plan.recipes_scored, "legal recipe")
    opening = [
        f"{jobs} by {' and '.join(plan.compared_keys)}, such as "
        + problem_sentence(chosen.request.problem),
        f"{recipes}. Speeds count real tokens, and no padding. {evidence_sentence(plan.answers)}",
    ]
    lines = [*table_notes(plan), *quality_lines(plan)]
    if plan.largest:  # Each speed is at its own size, so the section on those has the verdict.
        table = compared_table(plan, plan.clusters, None)
        return Section(title=TITLE, opening=opening, table=table, lines=lines)

    winners = [("Fastest", _describe_verdict(plan, plan.fastest))]
    if plan.cheapest:
        winners.append(("Cheapest", _describe_verdict(plan, plan.cheapest)))
    return Section(
        title=TITLE,
        opening=opening,
        table=compared_table(plan, plan.clusters, chosen),
        lines=[*winners, *lines, ("Verdict", _advice(plan, chosen))],
        next_commands=list(_next_commands(plan, chosen, words, command)),
    )


def quality_lines(plan: Plan) -> list[Line]:
    """Return what the listed `job` keys change apart from the speed."""
    changes = [WHAT_ELSE_CHANGES[key] for key in plan.compared_keys if key in WHAT_ELSE_CHANGES]
    if not changes:
        return []
    return under_heading(
        "Quality",
        ["what each job learns is not predicted, so speed alone does not choose:", *changes],
    )


def _describe_verdict(plan: Plan, verdict: ClusterVerdict) -> str:
    winner = row_name(plan, plan.entry_of(verdict.winner))
    close = [row_name(plan, plan.entry_of(other)) for other in verdict.too_close_to_call]
    if not close:
        return winner
    if len(close) > MOST_NAMED:
        close[MOST_NAMED:] = [f"and {len(close) - MOST_NAMED} more"]
    return f"{winner}, but too close to call against {', '.join(close)}"


def _advice(plan: Plan, chosen: ClusterPlan) -> str:
    best, fastest = chosen.ranked[0], fastest_safe(plan.clusters)
    # The job's rivals are other jobs, and not the same job on other clusters.
    rivals = [one for one in plan.answers if plan.entry_of(one).compared != chosen.compared]
    nearby = [one for one in rivals if one.problem.cluster == chosen.cluster]
    is_a_tie = all(math.isclose(one.tokens_per_s, best.tokens_per_s) for one in nearby)
    if nearby and is_a_tie and all(entry.ranked for entry in plan.clusters):
        return "these jobs are equally fast, so take the one that your training needs."

    reason = "the fastest that fits safely" if rivals else "the only job that has a recipe"
    if best.prediction.fit_probability < SAFE:
        reason = "the fastest, but is borderline to fit, so try it before you rely on it"
    if chosen is not fastest:
        reason = (
            f"within {NOT_WORTH_QUALITY:.0%} of the speed of {row_name(plan, fastest)}, and is "
            "nearer to full fine-tuning"
        )
    text = f"take {_settings_to_take(plan, chosen)}: it is {reason}."
    if quality_lines(plan):
        text = f"if it learns what you need, {text}"
    if best.days:
        text += f" It takes about {rounded(24 * best.days)} hours."
    slower = [one for one in rivals if one.tokens_per_s < best.tokens_per_s]
    if slower:
        name, ratio = (
            row_name(plan, plan.entry_of(slower[0])),
            best.tokens_per_s / slower[0].tokens_per_s,
        )
        text += f" The next, {name}, takes {ratio:.2f}x as long for the same tokens."
    return text


def _settings_to_take(plan: Plan, entry: ClusterPlan) -> str:
    problem = entry.request.problem
    if uses_tool_keys(problem):
        # The job holds each value as the tool needs it, such as 8192 for 8k.
        values = {key: getattr(problem.job, key.removeprefix("job.")) for key in entry.compared}
        text = settings_in_words(problem, values)
    else:
        text = " ".join(typed_settings(entry.compared))
    return f"{text} on {entry.cluster.label}" if has_several_clusters(plan) else text


def _next_commands(
    plan: Plan, chosen: ClusterPlan, words: Sequence[str], command: Sequence[str]
) -> Iterator[tuple[str, str]]:
    yield "plan that job alone", plan_command(words, chosen.compared, command)
    answered = [entry.compared for entry in plan.clusters if entry.ranked]
    for entry in plan.clusters:
        if entry.least_peak_bytes and entry.compared not in answered:
            purpose = f"see what would make {' '.join(typed_settings(entry.compared))} fit"
            yield purpose, plan_command(words, entry.compared, command)
            return
