"""Record what a sweep's trials depend on, so that a resume can tell whether they still hold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.inputs.source_files import digest_of, source_files
from autotune.inputs.suffixes import CODE_SUFFIXES
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import SIMPLEST, Recipe
from autotune.schema.request import Request
from autotune.schema.trial import Trial
from autotune.storage.conditions import SECTIONS, Conditions, conditions_of, relevant_conditions
from autotune.storage.location import join_briefly
from autotune.storage.manifest import changed_files, read_manifest, write_manifest


class Provenance:
    """This records a running sweep's conditions and the digests of the user's files.

    It takes both as they are when it is created, which must be before the first new trial.
    """

    def __init__(self, folder: Path, request: Request, stored_trials: Sequence[Trial]) -> None:
        self._folder = folder
        self._request = request
        self._manifest = read_manifest(folder, suggestion="Choose another out=.")
        self._conditions = conditions_of(request)
        self._earlier_outputs = self._manifest.outputs
        paths = [str(path) for path in source_files(request)]
        found = {path: digest_of(Path(path)) for path in paths if path not in self._earlier_outputs}
        self._files = found | self._manifest.files
        self._modified_ns = {
            path: _modified_ns(path) for path in self._files if not path.endswith(CODE_SUFFIXES)
        }
        self._run_count = 0
        self._rewrites = Counter[str]()
        # Whatever the stored trials did not record, or did not have yet, is watched from here on.
        for trial in stored_trials:
            self._update_manifest(trial.recipe, trial.outcome)

    def record(self, recipe: Recipe, outcome: Outcome) -> None:
        """Record a run's conditions. Call this first, so that no stored trial lacks them."""
        self._count_rewrites()
        self._update_manifest(recipe, outcome)

    def record_ahead(self) -> None:
        """Record what every run depends on, before one begins that may outlive this driver."""
        self._update_manifest(SIMPLEST, Outcome(status="failed"))

    def take_conditions(self, elsewhere: Conditions) -> None:
        """Record the environment and the versions of an earlier command, and not this one's."""
        for key, value in elsewhere.items():
            if key in self._conditions and not key.startswith(SECTIONS):
                self._conditions[key] = value

    def notice_rewrites(self, started_at_s: float, ended_at_s: float) -> None:
        """Put down to the next recorded run, which is already over, the files written in it."""
        for path, modified_ns in self._modified_ns.items():
            if modified_ns and started_at_s <= modified_ns / 1e9 <= ended_at_s:
                self._modified_ns[path] = None

    def cautions(self) -> Iterator[str]:
        """Yield what the user should know of their files, once the trials are over."""
        if changes := changed_files(self._manifest):
            yield (
                f"While the sweep ran, {join_briefly(changes)}. "
                "Its trials may not compare, and a resume starts afresh."
            )
        if self._new_outputs:
            yield (
                f"The command rewrites {join_briefly(self._new_outputs)}, "
                "so an edit there will not be noticed on resume."
            )
        if self._request.trainer.capabilities.runs_own_command and not self._files:
            yield (
                "No file of trainer.command was found here. "
                "After an edit to your script, choose another out=."
            )

    @property
    def _new_outputs(self) -> list[str]:
        """The files that the command rewrites in most of its runs, such as a file of metrics."""
        return [path for path, rewrites in self._rewrites.items() if 2 * rewrites > self._run_count]

    def _update_manifest(self, recipe: Recipe, outcome: Outcome) -> None:
        outputs = [*self._earlier_outputs, *self._new_outputs]
        inputs = {path: digest for path, digest in self._files.items() if path not in outputs}
        conditions = relevant_conditions(self._conditions, self._request, recipe, outcome)
        conditions |= self._manifest.conditions or {}  # a recorded value stays
        manifest = replace(self._manifest, conditions=conditions, files=inputs, outputs=outputs)
        if manifest != self._manifest:
            write_manifest(self._folder, manifest)
            self._manifest = manifest

    def _count_rewrites(self) -> None:
        self._run_count += 1
        for path, before_ns in self._modified_ns.items():
            self._modified_ns[path] = _modified_ns(path)
            if self._modified_ns[path] not in (before_ns, None):
                self._rewrites[path] += 1


def _modified_ns(path: str) -> int | None:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return None
