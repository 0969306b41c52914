"""The generic profile, and how it does on a framework that it has not seen."""

from dataclasses import replace

import numpy as np

from autotune.schema.framework import OVERHEADS, Framework
from fitting.overheads import Evidence, spread, weights
from fitting.runs import profile


class GenericFit:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        # Start from the physics alone, and not from the last fit, which has seen everything.
        self._start = replace(
            profile("generic"), **{name: getattr(Framework, name) for name in OVERHEADS}
        )
        self._fits: dict[frozenset[str], Framework] = {}
        self.frameworks = sorted({run.framework for run in evidence.timed})

    def without(self, *left_out: str) -> Framework:
        """Its errors are those on each remaining framework, when that is left out as well."""
        evidence, fitted = self._evidence, self._overheads_without(*left_out)
        errors = {}
        for name, runs, errors_of in (
            ("time_error", evidence.timed, evidence.speed_errors),
            ("memory_error", evidence.sized, evidence.scaled_memory_errors),
        ):
            unseen = np.zeros(len(runs))
            for other in {run.framework for run in runs} - set(left_out):
                its = np.array([run.framework == other for run in runs])
                unseen[its] = errors_of(self._overheads_without(other, *left_out))[its]
            if (weight := weights(runs, lambda run: run.framework not in left_out)).any():
                errors[name] = spread(unseen, weight)
        return replace(fitted, **errors)

    def _overheads_without(self, *left_out: str) -> Framework:
        key = frozenset(left_out)
        if key not in self._fits:
            self._fits[key] = self._evidence.fit(self._start, lambda run: run.framework not in key)
        return self._fits[key]
