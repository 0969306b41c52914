"""An observer is how a command reports its progress to its caller."""

from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.run import Run, Step


class Observer:
    """This base class ignores everything. Override the methods for the events that you want."""

    def note(self, message: str) -> None:
        """Receive a note on something that was changed, was left out or went wrong harmlessly."""

    def status(self, message: str) -> None:
        """Receive a short description of the work in progress."""

    def trial_started(
        self, number: int, label: str, run: Run, prediction: Prediction | None
    ) -> None:
        """Receive the start of a run. A repeat has its trial's number, and no prediction."""

    def job_changed(self, number: int | None, message: str) -> None:
        """Receive news of a trial's job: that it waits in a queue and why, or that it runs.

        A command's first run and the quality gate's runs have no number.
        """

    def step_finished(self, number: int, step: Step) -> None:
        """Receive one step of the trial with this number."""

    def trial_finished(self, number: int, outcome: Outcome) -> None:
        """Receive the outcome of the trial with this number."""
