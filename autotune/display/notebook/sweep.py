"""Show a sweep in a notebook, with a row of its DataFrame for each trial."""

from autotune.display.notebook.columns import (
    figures,
    setting_columns,
    speed_columns,
    technique_columns,
)
from autotune.display.notebook.markup import sections_html
from autotune.display.text.numerics import (
    GATE_HEADERS,
    gate_cells,
    gate_lines,
    gates_of,
    rejected_lines,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.recipes import trial_name, trial_names
from autotune.display.text.section import Section, TextTable
from autotune.display.text.speeds import pooling_caption
from autotune.display.text.trials import TRIAL_HEADERS, footnote_lines, remarks_on, trial_cells
from autotune.display.text.verdict import (
    count_trials,
    describe_winner,
    stop_sentence,
    verdict_lines,
    winner_figures,
)
from autotune.schema.result import SweepResult
from autotune.schema.tabular import Row, html_of, rows_of, summary_of


@rows_of.register
def _sweep_rows(result: SweepResult) -> list[Row]:
    """Return a row for each trial, in order of number, with its pooled figures."""
    rows = []
    for trial, entry in zip(result.trials, result.to_json()["trials"], strict=True):
        rows.append(
            {
                "trial": trial.number,
                "recipe": trial_name(result, trial),
                "status": entry["status"],
                "place": result.place_of(trial),
                **speed_columns(entry),
                **figures(entry, "peak_gib", "needed_gib", "cost_per_billion_tokens", "device_s"),
                "time_evidence": entry["time_evidence"],
                "memory_evidence": entry["memory_evidence"],
                "repeats": len(entry["tokens_per_s_per_device_repeats"]),
                **{f"predicted_{name}": figure for name, figure in entry["predicted"].items()},
                "message": entry["message"],
                **{f"model.{name}": size for name, size in entry["model"].items()},
                **setting_columns(result.problem_of(trial), trial.recipe),
                **technique_columns(result.problem, entry),
            }
        )
        if result.problem.plugins:
            rows[-1]["gate"] = trial.gate.verdict if trial.gate else None
    return rows


@summary_of.register
def _sweep_summary(result: SweepResult) -> str:
    trials = f"{count_trials(result)} in {result.out}"
    if result.verdict is None or result.request.search.must_pass:
        return f"{trials}; no winner"
    winner = describe_winner(result, result.verdict)
    return f"{trials}; winner: {winner}, {winner_figures(result, result.verdict)}"


@html_of.register
def _sweep_html(result: SweepResult) -> str:
    trials = [*result.ranked, *result.failed]
    shared, names = trial_names(result, trials)
    rows = [
        [str(trial.number), *trial_cells(result, trial), remarks_on(result, trial), name]
        for trial, name in zip(trials, names, strict=True)
    ]
    places = [result.place_of(trial) for trial in result.ranked]
    table = TextTable(
        headers=["trial", *TRIAL_HEADERS, "", "recipe"],
        rows=rows,
        text_columns=["", "recipe"],
        best_row=places.index("winner") if "winner" in places else None,
    )
    lines = []
    if caption := pooling_caption(result):
        lines.append(("", caption))
    if result.verdict and not result.request.search.must_pass:
        lines.append(("Winner", describe_winner(result, result.verdict)))
        lines.append(("", winner_figures(result, result.verdict)))
        lines += verdict_lines(result, result.verdict)
    lines += footnote_lines(result)
    opening = [problem_sentence(result.problem), stop_sentence(result), shared]
    trials_section = Section(title="Trials", opening=opening, table=table, lines=lines)
    return sections_html([trials_section, *_gate_sections(result)])


def _gate_sections(result: SweepResult) -> list[Section]:
    """Return the quality gate's table, if the gate judged anything."""
    gates = gates_of(result)
    if not gates:
        return []
    table = TextTable(
        headers=["quality gate", *GATE_HEADERS, "verdict"],
        rows=[[label, *gate_cells(gate), gate.verdict] for label, gate in gates.items()],
        text_columns=["quality gate", "verdict"],
    )
    lines = [*rejected_lines(result), *gate_lines(result)]
    return [Section(title="Quality gate", table=table, lines=lines)]
