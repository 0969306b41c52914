"""Show the results of `explain` and `shape` in a notebook."""

from collections.abc import Iterable, Iterator

from autotune.display.notebook.columns import estimate_row
from autotune.display.notebook.markup import sections_html, table_of_rows
from autotune.display.notebook.plan import describe_estimate
from autotune.display.text.crash import answer_lines, crash_lines, measured_parts
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.predictions import caveat_lines, evidence_sentence, fit_cell
from autotune.display.text.problem import problem_sentence
from autotune.display.text.section import Section, TextTable
from autotune.planning.explain import Explanation
from autotune.planning.shape import Shapes
from autotune.priors.shapes import SHAPE_FIELDS
from autotune.schema.tabular import Row, html_of, rows_of, summary_of
from autotune.schema.units import GIB, counted, format_bytes, format_seconds


@rows_of.register
def _explanation_rows(explanation: Explanation) -> list[Row]:
    """Return a row for each part of the fullest device's memory, and then of the step's time."""
    account = explanation.account
    sizes_bytes = account.fullest.memory_bytes | {"context": account.context_bytes}
    memory = [
        {"of": "memory", "part": part, "predicted_gib": size_bytes / GIB}
        for part, size_bytes in sizes_bytes.items()
    ]
    times = [
        {"of": "time", "part": part, "predicted_s": time_s}
        for part, time_s in account.time_s.items()
    ]
    return [*memory, *times]


@summary_of.register
def _explanation_summary(explanation: Explanation) -> str:
    estimate = explanation.estimate
    peak = format_bytes(estimate.prediction.peak_bytes)
    fit, _, chance = fit_cell(estimate).rpartition(" ")
    return f"{describe_estimate(estimate)} and a peak of {peak}: {fit} ({chance} to fit)"


@html_of.register
def _explanation_html(explanation: Explanation) -> str:
    estimate = explanation.estimate
    section = Section(
        title="Memory and time",
        opening=[f"{summary_of(explanation)}."],
        table=_parts_table(rows_of(explanation)),
        lines=[*caveat_lines([estimate]), *_advice_lines(explanation)],
    )
    return sections_html([section], explanation.notes)


def _parts_table(parts: Iterable[Row]) -> TextTable:
    """Return the parts that are not zero, each with its unit."""
    rows = []
    for part in parts:
        if size_gib := part.get("predicted_gib"):
            rows.append(["memory", part["part"], format_bytes(size_gib * GIB)])
        elif time_s := part.get("predicted_s"):
            rows.append(["time", part["part"], format_seconds(time_s)])
    return TextTable(headers=["of", "part", "predicted"], rows=rows, text_columns=["of", "part"])


def _advice_lines(explanation: Explanation) -> Iterator[Line]:
    """Yield why the run crashed and what would fit, or else the sizing findings."""
    diagnosis = explanation.diagnosis
    if diagnosis:
        yield from crash_lines(diagnosis)
        if memory := diagnosis.crash.memory:
            parts = measured_parts(memory).items()
            sizes = ", ".join(f"{name} {format_bytes(size_bytes)}" for name, size_bytes in parts)
            yield "Measured", f"at the crash, by the log: {sizes}"
    if diagnosis or explanation.fixes:
        yield from answer_lines(explanation)
    else:
        yield from under_heading("Findings", (finding.message for finding in explanation.findings))


@rows_of.register
def _shapes_rows(shapes: Shapes) -> list[Row]:
    """Return a row for each faster shape, and last for the original."""
    rows = []
    for shape in (*shapes.faster, shapes.original):
        model = shape.estimate.problem.model
        sizes = {f"model.{name}": getattr(model, name) for name in SHAPE_FIELDS}
        changes = " ".join(f"model.{name}={size}" for name, size in shape.changes.items())
        head = {"shape": changes or "as given", "gain": shape.gain, "parameters": model.parameters}
        rows.append(head | estimate_row(shape.estimate) | sizes)
    return rows


@summary_of.register
def _shapes_summary(shapes: Shapes) -> str:
    faster = counted(len(shapes.faster), "shape")
    return f"{faster} predicted to be faster than {shapes.original.estimate.problem.model.name}"


@html_of.register
def _shapes_html(shapes: Shapes) -> str:
    original = shapes.original.estimate
    shown = "shape", "gain", "parameters", "tokens_per_s_per_device", "mfu", "recipe"
    section = Section(
        title="Shapes",
        opening=[problem_sentence(original.problem), evidence_sentence([original])],
        table=table_of_rows([{name: row[name] for name in shown} for row in rows_of(shapes)]),
        lines=[("Caution", "only the speed of another shape is predicted, and not its loss")],
    )
    return sections_html([section], shapes.notes)
