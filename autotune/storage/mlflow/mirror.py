"""Mirror a sweep into MLflow, without ever stopping it.

The study is the record. The mirror may fail at any time, and fills in what is missing when it
next can.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial
from autotune.storage.folder import Folder
from autotune.storage.mlflow.sweep_runs import SweepRuns
from autotune.storage.mlflow.tracking import Tracking, without_credentials

MAX_REASON_LENGTH = 300


class Mirror:
    """This copies a sweep to MLflow. It passes its first failure to `warn`, and raises none."""

    def __init__(self, request: Request, folder: Folder, warn: Callable[[str], None]) -> None:
        self._request = request
        self._folder = folder
        self._warn = warn
        self._tracking = Tracking.from_environment()
        self._runs: SweepRuns | None = None
        self.failed = False

    def log_trials(self, trials: Sequence[Trial]) -> None:
        """Log the trials that are missing. After a failure, nothing is tried until the result."""
        if not self.failed:
            with self._tolerating_failure():
                self._open().log_trials(trials)

    def log_result(self, result: SweepResult) -> None:
        """Log the result, with any trial that is still missing."""
        if self.failed and result.stop_reason == "interrupted":
            return  # a server that never answers must not delay a stop
        with self._tolerating_failure():
            runs = self._open()
            runs.log_trials([*result.retried, *result.trials])
            runs.log_result(result)
            self.failed = False

    def _open(self) -> SweepRuns:
        if self._runs is None:
            self._runs = SweepRuns(self._tracking, self._request, self._folder)
        return self._runs

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the store, its driver or the network raises
            if not self.failed:
                self._warn_of(error)
            self.failed = True
            self._runs = None

    def _warn_of(self, error: Exception) -> None:
        reason = without_credentials(f"at {self._tracking.uri} failed: {_first_cause(error)}")
        one_line = " ".join(reason.split())
        self._warn(
            f"MLflow {one_line[:MAX_REASON_LENGTH]}\n"
            "The sweep goes on. The same command again fills in the missing runs."
        )


def _first_cause(error: BaseException) -> BaseException:
    """Return the innermost error, since MLflow wraps "timed out" in hundreds of characters."""
    if error.__cause__:
        return _first_cause(error.__cause__)
    if error.__context__ and not error.__suppress_context__:
        return _first_cause(error.__context__)
    return error
