"""Refit every fitted figure of the prior, and write it into conf/.

.venv/bin/python scripts/fit_priors.py RUN_TABLES --kernels KERNEL_TABLES

RUN_TABLES is a folder of run tables. KERNEL_TABLES has gemm.csv, attention.csv and collectives.csv.
"""

import argparse
import math
import re
from dataclasses import replace
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.schema.framework import OVERHEADS, Framework
from fitting.generic import GenericFit
from fitting.hardware import fit_devices
from fitting.overheads import TIME_OVERHEADS, TrainingSet, spread, weights
from fitting.runs import PublishedRun, profile, read_runs

FITTED = (*OVERHEADS, "time_error", "memory_error")


def write_preset(group: str, name: str, values: dict[str, float]) -> None:
    """Set these keys in a preset's file, line by line so that its comments are kept."""
    path = find_presets()[group][name].path
    text = path.read_text()
    for key, value in values.items():
        line = f"{key}: {float(f'{value:.3g}')}"
        text, replaced = re.subn(rf"^{key}: \S+", line, text, flags=re.MULTILINE)
        if not replaced:
            text += f"{line}\n"
    path.write_text(text)


def fit_profile(name: str, data: TrainingSet, generic: Framework) -> Framework:
    """Return a framework's profile, fitted to its own runs from the generic overheads."""

    def is_own(run: PublishedRun) -> bool:
        return run.framework == name

    generic_overheads = {key: getattr(generic, key) for key in TIME_OVERHEADS}
    fitted = data.fit(replace(profile(name), activation_factor=1.0, **generic_overheads), is_own)
    errors = {}
    for key, runs, errors_of in (
        ("time_error", data.timed, data.speed_errors),
        ("memory_error", data.sized, data.scaled_memory_errors),
    ):
        error = getattr(generic, key)
        weight = weights(runs, is_own)
        if weight.any():
            # The user's cluster and release are not those of the fit, so half the variance is
            # that of an unseen framework.
            error = math.hypot(spread(errors_of(fitted), weight), error) / math.sqrt(2)
        errors[key] = error
    return replace(fitted, **errors)


def fit_profiles(runs: list[PublishedRun]) -> dict[str, Framework]:
    """Return every profile by its name, with fitted overheads and errors."""
    generic = GenericFit(TrainingSet(runs, as_generic=True)).without()
    data = TrainingSet(runs, as_generic=False)
    fits = {"generic": generic}
    for name in sorted(set(find_presets()["framework"]) - {"generic", "native"}):
        fits[name] = fit_profile(name, data, generic)
    # The built-in trainer has no GPU runs. Its memory is known by tensor, and needs no factor.
    borrowed = {key: getattr(generic, key) for key in (*TIME_OVERHEADS, "time_error")}
    fits["native"] = replace(profile("native"), **borrowed)
    return fits


def listed(values: dict[str, float]) -> str:
    """Return the values on one line."""
    return ", ".join(f"{key} {value:.3g}" for key, value in values.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path)
    parser.add_argument("--kernels", type=Path)
    arguments = parser.parse_args()

    if arguments.kernels:
        for fit in fit_devices(arguments.kernels):
            print(
                f"{fit.table:<12}{fit.device:<11}{fit.rows:>5} rows, "
                f"median error {fit.median_error:5.1%}: {listed(fit.values)}"
            )
            write_preset("cluster", fit.device, fit.values)

    for name, framework in fit_profiles(read_runs(arguments.runs)).items():
        values = {key: getattr(framework, key) for key in FITTED}
        print(f"{name:<13} {listed(values)}")
        write_preset("framework", name, values)


if __name__ == "__main__":
    main()
