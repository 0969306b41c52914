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
from fitting.overheads import TIME_OVERHEADS, Evidence, spread, weights
from fitting.runs import profile, read_runs

FITTED = (*OVERHEADS, "time_error", "memory_error")


def write(group: str, name: str, values: dict[str, float]) -> None:
    """Line by line, to keep the file's comments."""
    path = find_presets()[group][name].path
    text = path.read_text()
    for key, value in values.items():
        line = f"{key}: {float(f'{value:.3g}')}"
        text, replaced = re.subn(rf"^{key}: \S+", line, text, flags=re.MULTILINE)
        text += "" if replaced else f"{line}\n"
    path.write_text(text)


def fit_profile(name: str, evidence: Evidence, generic: Framework) -> Framework:
    start = replace(
        profile(name),
        activation_factor=1.0,
        **{key: getattr(generic, key) for key in TIME_OVERHEADS},
    )
    fitted = evidence.fit(start, lambda run: run.framework == name)
    errors = {}
    for key, runs, errors_of in (
        ("time_error", evidence.timed, evidence.speed_errors),
        ("memory_error", evidence.sized, evidence.scaled_memory_errors),
    ):
        weight, unseen = weights(runs, lambda run: run.framework == name), getattr(generic, key)
        # The user's cluster and release are not those of the fit, so half the variance is that of an unseen framework.
        errors[key] = (
            math.hypot(spread(errors_of(fitted), weight), unseen) / math.sqrt(2)
            if weight.any()
            else unseen
        )
    return replace(fitted, **errors)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path)
    parser.add_argument("--kernels", type=Path)
    arguments = parser.parse_args()

    if arguments.kernels:
        for table, device, values, error, rows in list(fit_devices(arguments.kernels)):
            shown = ", ".join(f"{key} {value:.3g}" for key, value in values.items())
            print(f"{table:<12}{device:<11}{rows:>5} rows, median error {error:5.1%}: {shown}")
            write("cluster", device, values)

    runs = read_runs(arguments.runs)
    generic, evidence = (
        GenericFit(Evidence(runs, as_generic=True)).without(),
        Evidence(runs, as_generic=False),
    )
    names = set(find_presets()["framework"]) - {"generic", "native"}
    fits = {"generic": generic} | {
        name: fit_profile(name, evidence, generic) for name in sorted(names)
    }
    # The native trainer has no GPU runs. Its memory is modelled on its own tensors, and needs no factor.
    fits["native"] = replace(
        profile("native"), **{key: getattr(generic, key) for key in (*TIME_OVERHEADS, "time_error")}
    )
    for name, framework in fits.items():
        values = {key: getattr(framework, key) for key in FITTED}
        print(f"{name:<13}", ", ".join(f"{key} {value:.3g}" for key, value in values.items()))
        write("framework", name, values)


if __name__ == "__main__":
    main()
