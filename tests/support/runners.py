"""The base of runners that make up their outcomes."""

from autotune.tuning.runners.protocol import Runner, StartupTimes


class OneTrialRunner(Runner):
    """This is a minimal runner, which holds one trial at a time. A subclass adds `updates`."""

    fidelity = "full"
    startup = StartupTimes(expected_s=20, expected_on_a_cpu_s=20, allowed_s=100)
    running = None

    @classmethod
    def for_sweep(cls, request, candidates):
        return cls()

    def start(self, context):
        self.running = None

    @property
    def has_idle_workers(self):
        return self.running is None

    def submit(self, submission):
        self.running = submission
