"""Say how the best recipe and its speed move with one figure of the cluster."""

from collections.abc import Iterator, Sequence

from autotune.display.text.compared_table import (
    compared_table,
    opening_sentences,
    plan_command,
    table_notes,
)
from autotune.display.text.job_comparison import quality_lines
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.section import Section
from autotune.frameworks.vocabulary import changes_in_words
from autotune.inputs.config.comparisons import typed_settings, typed_value
from autotune.inputs.config.keys import is_figure
from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.figures import SAME_FIGURE, figure_of, is_size, kind_of
from autotune.planning.plan import Plan
from autotune.planning.what_if import LEAST_GAIN, WhatIf
from autotune.schema.stages import STAGE_FIELDS
from autotune.schema.units import counted, format_bytes

WHAT_IF_TITLE = "What if the hardware were different"


def what_if_section(plan: Plan, words: Sequence[str], command: Sequence[str]) -> Section:
    """Return a row for each value in the figure's order, and where more of it stops helping."""
    what_ifs = plan.what_ifs
    chosen = plan.recommended
    first = next(what_if for what_if in what_ifs if what_if.enough)
    changes = [_prefix(plan, one) + text for one in what_ifs for text in _recipe_changes(one)]
    lines = [
        *hypothetical_lines(plan),
        *under_heading("Changes", changes),
        *table_notes(plan),
        *quality_lines(plan),
        *verdict_lines(plan),
    ]
    entries = [entry for what_if in what_ifs for entry in what_if.entries]
    purpose = f"plan with {first.key}={_value(first, chosen)} alone"
    offload = chosen.ranked[0].recipe.offload
    if chosen.varies_the_host and chosen.request.axes["offload"] is None and offload != "none":
        words = [*words, f"recipe.offload={offload}"]  # A plain plan may not search it.
    return Section(
        title=WHAT_IF_TITLE,
        opening=opening_sentences(plan, entries),
        table=compared_table(plan, entries, chosen if len(what_ifs) == 1 else None),
        lines=lines,
        next_commands=[(purpose, plan_command(words, chosen.compared, command))],
    )


def verdict_lines(plan: Plan) -> list[Line]:
    """Return where more of the figure stops helping, for each job and cluster."""
    return under_heading("Verdict", [_prefix(plan, one) + _verdict(one) for one in plan.what_ifs])


def _value(what_if: WhatIf, entry: ClusterPlan) -> str:
    return typed_value(what_if.key, entry.compared[what_if.key])


def _prefix(plan: Plan, what_if: WhatIf) -> str:
    """Return the words that tell this what-if from the plan's others, if it has any."""
    parts = typed_settings(what_if.other_settings)
    if len({_cluster_name(other) for other in plan.what_ifs}) > 1:
        parts.append(_cluster_name(what_if))
    return f"{', '.join(parts)}: " if parts else ""


def _cluster_name(what_if: WhatIf) -> str:
    cluster = what_if.entries[0].cluster
    return kind_of(cluster) if what_if.goal == "devices" else cluster.label


def hypothetical_lines(plan: Plan) -> Iterator[Line]:
    """Yield the clusters' own figures, if any listed value is not one of them."""
    if not any(entry.is_hypothetical for entry in plan.clusters):
        return
    own_figures = []
    for key in filter(is_figure, plan.compared_keys):
        for entry in (entry for entry in plan.clusters if not entry.is_refused):
            figure = figure_of(entry.own_cluster, key) if entry.own_cluster else None
            if figure is None:
                own_figures.append(f"{kind_of(entry.cluster)} has no {key} of its own")
            else:
                text = format_bytes(figure).replace(" ", "") if is_size(key) else f"{figure:g}"
                own_figures.append(f"{kind_of(entry.cluster)} has {key}={text}")
    which = f"Values more than {SAME_FIGURE:.0%} from that are"
    if all(entry.is_hypothetical or entry.is_refused for entry in plan.clusters):
        which = "Every row is"
    yield (
        "Hardware",
        f"{', and '.join(dict.fromkeys(own_figures))}. {which} hypothetical, with all other "
        "figures unchanged",
    )


