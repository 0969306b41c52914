"""Run the search against a run table in place of hardware."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import optuna
from optuna.trial import TrialState

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import faults_of, read_run_table
from autotune.planning.history import read_past
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.replay_results import Replay
from autotune.priors.columns import Grid
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.problem import Problem
from autotune.schema.request import SearchSettings
from autotune.schema.units import counted
from autotune.search.alternatives import build_sampler
from autotune.search.cost import TrialCost
from autotune.search.history import History
from autotune.search.observations import Observation
from autotune.search.sampler import BeliefSampler, report
from autotune.search.surrogate import Surrogate


def replay(
    path: Path,
    settings: SearchSettings,
    observer: Observer | None = None,
    config_dir: Path | None = None,
) -> list[Replay]:
    """Return the search of each group in a run table."""
    observer = observer or Observer()
    replays = []
    for group, candidates in _read_groups(path, observer.note, config_dir).items():
        rows = list(candidates.values())
        if not rows:
            replays.append(Replay(group=group, candidates={}, order=[], would_stop_after=None))
            continue
        problem = rows[0].problem
        prior = prior_of(rows)
        past = read_past(problem, settings.history, observer.note, own_table=path)
        surrogate = History([problem], past).surrogate_for(prior)
        outcomes = observations_of(rows, prior)
        replays.append(_replay_group(group, candidates, surrogate, outcomes, settings))
    return replays


def search(
    surrogate: Surrogate,
    reveal: Callable[[int], Observation],
    settings: SearchSettings,
    cost: TrialCost | None = None,
) -> Iterator[tuple[int, bool]]:
    """Yield each row as it is picked, and whether a sweep would have stopped before it."""
    sampler = build_sampler(surrogate, settings, row_numbers(len(surrogate.prior)))
    sampler.cost = cost or sampler.cost
    for row, converged in picks_of(sampler, reveal):
        yield row, settings.stops_by_itself and converged


def row_numbers(count: int) -> Grid:
    """Return a grid whose only parameter is a row's number, since two rows may hold one recipe."""
    return Grid.of_rows([{"row": row} for row in range(count)])


def picks_of(
    sampler: BeliefSampler, reveal: Callable[[int], Observation]
) -> Iterator[tuple[int, bool]]:
    """Yield each row as the sampler picks it, and whether the search had converged before it."""
    study = optuna.create_study(sampler=sampler, direction="maximize")
    while True:
        state = sampler.search_state(study)
        if not len(state.untried):
            return
        row = sampler.choose(state, state.eligible if len(state.eligible) else state.untried)
        yield row, state.converged

        trial = sampler.ask(study, row)
        outcome = reveal(row)
        report(trial, peak_bytes=outcome.peak_bytes, oom=outcome.fitted is False)
        study.tell(trial, outcome.speed, TrialState.COMPLETE if outcome.speed else TrialState.FAIL)


def _replay_group(
    group: str,
    candidates: dict[int, RunRow],
    surrogate: Surrogate,
    outcomes: Sequence[Observation],
    settings: SearchSettings,
) -> Replay:
    numbers = list(candidates)
    picks = list(islice(search(surrogate, outcomes.__getitem__, settings), settings.trials))
    stops = (count for count, (_, converged) in enumerate(picks) if converged)
    return Replay(
        group=group,
        candidates=candidates,
        order=[numbers[row] for row, _ in picks],
        would_stop_after=next(stops, None),
    )


def _read_groups(
    path: Path, note: Callable[[str], None], config_dir: Path | None
) -> dict[str, dict[int, RunRow]]:
    """Return each group's timed and `oom` rows. Rows that name no group are grouped by problem."""
    table, rows = read_run_table(path, find_presets(config_dir))
    for text in table.notes:
        note(text)
    column = table.columns.index("group") if "group" in table.columns else None
    groups: dict[str, dict[int, RunRow]] = {}
    unnamed: dict[Problem, str] = {}
    for number, (cells, row) in enumerate(zip(table.rows, rows, strict=True)):
        name = "" if column is None else unicodedata.normalize("NFC", cells[column].strip())
        if not name and isinstance(row, RunRow):
            name = unnamed.setdefault(row.problem, f"problem of row {number}")
        if name:
            candidates = groups.setdefault(name, {})
            if isinstance(row, RunRow) and (row.status == "oom" or row.timed):
                candidates[number] = row

    faults = faults_of(table, rows)
    if not any(groups.values()):
        first_fault = faults[0] if faults else ""
        raise BadInput(
            f"{path} has no run to replay: none has a measured time or status=oom. {first_fault}"
        )
    if faults:
        note(f"Left out, in whole or in part: {counted(len(faults), 'row')}. {faults[0]}")
    return groups
