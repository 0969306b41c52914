"""What a trial costs in device time, and what a gain in speed is worth in it."""

from dataclasses import dataclass

from autotune.priors.columns import Column

# A job is assumed to last at least as long as this many trials. A shorter one is mostly a test.
SHORTEST_JOB_IN_TRIALS = 600


@dataclass(frozen=True, kw_only=True)
class TrialCost:
    """A trial holds all the devices while it starts up, and then for its steps."""

    startup_s: float
    """The seconds that a trial takes beside its steps."""
    steps: int
    """The steps of a trial that runs to its end."""
    tokens_per_step_per_device: float
    """With it, a speed gives the time of a step."""
    job_steps: float | None = None
    """The steps of the whole training, if they are known."""
    oom_steps: int = 1
    """The steps that a trial takes before it runs out of memory."""

    @classmethod
    def assumed(cls, typical_speed: float) -> "TrialCost":
        """Return the cost of trials that take as long to start as for their ten steps."""
        return cls(startup_s=10, steps=10, tokens_per_step_per_device=typical_speed)

    def step_s(self, speed: Column) -> Column:
        """Return the time of one step at this speed."""
        return self.tokens_per_step_per_device / speed

    def finished_s(self, speed: Column) -> Column:
        """Return the time of a trial that runs all its steps."""
        return self.startup_s + self.steps * self.step_s(speed)

    def oom_s(self, speed: Column) -> Column:
        """Return the time of a trial that runs out of memory."""
        return self.startup_s + self.oom_steps * self.step_s(speed)

    def expected_s(self, speed: Column, fit_probability: Column) -> Column:
        """Return the mean time of a trial that may run out of memory."""
        return fit_probability * self.finished_s(speed) + (1 - fit_probability) * self.oom_s(speed)

    def job_s(self, speed: float) -> float:
        """Return the time of the whole training at this speed, of which a gain saves its share."""
        stated_s = (self.job_steps or 0) * self.step_s(speed)
        return float(max(stated_s, SHORTEST_JOB_IN_TRIALS * self.finished_s(speed)))
