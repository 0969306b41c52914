"""Run the search against a run table in place of hardware."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_table import RunRow, faults_of, read_run_table
from autotune.planning.history import read_past
from autotune.planning.measurements import observations_of, prior_of
from autotune.priors.columns import Grid
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.request import SearchSettings
from autotune.schema.units import counted
from autotune.search.alternatives import build_sampler
from autotune.search.history import History
from autotune.search.residuals import Observation
from autotune.search.sampler import report
from autotune.search.surrogate import Surrogate


@dataclass(frozen=True, kw_only=True)
class Replay:
    """One group's search. Rows count from 0, over the whole table."""

    group: str
    candidates: dict[int, RunRow]
    order: list[int]
    would_stop_after: int | None  # so many trials, had it been a sweep

    @property
    def ooms(self) -> int:
        return sum(self.candidates[row].status == "oom" for row in self.order)

    def regrets(self) -> list[float]:
        """After each trial, the share of the group's best speed that is still missing."""
        speeds = {
            number: row.tokens_per_s_per_device or 0
            for number, row in self.candidates.items()
            if row.finished
        }
        best, so_far, regrets = max(speeds.values(), default=0), 0.0, []
        for number in self.order if best else ():
            so_far = max(so_far, speeds.get(number, 0))
            regrets.append(1 - so_far / best)
        return regrets

    def trials_until(self, regret: float) -> int | None:
        return next(
            (count for count, each in enumerate(self.regrets(), start=1) if each <= regret), None
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "group": self.group,
            "order": self.order,
            "candidates": len(self.candidates),
            "ooms": self.ooms,
            "regrets": self.regrets(),
            "would_stop_after": self.would_stop_after,
        }


def replay(
    path: Path,
    settings: SearchSettings,
    observer: Observer | None = None,
    config_dir: Path | None = None,
) -> list[Replay]:
    observer, replays = observer or Observer(), []
    for group, candidates in read_groups(path, observer.note, config_dir).items():
        rows = list(candidates.values())
        if not rows:
            replays.append(Replay(group=group, candidates={}, order=[], would_stop_after=None))
            continue
        prior, problem = prior_of(rows), rows[0].problem
        past = read_past(problem, settings.history, observer.note, own_table=path)
        belief = History([problem], prior.grid, past).belief(prior) if past else Surrogate(prior)
        replays.append(
            replay_group(group, candidates, belief, observations_of(rows, prior), settings)
        )
    return replays


def replay_group(
    group: str,
    candidates: dict[int, RunRow],
    belief: Surrogate,
    outcomes: Sequence[Observation],
    settings: SearchSettings,
) -> Replay:
    numbers = list(candidates)
    picks = list(islice(search(belief, outcomes.__getitem__, settings), settings.trials))
    stop = next((count for count, (_, converged) in enumerate(picks) if converged), None)
    return Replay(
        group=group,
        candidates=candidates,
        order=[numbers[row] for row, _ in picks],
        would_stop_after=stop,
    )


def search(
    belief: Surrogate, reveal: Callable[[int], Observation], settings: SearchSettings
) -> Iterator[tuple[int, bool]]:
    """Each row as it is picked, and whether a sweep would have stopped before it."""
    # Two rows may hold one recipe, so a row's number is its only parameter.
    sampler = build_sampler(
        belief, settings, Grid.of_rows([{"row": row} for row in range(len(belief.prior))])
    )
    study = optuna.create_study(sampler=sampler, direction="maximize")
    while len((situation := sampler.situation(study)).untried):
        row = sampler.choose(
            situation, situation.eligible if len(situation.eligible) else situation.untried
        )
        yield row, settings.stops_by_itself and situation.converged
        trial, outcome = sampler.ask(study, row), reveal(row)
        report(trial, peak_bytes=outcome.peak_bytes, oom=outcome.fitted is False)
        study.tell(trial, outcome.speed, TrialState.COMPLETE if outcome.speed else TrialState.FAIL)


def read_groups(
    path: Path, note: Callable[[str], None], config_dir: Path | None = None
) -> dict[str, dict[int, RunRow]]:
    """Each group's timed and `oom` rows. Rows that name no group are grouped by their problem."""
    table, rows = read_run_table(path, find_presets(config_dir))
    for text in table.notes:
        note(text)
    column = table.columns.index("group") if "group" in table.columns else None
    groups: dict[str, dict[int, RunRow]] = defaultdict(dict)
    unnamed: dict[object, str] = {}
    for number, (cells, row) in enumerate(zip(table.rows, rows, strict=True)):
        name = "" if column is None else unicodedata.normalize("NFC", cells[column].strip())
        if not name and isinstance(row, RunRow):
            name = unnamed.setdefault(row.problem, f"problem of row {number}")
        if name:
            candidates = groups[name]
            if isinstance(row, RunRow) and (row.status == "oom" or row.timed):
                candidates[number] = row
    faults = faults_of(table, rows)
    if not any(groups.values()):
        raise BadInput(
            f"{path} has no run to replay: none has a measured time or status=oom. {''.join(faults[:1])}"
        )
    if faults:
        note(f"Left out, in whole or in part: {counted(len(faults), 'row')}. {faults[0]}")
    return groups
