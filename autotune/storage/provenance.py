"""Records what a running sweep's trials rest on, so that a later resume can tell whether they still hold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.inputs.source_files import CODE_SUFFIXES, digest_of, source_files
from autotune.schema.outcome import Outcome, Trial
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.storage.conditions import conditions_of, rested_on
from autotune.storage.location import listed
from autotune.storage.manifest import changed_files, read_manifest, write_manifest


class Provenance:
    def __init__(self, folder: Path, request: Request, stored_trials: Sequence[Trial]) -> None:
        """Take the conditions and the user's files as they are before this run's first trial."""
        self._folder, self._request = folder, request
        self._manifest = read_manifest(folder, way_out="Choose another out=.")
        self._conditions = conditions_of(request)
        self._earlier_outputs = self._manifest.outputs
        paths = (str(path) for path in source_files(request))
        found = {path: digest_of(Path(path)) for path in paths if path not in self._earlier_outputs}
        self._files = found | self._manifest.files
        self._modified_ns = {
            path: _modified_ns(path) for path in self._files if not path.endswith(CODE_SUFFIXES)
        }
        self._runs, self._rewrites = 0, Counter[str]()
        # What was not recorded with them, or was not there yet, is watched from now on.
        for trial in stored_trials:
            self._add(trial.recipe, trial.outcome)

    def record(self, recipe: Recipe, outcome: Outcome) -> None:
        """Call this before a run's outcome is stored, so that no stored trial lacks its conditions."""
        self._count_rewrites()
        self._add(recipe, outcome)

    def cautions(self) -> Iterator[str]:
        """Yield what the user should know of their files, once the trials are over."""
        if changes := changed_files(self._manifest):
            yield f"While the sweep ran, {listed(changes)}. Its trials may not compare, and a resume starts afresh."
        if outputs := self._new_outputs:
            yield f"The command rewrites {listed(outputs)}, so an edit there will not be noticed on resume."
        if self._request.trainer.is_command and not self._files:
            yield "No file of trainer.command was found here. After an edit to your script, choose another out=."

    @property
    def _new_outputs(self) -> list[str]:
        """What the command rewrites in most of its runs, such as a file of metrics."""
        return [path for path, rewrites in self._rewrites.items() if 2 * rewrites > self._runs]

    def _add(self, recipe: Recipe, outcome: Outcome) -> None:
        outputs = [*self._earlier_outputs, *self._new_outputs]
        inputs = {path: digest for path, digest in self._files.items() if path not in outputs}
        conditions = rested_on(self._conditions, self._request, recipe, outcome) | (
            self._manifest.conditions or {}
        )
        manifest = replace(self._manifest, conditions=conditions, files=inputs, outputs=outputs)
        if manifest != self._manifest:
            write_manifest(self._folder, manifest)
            self._manifest = manifest

    def _count_rewrites(self) -> None:
        self._runs += 1
        for path, before_ns in self._modified_ns.items():
            self._modified_ns[path] = _modified_ns(path)
            if self._modified_ns[path] not in (before_ns, None):
                self._rewrites[path] += 1


def _modified_ns(path: str) -> int | None:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return None
