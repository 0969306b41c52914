"""The Trainer's only record of a step's time is its tqdm bar, whose rate is smoothed."""

import re
from dataclasses import dataclass, field

from autotune.frameworks.log_format import LogReading, numbers_in

# A bar with another label or unit loads shards or maps a dataset. ms-swift's label is Train.
BAR = re.compile(
    r"\s*(?:Train\w*: +)?\d+%\|[^|]*\| *(?P<done>\d{1,15})/(?P<total>\d{1,15}) \[[\d:]+<[^,]*, *"
    r"(?:\?|(?P<rate>\d+\.\d+))(?P<unit>s/it|it/s)[],]"
)
TRAINING_LINE, EVALUATION_LINE = "{'loss':", "{'eval_"
FIGURE = re.compile(r"'(loss|grad_norm)': '?([^,'}]+)")
MARKERS = ("s/it", "it/s", TRAINING_LINE, EVALUATION_LINE)
SMOOTHING = 0.3
"""The weight of the newest update in tqdm's moving averages, of the time and of the steps."""


@dataclass
class _Bar:
    """One bar's steps, with tqdm's two averages as they were before its correction for bias."""

    total: int
    done: int = 0
    average_s: float = 0.0
    average_steps: float = 0.0
    steps: list[LogReading] = field(default_factory=list)

    def advance(self, done: int, smoothed_s: float, most_steps: int) -> None:
        """Add the steps up to `done`, with the time that moves the average to `smoothed_s`."""
        new_steps = done - self.done
        kept_s = (1 - SMOOTHING) * self.average_s
        self.average_steps = SMOOTHING * new_steps + (1 - SMOOTHING) * self.average_steps
        self.average_s = smoothed_s * self.average_steps
        step_s = (self.average_s - kept_s) / SMOOTHING / new_steps
        if not self.steps:  # after a resume, the first update also counts the checkpoint's steps
            step_s, new_steps = step_s * new_steps, 1
        if step_s <= 0:  # the rate was rounded too coarsely, or is not smoothed in this way
            step_s = smoothed_s
        for number in range(done - new_steps, done)[: most_steps - len(self.steps)]:
            self.steps.append({"step": number + 1, "step_time_s": step_s})
        self.done = done


class TrainingBar:
    """This finds the training's bar among those of a log, and the time of each of its steps.

    An evaluation's bar looks the same. But the Trainer prints a loss between two drawings of the
    training's bar, so no step is given before the first such line.
    """

    def __init__(self, most_steps: int) -> None:
        self._most_steps = most_steps
        self._bars_by_total: dict[int, _Bar] = {}
        self._last_drawn: _Bar | None = None
        self._before_loss: _Bar | None = None
        self._training: _Bar | None = None
        self._is_evaluating = False

    @property
    def steps(self) -> list[LogReading]:
        """The training's steps so far."""
        return self._training.steps if self._training else []

    def may_match(self, text: str) -> bool:
        """Return whether the text is worth searching."""
        return any(marker in text for marker in MARKERS)

    def read(self, line: str) -> None:
        """Read a line, which may have a bar and then what the Trainer logged."""
        if drawing := BAR.match(line):
            self._read_bar(drawing)
        if EVALUATION_LINE in line:
            self._is_evaluating = False
        elif TRAINING_LINE in line:
            self._before_loss = bar = self._training or self._last_drawn
            if bar and bar.steps and bar.steps[-1]["step"] == bar.done:
                bar.steps[-1] |= numbers_in(dict(FIGURE.findall(line)))

    def _read_bar(self, drawing: re.Match[str]) -> None:
        done, total = int(drawing["done"]), int(drawing["total"])
        if self._training and total != self._training.total:
            return
        bar = self._bars_by_total.get(total)
        is_over = bar is not None and bar is not self._training and done < bar.done == total
        if bar is None or is_over:
            bar = self._bars_by_total[total] = _Bar(total)
        elif done == 0 and bar.done:  # an evaluation has as many batches as the training has steps
            self._is_evaluating = True
        if bar is self._before_loss:
            self._training = bar
        self._last_drawn, self._before_loss = bar, None

        rate = float(drawing["rate"] or 0)
        if rate and done > bar.done and not self._is_evaluating:
            bar.advance(done, rate if drawing["unit"] == "s/it" else 1 / rate, self._most_steps)