def _recipe_changes(what_if: WhatIf) -> Iterator[str]:
    for lower, higher in what_if.recipe_changes:
        before, after = lower.ranked[0], higher.ranked[0]
        changes = after.recipe.changes_from(before.recipe)
        fields = [field for field in changes if field not in STAGE_FIELDS]  # Those are long.
        text = changes_in_words(after.problem, after.recipe, fields) or "other stages"
        if what_if.goal == "speed":
            text += f" ({after.tokens_per_s / before.tokens_per_s - 1:+.1%} tokens/s)"
        yield f"from {_value(what_if, lower)} to {_value(what_if, higher)}, the recipe takes {text}"


def _verdict(what_if: WhatIf) -> str:
    enough, answered = what_if.enough, what_if.answered
    if enough is None:
        return f"no listed value of {what_if.key} has a recipe."
    setting = f"{what_if.key}={_value(what_if, enough)}"
    if len(answered) == 1:
        return f"only {setting} has a recipe. List larger values to see what more would gain."
    lowest, highest = answered[0], answered[-1]
    if enough is highest:
        return (
            f"more still helps: {setting} {_gain(what_if, answered[-2], highest)}. "
            "List larger values to find where that ends."
        )
    rest = f"{_value(what_if, highest)} would add less than {LEAST_GAIN:.0%}"
    if what_if.goal == "devices":
        rest = f"{_value(what_if, highest)} would save no device"
    if enough is not lowest:
        rest = f"it {_gain(what_if, lowest, enough)}, and {rest}"
    elif lowest is not what_if.entries[0]:
        rest = f"it is the least listed that has a recipe, and {rest}"
    if what_if.goal != "speed":
        return f"{setting} is enough: {rest}."
    limit = highest.limit
    if what_if.key == "cluster.memory" and limit and limit.name == "memory":
        # Speed rises with memory in steps, and the next step is beyond the list.
        return (
            f"of these, take {setting}: {rest}. List larger values, since memory is still the "
            f"limit at {_value(what_if, highest)}: {limit.message}."
        )
    return f"{setting} is enough: {rest}. {_what_binds(what_if, highest)}"


def _gain(what_if: WhatIf, lower: ClusterPlan, higher: ClusterPlan) -> str:
    against = _value(what_if, lower)
    if what_if.goal == "devices":
        devices = counted(higher.cluster.devices, "device")
        return f"needs {devices}, where {against} needs {lower.cluster.devices:,}"
    if what_if.goal == "seq_len":
        return (
            f"fits {what_if.merit(higher):,} tokens, where {against} fits {what_if.merit(lower):,}"
        )
    ratio = what_if.merit(higher) / what_if.merit(lower)
    if higher.fits_safely and not lower.fits_safely:
        return f"fits safely, where {against} is borderline"
    return f"is {ratio:.2f}x as fast as {against}"


def _what_binds(what_if: WhatIf, highest: ClusterPlan) -> str:
    """Return why still more of the figure would not help."""
    cluster, best = highest.cluster, highest.ranked[0]
    name = what_if.key.removeprefix("cluster.")
    if name.startswith(("nic_", "link_domain")) and cluster.nodes == 1:
        return "This job is on one node: raise cluster.devices to see the network count."
    if name.startswith("link_") and cluster.devices == 1:
        return "This job is on one device, and uses no link."
    if name.startswith(("host_", "disk")) and not (best.host_bytes or best.disk_bytes):
        return "The best recipe offloads nothing, so it does not use the host."
    if name.startswith("host_tiers") and best.host_bytes <= (cluster.host_memory_bytes or 0):
        return "What is offloaded fits in cluster.host_memory, so the tier is not used."
    figure = figure_of(cluster, what_if.key) or 0
    host_link = cluster.host_link_gb_per_s
    is_tier_rate = name.startswith("host_tiers") and not is_size(what_if.key)
    if is_tier_rate and host_link and figure > host_link:
        return f"The tier is then faster than the host's link, at {host_link:g} GB/s."
    precision = best.recipe.precision
    if name.endswith("_tflops") and cluster.peak_flops_per_s(precision) != figure * 1e12:
        return f"The best recipe computes in {precision}, which has another peak."
    assert highest.limit is not None, "every entry with a recipe has a bottleneck"
    return f"The limit there is {highest.limit.name}: {highest.limit.message}."
