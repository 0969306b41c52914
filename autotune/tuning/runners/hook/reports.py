"""Follow the reports of a run's ranks, and add up each step over the ranks."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from autotune.schema.reports import EndReport, Setup, StepReport
from autotune.tuning.runners.hook.files import REPORTS

_SETUP, _STEP, _END = TypeAdapter(Setup), TypeAdapter(StepReport), TypeAdapter(EndReport)


@dataclass
class _RankReport:
    read_bytes: int = 0
    setup: Setup | None = None
    steps: list[StepReport] = field(default_factory=list)
    end: EndReport | None = None


class RunReports:
    """These are the reports in one run's folder, as far as `read` has found them."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / REPORTS
        self._ranks: dict[int, _RankReport] = {}

    def read(self) -> None:
        """Take in whatever the ranks have written since the last call."""
        for path in self._folder.glob("rank-*.jsonl"):
            rank = self._ranks.setdefault(int(path.stem.removeprefix("rank-")), _RankReport())
            with path.open("rb") as file:
                file.seek(rank.read_bytes)
                lines = [line for line in file if line.endswith(b"\n")]
            for line in lines:
                rank.read_bytes += len(line)
                _take(rank, line)

    def has_hook(self, pid: int) -> bool:
        """Return whether the process of this id has loaded the hook."""
        return (self._folder / f"{pid}.pid").exists()

    @property
    def setups(self) -> dict[int, Setup]:
        """The latest set-up of each rank that has reported one."""
        return {number: rank.setup for number, rank in sorted(self._ranks.items()) if rank.setup}

    @property
    def setup(self) -> Setup | None:
        """The set-up of the first rank that has reported one."""
        return next(iter(self.setups.values()), None)

    @property
    def silent_ranks(self) -> list[int]:
        """The ranks that have reported nothing, though another has taken a step."""
        if self.setup is None or not any(rank.steps for rank in self._ranks.values()):
            return []
        return [number for number in range(self.setup.ranks or 1) if number not in self._ranks]

    @property
    def steps(self) -> list[StepReport]:
        """The steps that every rank has finished."""
        setup = self.setup
        if setup is None or len(self._ranks) < (setup.ranks or 1):
            return []
        # The ranks of one tensor-parallel or context-parallel group are given the same rows.
        copies = setup.settings.tp * setup.settings.cp if setup.settings else 1
        by_step = zip(*(rank.steps for rank in self._ranks.values()), strict=False)
        return [_together(of_ranks, copies) for of_ranks in by_step]

    @property
    def error(self) -> str:
        """Why the hook cannot watch the command, if a rank has said so."""
        return next((rank.end.error for rank in self._ranks.values() if rank.end), "")

    @property
    def end(self) -> EndReport | None:
        """The end of the run with its highest peak, once every rank has reached it."""
        ends = [rank.end for rank in self._ranks.values() if rank.end]
        if self.setup is None or len(ends) < (self.setup.ranks or 1):
            return None
        caveat = next((end.memory_caveat for end in ends if end.memory_caveat), "")
        return EndReport(peak_bytes=max(end.peak_bytes for end in ends), memory_caveat=caveat)


def _take(rank: _RankReport, line: bytes) -> None:
    event = json.loads(line)
    match event["event"]:
        case "setup":
            rank.setup = _SETUP.validate_python(event)
        case "step":
            rank.steps.append(_STEP.validate_python(event))
        case "end":
            rank.end = _END.validate_python(event)


def _together(of_ranks: Sequence[StepReport], copies: int) -> StepReport:
    def total(name: str) -> int:
        return int(sum(getattr(step, name) for step in of_ranks) // copies)

    losses = [step.loss for step in of_ranks if step.loss is not None]
    return StepReport(
        time_s=max(step.time_s for step in of_ranks),
        wait_s=max(step.wait_s for step in of_ranks),
        peak_bytes=max(step.peak_bytes for step in of_ranks),
        gpus_used=max(step.gpus_used for step in of_ranks),
        examples=total("examples"),
        tokens=total("tokens"),
        padded=total("padded"),
        targets=total("targets"),
        checksum=total("checksum"),
        loss=statistics.mean(losses) if losses else None,
        token_loss=_token_loss(of_ranks),
    )


def _token_loss(of_ranks: Sequence[StepReport]) -> float | None:
    known = [(step.token_loss, step.targets) for step in of_ranks if step.token_loss is not None]
    if not known:
        return None
    return sum(loss * targets for loss, targets in known) / sum(targets for _, targets in known)
