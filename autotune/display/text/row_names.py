"""Name each row of a comparison by what tells it from the others."""

from typing import Any

from autotune.display.text.duration import fewest_sentence
from autotune.frameworks.transformers.job_words import ADAPTERS
from autotune.frameworks.vocabulary import settings_in_words, uses_tool_keys
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.plan import Plan


def row_name(plan: Plan, entry: ClusterPlan) -> str:
    """Return a short name, such as "adapter=qlora on 8 x h100" or "memory=40GiB (hypothetical)".

    `plan.entry_of(estimate)` gives the entry of one of the plan's answers.
    """
    if not entry.compared:
        return entry.cluster.label
    name = " ".join(_setting_name(entry, key) for key in entry.compared)
    if entry.is_hypothetical:
        name += " (hypothetical)"
    if has_several_clusters(plan) and not entry.is_refused:
        name += f" on {entry.cluster.label}"
    return name


def compared_settings(entry: ClusterPlan) -> dict[str, Any]:
    """Return the entry's compared settings, with each value as its framework would take it."""
    problem, settings = entry.request.problem, entry.compared
    if not uses_tool_keys(problem):
        return settings
    # The job holds each value as the tool needs it, such as 8192 for 8k.
    return {
        key: getattr(problem.job, key.removeprefix("job."), value)
        for key, value in settings.items()
    }


def _setting_name(entry: ClusterPlan, key: str) -> str:
    problem = entry.request.problem
    if uses_tool_keys(problem) and not entry.is_refused:
        if key == "job.adapter":  # A tool needs up to three keys for it.
            return ADAPTERS[problem.job.adapter]
        words = settings_in_words(problem, {key: compared_settings(entry)[key]})
        if not words.startswith(key):  # The tool has a key of its own.
            return words
    [typed] = typed_settings({key: entry.compared[key]})
    return typed.partition(".")[2]


def fewest_sentences(plan: Plan) -> list[str]:
    """Return each answer to `cluster.devices=min`, after the compared values that it is for."""
    sentences = []
    entries = [entry for entry in plan.clusters if not entry.is_refused]
    for answer in plan.fewest:
        sentence = fewest_sentence(answer)
        alike = (one for one in entries if one.request.problem == answer.best.problem)
        if plan.compared_keys and (entry := next(alike, None)):
            entries.remove(entry)  # Two values may give the same problem.
            sentence = f"with {' '.join(typed_settings(entry.compared))}, {sentence}"
        sentences.append(sentence)
    return sentences


def has_several_clusters(plan: Plan) -> bool:
    """Return whether the plan's clusters differ in more than the figures that it lists."""
    return len({entry.cluster.label for entry in plan.clusters if not entry.is_refused}) > 1
