"""Show the results whose table in a notebook is simply their DataFrame's rows."""

import math
from collections.abc import Sequence

from autotune.display.notebook.columns import figures
from autotune.display.notebook.markup import sections_html, table_of_rows
from autotune.display.text.scores import score_sentences
from autotune.display.text.section import Section
from autotune.frameworks.vocabulary import recipe_in_words
from autotune.inputs.config.preset_listing import PresetListing
from autotune.planning.predict_table import ADDED_COLUMNS, PredictedTable
from autotune.planning.replay_results import Replays
from autotune.schema.comparable import speed_remark
from autotune.schema.tabular import Row, Tabular, html_of, rows_of, summary_of
from autotune.schema.trained import Trained
from autotune.schema.units import counted


@html_of.register
def _rows_html(result: Tabular) -> str:
    table = table_of_rows(rows_of(result))
    return sections_html([Section(title="", opening=[f"{summary_of(result)}."], table=table)])


@rows_of.register
def _predicted_rows(predicted: PredictedTable) -> list[Row]:
    """Return the run table's rows, with the columns that `autotune predict` adds."""
    table = predicted.table
    columns = {
        table.header[index]: _numbers_or_texts([cells[index] for cells in table.rows])
        for index in predicted.kept_columns
    }
    rows = []
    for index, added in enumerate(predicted.added_cells):
        own = {name: values[index] for name, values in columns.items()}
        rows.append(own | figures(added, *ADDED_COLUMNS) | {"problem": added.get("problem")})
    return rows


def _numbers_or_texts(cells: Sequence[str]) -> Sequence[float | str]:
    """Return a column as numbers if all its cells are plainly numbers, and else as it is."""
    try:
        return [_number(cell) for cell in cells]
    except ValueError:
        return cells


def _number(cell: str) -> float:
    if not cell.strip():
        return math.nan
    return int(cell) if cell.isdecimal() else float(cell)


@summary_of.register
def _predicted_summary(predicted: PredictedTable) -> str:
    return score_sentences(predicted)[0].removesuffix(".")


@html_of.register
def _predicted_html(predicted: PredictedTable) -> str:
    table = table_of_rows(rows_of(predicted))
    section = Section(title="Predictions", opening=score_sentences(predicted), table=table)
    return sections_html([section], predicted.notes)


@rows_of.register
def _replay_rows(replays: Replays) -> list[Row]:
    return [
        {
            "group": replay.group,
            "candidates": len(replay.candidates),
            "trials": len(replay.order),
            "ooms": replay.ooms,
            "regret": min(replay.regrets(), default=math.nan),
            **figures(replay.to_json(), "would_stop_after"),
        }
        for replay in replays.groups
    ]


@summary_of.register
def _replay_summary(replays: Replays) -> str:
    return f"The search of {counted(len(replays.groups), 'group')}, on the table's measurements"


@rows_of.register
def _step_rows(trained: Trained) -> list[Row]:
    return list(trained.to_json()["steps"])


@summary_of.register
def _trained_summary(trained: Trained) -> str:
    recipe, outcome = recipe_in_words(trained.run.problem, trained.run.recipe), trained.outcome
    if outcome.figures is None:
        return f"{recipe} ended as {outcome.status}"
    evidence = f"{outcome.figures.time_evidence} on {outcome.device_name}"
    remark = speed_remark(trained.run.problem, trained.run.recipe.technique)
    return f"{recipe}{remark}: {outcome.figures} ({evidence})"


@rows_of.register
def _preset_rows(listing: PresetListing) -> list[Row]:
    return [
        {"group": group, "name": name, "description": description}
        for group, descriptions in listing.groups.items()
        for name, description in descriptions.items()
    ]


@summary_of.register
def _presets_summary(listing: PresetListing) -> str:
    return f"{counted(len(rows_of(listing)), 'preset')} of {', '.join(listing.groups)}"
