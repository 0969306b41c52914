"""Set the jobs of a plan side by side, and say what their speeds can and cannot decide."""

import math
from collections.abc import Iterator, Sequence

from autotune.display.text.compared_table import (
    compared_table,
    opening_sentences,
    plan_command,
    table_notes,
    why_no_recipe,
)
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.row_names import compared_settings, has_several_clusters
from autotune.display.text.section import Section
from autotune.frameworks.transformers.job_words import ADAPTERS
from autotune.frameworks.vocabulary import settings_in_words, uses_tool_keys
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.job_choice import cut_share, fastest_safe
from autotune.planning.plan import ClusterVerdict, Plan
from autotune.schema.dataset import precise_share

MOST_NAMED = 3
WHAT_AN_ADAPTER_CHANGES = {
    "none": "an adapter trains far fewer weights than full fine-tuning, and may learn less",
    "qlora": "QLoRA rounds the frozen weights to 4 bits, which may cost some accuracy",
}
WHAT_ELSE_CHANGES = {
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
    winners = []
    if len(plan.answers) > 1:
        winners.append(("Fastest", _describe_verdict(plan, plan.fastest)))
        if plan.cheapest:
            winners.append(("Cheapest", _describe_verdict(plan, plan.cheapest)))
    verdict = "Verdict", _advice(plan, chosen)
    return Section(
        title="Jobs side by side",
        opening=opening_sentences(plan, plan.clusters),
        table=compared_table(plan, plan.clusters, chosen),
        lines=[*table_notes(plan), *winners, *quality_lines(plan), verdict],
        next_commands=list(_next_commands(plan, chosen, words, command)),
    )


def quality_lines(plan: Plan) -> list[Line]:
    """Return what the listed `job` keys change apart from the speed."""
    changes = [WHAT_ELSE_CHANGES[key] for key in plan.compared_keys if key in WHAT_ELSE_CHANGES]
    adapters = {answer.problem.job.adapter for answer in plan.answers}
    if len(adapters) > 1:
        changes += [text for name, text in WHAT_AN_ADAPTER_CHANGES.items() if name in adapters]
    if not changes:
        return []
    return under_heading("Quality", ["how well each job learns is not predicted", *changes])


def _job_name(plan: Plan, entry: ClusterPlan, *, with_tool_keys: bool = False) -> str:
    """Return a name such as "QLoRA with max_length=2048", for an entry that has a recipe."""
    problem = entry.request.problem
    settings = compared_settings(entry)
    parts = []
    if settings.pop("job.adapter", None):
        name = ADAPTERS[problem.job.adapter]
        keys = settings_in_words(problem, {"job.adapter": problem.job.adapter})
        has_keys = with_tool_keys and uses_tool_keys(problem) and keys != name
        parts.append(f"{name} ({keys})" if has_keys else name)
    if settings:
        parts.append(settings_in_words(problem, settings))
    text = " with ".join(parts)
    return f"{text} on {entry.cluster.label}" if has_several_clusters(plan) else text


def _describe_verdict(plan: Plan, verdict: ClusterVerdict) -> str:
    winner = _job_name(plan, plan.entry_of(verdict.winner))
    close = [_job_name(plan, plan.entry_of(other)) for other in verdict.too_close_to_call]
    if not close:
        return winner
    if len(close) > MOST_NAMED:
        close[MOST_NAMED:] = [f"and {len(close) - MOST_NAMED} more"]
    return f"{winner}, but too close to call against {'; '.join(close)}"


def _advice(plan: Plan, chosen: ClusterPlan) -> str:
    best, fastest = chosen.ranked[0], fastest_safe(plan.clusters)
    # The job's rivals are other jobs, and not the same job on other clusters.
    rivals = [one for one in plan.answers if plan.entry_of(one).compared != chosen.compared]
    nearby = [one for one in rivals if one.problem.cluster == chosen.cluster]
    is_a_tie = all(math.isclose(one.tokens_per_s, best.tokens_per_s) for one in nearby)
    if nearby and is_a_tie and all(entry.ranked for entry in plan.clusters):
        return "these jobs are equally fast, so take the one that your training needs."
    if rivals and plan.compared_keys == ["job.task"]:
        return "one task cannot replace another, so take the one that your training needs."

    refused = [entry for entry in plan.clusters if entry.is_refused]
    if refused and not rivals and not plan.fewest:
        return f"only {_job_name(plan, chosen)} could be planned. {why_no_recipe(refused[0])}"

    take = f"take {_job_name(plan, chosen, with_tool_keys=True)}"
    if chosen is not fastest:
        share = best.tokens_per_s / fastest.ranked[0].tokens_per_s
        return (
            f"{take}. It has {share:.0%} of the speed of {_job_name(plan, fastest)}, "
            "and is the safer choice for quality."
        )
    if not chosen.fits_safely:
        return f"{take}, but try it before you rely on it: no job fits safely."
    if not rivals:
        return f"{take}. No other job has a recipe."
    if quality_lines(plan):
        take += ", if it learns well enough"
    cutting = [one for one in map(plan.entry_of, rivals) if cut_share(one) > cut_share(chosen)]
    if cutting and cutting[0].ranked[0].tokens_per_s > best.tokens_per_s:
        return (
            f"{take}. {_job_name(plan, cutting[0])} is faster, but cuts "
            f"{precise_share(cut_share(cutting[0]))} of the examples."
        )
    text = f"{take}. It is the fastest that fits safely"
    if slower := [one for one in rivals if one.tokens_per_s < best.tokens_per_s]:
        ratio = best.tokens_per_s / slower[0].tokens_per_s
        text += f", and {ratio:.2f}x as fast as {_job_name(plan, plan.entry_of(slower[0]))}"
    return f"{text}."


def _next_commands(
    plan: Plan, chosen: ClusterPlan, words: Sequence[str], command: Sequence[str]
) -> Iterator[tuple[str, str]]:
    yield "plan that job alone", plan_command(words, chosen.compared, command)
    answered = [entry.compared for entry in plan.clusters if entry.ranked]
    for entry in plan.clusters:
        if entry.least_peak_bytes and entry.compared not in answered:
            purpose = f"see all that would make {' '.join(typed_settings(entry.compared))} fit"
            yield purpose, plan_command(words, entry.compared, command)
            return
