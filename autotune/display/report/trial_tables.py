"""Tabulate a sweep: its trials, its confirmation runs, its quality gate and its choices."""

from autotune.display.report.page import Cell, Content, HtmlRow, Lines, Table
from autotune.display.text.effects import Effect, effects
from autotune.display.text.numerics import GATE_HEADERS, gate_cells, gate_lines, gates_of
from autotune.display.text.recipes import trial_name, trial_names
from autotune.display.text.speeds import (
    INTERVAL_HEADER,
    WITHIN_NOISE,
    interval_cell,
    pooling_caption,
)
from autotune.display.text.trials import TRIAL_HEADERS, claims_no_speed, remarks_on, trial_cells
from autotune.frameworks.vocabulary import typed_in_words
from autotune.schema.gate import GateResult
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.result import Standing, SweepResult
from autotune.schema.trial import Trial, current_trials, figures_of
from autotune.schema.units import format_bytes

LONGEST_MESSAGE = 400
EFFECT_HEADERS = (
    "setting",
    "winner",
    "changed to",
    "throughput",
    "how sure",
    "peak",
    "evidence",
    "fastest trial\nwith that value",
)


def trials_section(result: SweepResult) -> list[Content]:
    """Return the table of every trial: the finished, the failed, then the superseded proxies."""
    if not result.trials:
        return []
    current = current_trials(result.trials)
    superseded = [trial for trial in result.trials if trial not in current]
    trials = [*result.ranked, *result.failed, *superseded]
    shared, names = trial_names(result, trials)
    rows = [_trial_row(result, trial, name) for trial, name in zip(trials, names, strict=True)]
    predicted_headers = "predicted\ntokens/s", "predicted\npeak"
    headers = ["trial", "recipe", "status", *TRIAL_HEADERS, *predicted_headers]
    caption = " ".join(filter(None, [shared, pooling_caption(result), "Click a heading to sort."]))
    return [Table(headers, rows, caption, name_column=1)]


def _trial_row(result: SweepResult, trial: Trial, name: str) -> HtmlRow:
    prediction = trial.prediction
    predicted_speed = _speed_cell(prediction.tokens_per_s_per_device)
    cells = [
        Cell(str(trial.number), trial.number),
        Cell(name),
        Cell(trial.outcome.status),
        *_figure_cells(result, trial),
        Cell("-") if claims_no_speed(result, trial) else predicted_speed,
        _size_cell(prediction.peak_bytes),
    ]
    if not trial.outcome.figures:
        return HtmlRow(cells, style="failed", note=_failure_note(trial))
    style = "winner" if _is_winner(result, trial) else ""
    return HtmlRow(cells, style=style, note=_finished_note(result, trial))


def _figure_cells(result: SweepResult, trial: Trial) -> list[Cell]:
    """Return the cells under TRIAL_HEADERS, with the values that they sort by."""
    speed, _, step, spread, mfu, peak, evidence = trial_cells(result, trial)
    figures = trial.outcome.figures
    if figures is None:
        blanks = [Cell("")] * 5  # The status has a column of its own in this table.
        return [*blanks, Cell(peak, trial.outcome.needed_bytes), Cell(evidence)]
    spread_s = figures.step_time_spread_s
    is_ranked = trial not in result.set_apart
    return [
        Cell(speed, figures.tokens_per_s_per_device if is_ranked else None),
        _interval_cell(result, trial),
        Cell(step, figures.step_time_s),
        Cell(spread, None if spread_s is None else spread_s / figures.step_time_s),
        Cell(mfu, figures.mfu if is_ranked else None),
        Cell(peak, figures.peak_bytes),
        Cell(evidence),
    ]


def _failure_note(trial: Trial) -> str:
    parts = [trial.outcome.message[:LONGEST_MESSAGE]]
    if trial.outcome.log:
        parts.append(f"Log: {trial.outcome.log}")
    return " ".join(filter(None, parts))


def _finished_note(result: SweepResult, trial: Trial) -> str:
    remarks = [
        case.name
        for case in result.request.cases
        if (case.model, case.recipe) == (trial.model, trial.recipe)
    ]
    remarks.append(remarks_on(result, trial))
    return ", ".join(filter(None, remarks))


def confirmation_section(result: SweepResult) -> list[Content]:
    """Return the table of the finalists, if they were run again."""
    if result.verdict is None or not result.verdict.best.repeats:
        return []
    single_runs = "first run\n(single)", "repeats\n(single runs)"
    headers = ["trial", "finalist", "tokens/s\n/device", INTERVAL_HEADER, *single_runs, "peak"]
    rows = [_finalist_row(result, finalist) for finalist in result.verdict.finalists]
    caption = (
        "The finalists ran again in turn, and each one's speed is the geometric mean of those "
        "repeats, corrected for drift if it missed some rounds. Its first run chose it, and so "
        "tends to be lucky: that counts only towards the noise and the peak."
    )
    return [Table(headers, rows, caption, name_column=1)]


