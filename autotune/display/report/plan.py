"""Build a plan's page: the answer to its question first, and then what lies behind it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from autotune.display.report.compared_chart import speed_bars, what_if_chart
from autotune.display.report.cost_chart import cost_chart
from autotune.display.report.dataset_chart import lengths_chart
from autotune.display.report.memory_chart import memory_blocks
from autotune.display.report.page import Chart, Commands, Content, Lines, Page
from autotune.display.report.plan_header import headed_page
from autotune.display.report.plan_recipes import launch_section, recipes_section, summary_section
from autotune.display.report.recipe import breakdown_section, findings_section
from autotune.display.report.scaling_chart import scaling_chart
from autotune.display.report.sections import section_blocks
from autotune.display.text.lines import under_heading
from autotune.display.text.questions import lists_recipes, question_sections
from autotune.display.text.row_names import fewest_sentences
from autotune.inputs.config.maximum import MAX, SEQ_LEN_KEY
from autotune.planning.plan import Plan

UNTESTED = "Everything", "`autotune sweep` runs trials. Saving and evaluation are not estimated"
DATASET = "Your data"
CONTEXT = "How long a context fits"

Sections = dict[str, list[Content]]


def plan_page(plan: Plan, words: Sequence[str], command: Sequence[str] = ()) -> Page:
    """Return the page of a plan. The commands to type next repeat its `words` and `command`."""
    page, best = headed_page(plan)
    context = {CONTEXT: _context_section(plan, words, command)}
    scaling = _as_list(scaling_chart(plan))

    sections: Sections = {"The fewest devices": _fewest_section(plan)}
    if lists_recipes(plan):
        answer: Sections = {
            "Why it leads": summary_section(plan),
            "Launch it": launch_section(plan, words, command),
        }
        questions = _question_sections(plan, words, command)
        sections |= (questions | context | answer) if plan.largest else (answer | questions)
        sections["The best recipes"] = recipes_section(plan)
    else:
        questions = _question_sections(plan, words, command)
        # The charts go above the comparison's table, which is in the first section.
        first = next(iter(questions.values()))
        first[1:1] = _comparison_charts(plan, is_scaled=bool(scaling))
        sections |= questions
    sections["How it scales"] = scaling
    sections |= context

    recipes = {"best": (best.problem, best.recipe)}
    if lists_recipes(plan) and (yours := plan.clusters[0].yours):
        recipes["yours"] = yours.problem, yours.recipe
    sections["Where time and memory go"] = breakdown_section(recipes)
    sections["Sizing findings"] = findings_section(best.problem, best.recipe)
    if plan.notes and not lists_recipes(plan):
        sections["Notes"] = [Lines([("Note", note) for note in plan.notes])]
    sections["Not tested"] = [Lines([UNTESTED])]
    return replace(page, sections=sections)


def _fewest_section(plan: Plan) -> list[Content]:
    sentences = fewest_sentences(plan)
    return [Lines(list(under_heading("Fewest", sentences)))] if sentences else []


def _question_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> Sections:
    sections: Sections = {}
    for section in question_sections(plan, words, command):
        sections.setdefault(section.title, []).extend(section_blocks(section))
    if plan.dataset:
        sections.setdefault(DATASET, []).append(lengths_chart(plan.dataset))
    return sections


def _comparison_charts(plan: Plan, *, is_scaled: bool) -> list[Content]:
    """Return the cost, and the speeds unless another chart has them."""
    charts = _as_list(cost_chart(plan))
    if plan.largest:  # Each speed is at another size, so a chart of them would mislead.
        return charts
    if what_if := what_if_chart(plan):
        charts.append(what_if)
    elif not (is_scaled or plan.offers):
        charts.append(speed_bars(plan))
    return charts


def _context_section(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Content]:
    blocks = memory_blocks(plan)
    if not blocks or plan.largest or not lists_recipes(plan):
        return blocks
    others = [word for word in words if not word.lstrip("+").startswith(f"{SEQ_LEN_KEY}=")]
    arguments = [*others, f"{SEQ_LEN_KEY}={MAX}", *(["--", *command] if command else [])]
    purpose = "find the longest context of any recipe, and what would go further"
    return [*blocks, Commands([(purpose, f"autotune plan {shlex.join(arguments)}")])]


def _as_list(chart: Chart | None) -> list[Content]:
    return [chart] if chart else []
