"""Gather the sections that answer a plan's questions, for the terminal and the report alike."""

from collections.abc import Sequence

from autotune.display.text.comparison import comparison_sections
from autotune.display.text.dataset import dataset_sections
from autotune.display.text.job_comparison import job_section, quality_lines
from autotune.display.text.largest import largest_sections
from autotune.display.text.offers import offer_sections
from autotune.display.text.section import Section
from autotune.display.text.what_if import (
    WHAT_IF_TITLE,
    hypothetical_lines,
    verdict_lines,
    what_if_section,
)
from autotune.planning.plan import Plan


def lists_recipes(plan: Plan) -> bool:
    """Return whether the plan ranks the recipes of one job on one cluster, and compares nothing."""
    return len(plan.clusters) == 1 and plan.offers is None


def question_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Section]:
    """Return all but that ranking. The commands to type next repeat the `words` and `command`."""
    sections = []
    if plan.offers or plan.largest:  # Their own tables set the rows side by side.
        if cautions := [*hypothetical_lines(plan), *quality_lines(plan)]:
            sections.append(Section(title="What is compared", lines=cautions))
        if plan.offers:
            sections += offer_sections(plan, words, command)
    elif plan.what_ifs:
        sections.append(what_if_section(plan, words, command))
    elif plan.compared_keys:
        sections.append(job_section(plan, words, command))
    elif not lists_recipes(plan):
        sections += comparison_sections(plan)
    sections += dataset_sections(plan)
    sections += largest_sections(plan)
    if plan.largest and any(what_if.goal == "seq_len" for what_if in plan.what_ifs):
        sections.append(Section(title=WHAT_IF_TITLE, lines=verdict_lines(plan)))
    return sections
