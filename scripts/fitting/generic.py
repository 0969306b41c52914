"""Fit the generic profile, and find how it does on a framework that it has not seen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from autotune.priors.columns import Column
from autotune.schema.framework import OVERHEADS, Framework
from fitting.overheads import TrainingSet, spread, weights
from fitting.runs import PublishedRun, profile


class GenericFit:
    """The generic profile, fitted to all the frameworks but any that are left out."""

    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        # Start from the physics alone, and not from the last fit, which has seen everything.
        neutral = {name: getattr(Framework, name) for name in OVERHEADS}
        self._start = replace(profile("generic"), **neutral)
        self._fits: dict[frozenset[str], Framework] = {}
        self.frameworks = sorted({run.framework for run in training_set.timed})

    def without(self, *left_out: str) -> Framework:
        """Return the profile as it is fitted without these frameworks.

        Its errors are those on each remaining framework, when that is left out as well.
        """
        data = self._training_set
        errors = {}
        for name, runs, errors_of in (
            ("time_error", data.timed, data.speed_errors),
            ("memory_error", data.sized, data.scaled_memory_errors),
        ):
            weight = weights(runs, lambda run: run.framework not in left_out)
            if weight.any():
                errors[name] = spread(self._unseen_errors(runs, errors_of, left_out), weight)
        return replace(self._overheads_without(*left_out), **errors)

    def _unseen_errors(
        self,
        runs: Sequence[PublishedRun],
        errors_of: Callable[[Framework], Column],
        left_out: tuple[str, ...],
    ) -> Column:
        errors = np.zeros(len(runs))
        for framework in {run.framework for run in runs} - set(left_out):
            its_runs = np.array([run.framework == framework for run in runs])
            errors[its_runs] = errors_of(self._overheads_without(framework, *left_out))[its_runs]
        return errors

    def _overheads_without(self, *left_out: str) -> Framework:
        key = frozenset(left_out)
        if key not in self._fits:
            fitted = self._training_set.fit(self._start, lambda run: run.framework not in key)
            self._fits[key] = fitted
        return self._fits[key]