def _finalist_row(result: SweepResult, finalist: Standing) -> HtmlRow:
    trial, figures = finalist.trial, figures_of(finalist.trial)
    first = finalist.first_run.figures or figures
    cells = [
        Cell(str(trial.number), trial.number),
        Cell(trial_name(result, trial)),
        _speed_cell(figures.tokens_per_s_per_device),
        _interval_cell(result, trial),
        _speed_cell(first.tokens_per_s_per_device),
        Cell(" · ".join(f"{speed:,.0f}" for speed in finalist.repeats)),
        _size_cell(figures.peak_bytes),
    ]
    style = "winner" if _is_winner(result, trial) else ""
    return HtmlRow(cells, style=style, note=remarks_on(result, trial))


def effects_section(result: SweepResult) -> list[Content]:
    """Return the table of what each of the winner's choices is worth, if any was varied."""
    rows = [_effect_row(effect) for effect in effects(result)]
    if not rows:
        return []
    caption = (
        "What changing one of the winner's choices does to it. Where a trial ran that very recipe, "
        f"the two speeds are compared, with a {INTERVAL_HEADER} if both were repeated. "
        "Otherwise the prior estimates both. "
        "The last column's trial may differ in other choices too."
    )
    return [Table(EFFECT_HEADERS, rows, caption)]


def _effect_row(effect: Effect) -> HtmlRow:
    cells = [Cell(effect.setting), Cell(effect.value), Cell(effect.other)]
    if effect.failure:
        cells += [Cell("")] * 3
    else:
        cells += [
            _gain_cell(effect.speed_gain),
            Cell(effect.certainty),
            _gain_cell(effect.peak_gain),
        ]
    cells.append(Cell(_effect_evidence(effect)))
    if effect.fastest_with_it:
        number, gain, certainty = effect.fastest_with_it
        cells.append(Cell(f"trial {number}, {gain:+.1%}", gain, note=certainty))
    else:
        cells.append(Cell("none finished"))
    return HtmlRow(cells)


def _effect_evidence(effect: Effect) -> str:
    if effect.trial is None:
        return effect.evidence
    if WITHIN_NOISE in effect.certainty:  # both ran, but no difference was measured
        return f"trial {effect.trial}"
    return f"{effect.failure or effect.evidence}, trial {effect.trial}"


def gate_section(result: SweepResult) -> list[Content]:
    """Return the quality gate's table, or a line that says what went unchecked without it."""
    if gates := gates_of(result):
        rows = [_gate_row(label, gate) for label, gate in gates.items()]
        table = Table(["choice", *GATE_HEADERS, "verdict"], rows)
        return [table, Lines(gate_lines(result))]
    lossy = [
        choice for trial in result.trials for choice in lossy_settings(trial.recipe, result.problem)
    ]
    if lossy:
        choices = [typed_in_words(result.problem, choice) for choice in dict.fromkeys(lossy)]
        text = f"nothing checked what {', '.join(choices)} does to the loss"
    else:
        text = "no trial had a choice that changes what is learned"
    return [Lines([("Not run", text)])]


def _gate_row(label: str, gate: GateResult) -> HtmlRow:
    cells = [Cell(label), *map(_leading_number_cell, gate_cells(gate)), Cell(gate.verdict)]
    if gate.faults:
        return HtmlRow(cells, style="failed", note=gate.reason)
    return HtmlRow(cells)


def _leading_number_cell(text: str) -> Cell:
    """Return a cell that sorts by the number that its text starts with, if there is one."""
    try:
        return Cell(text, float(text.split()[0].rstrip("%")))
    except ValueError:
        return Cell(text)


def _speed_cell(speed: float) -> Cell:
    return Cell(f"{speed:,.0f}", speed)


def _interval_cell(result: SweepResult, trial: Trial) -> Cell:
    interval = result.standing_of(trial).interval
    return Cell(interval_cell(result, trial), interval[0] if interval else None)


def _gain_cell(gain: float) -> Cell:
    return Cell(f"{gain:+.1%}", gain)


def _size_cell(size_bytes: float) -> Cell:
    return Cell(format_bytes(size_bytes), size_bytes)


def _is_winner(result: SweepResult, trial: Trial) -> bool:
    return result.best is not None and result.best.number == trial.number
