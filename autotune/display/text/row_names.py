"""Name each row of a comparison by what tells it from the others."""

from autotune.display.text.duration import fewest_sentence
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.plan import Plan


def row_name(plan: Plan, entry: ClusterPlan) -> str:
    """Return a short name, such as "adapter=qlora on 8 x h100" or "memory=40GiB (hypothetical)".

    `plan.entry_of(estimate)` gives the entry of one of the plan's answers.
    """
    if not entry.compared:
        return entry.cluster.label
    name = " ".join(word.partition(".")[2] for word in typed_settings(entry.compared))
    if entry.is_hypothetical:
        name += " (hypothetical)"
    if has_several_clusters(plan) and not entry.is_refused:
        name += f" on {entry.cluster.label}"
    return name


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
