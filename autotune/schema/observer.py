"""How a use case tells its caller what is happening."""

from autotune.schema.outcome import Outcome, Prediction
from autotune.schema.run import Run, Step


class Observer:
    """Ignores everything. Override what you want to hear of."""

    def note(self, message: str) -> None:
        """Something that was changed or left out, or that went wrong without stopping the work."""

    def status(self, message: str) -> None:
        """What is being done now."""

    def trial_started(
        self, number: int, label: str, run: Run, prediction: Prediction | None
    ) -> None:
        """A finalist's repeat has its trial's number, and no prediction."""

    def step_finished(self, number: int, step: Step) -> None: ...

    def trial_finished(self, number: int, outcome: Outcome) -> None: ...
