"""Refit every fitted figure of the prior, and write it into conf/ and the prior's evidence.

    .venv/bin/python scripts/fit_priors.py RUN_TABLES --kernels KERNEL_TABLES

KERNEL_TABLES is a folder with gemm.csv, attention.csv and collectives.csv.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import yaml
from benchmark_common import new_parser

from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping
from autotune.priors.evidence import EVIDENCE_FILE, Evidence
from autotune.schema.cluster import Cluster
from fitting.hardware import fit_devices
from fitting.prior_fit import PriorFit, PriorFitter
from fitting.runs import add_table_arguments, read_runs, split_aside

HEADING = "# Written by scripts/fit_priors.py."


def rounded(value: float) -> float:
    """Return a figure to three digits."""
    return float(f"{value:.3g}")


def set_keys(path: Path, values: Mapping[str, float]) -> None:
    """Set these keys in a preset's file, line by line so that its comments are kept."""
    text = path.read_text()
    for key, value in values.items():
        line = f"{key}: {rounded(value)}"
        text, replaced = re.subn(rf"^{key}: \S+", line, text, flags=re.MULTILINE)
        if not replaced:
            text = text.replace(f"\n{HEADING}", f"{line}\n\n{HEADING}")
    path.write_text(text)


def write_fitted_lines(path: Path, values: Mapping[str, float]) -> None:
    """Replace the end of a preset's file, from its heading on, with these keys."""
    stated = path.read_text().partition(HEADING)[0].rstrip()
    lines = [f"{key}: {rounded(value)}" for key, value in values.items()]
    path.write_text("\n".join([stated, "", HEADING, *lines, ""]))


def write_profiles(fit: PriorFit) -> None:
    """Write each profile that has fitted lines. The others inherit them."""
    presets = find_presets()
    for name, preset in presets["framework"].items():
        framework = named_framework(name, presets)
        if framework and HEADING in preset.path.read_text():
            values = fit.of_profile(framework)
            print(f"{name:<16} {listed(values)}")
            write_fitted_lines(preset.path, values)


def write_devices(fit: PriorFit) -> None:
    """Write each accelerator's shares. A cloud instance takes those of its device."""
    presets = find_presets()
    for name, preset in presets["cluster"].items():
        if read_mapping(preset.path).get("platform", "cpu") != "cpu":
            cluster, _ = build_cluster({"device": name}, presets, here=False)
            write_fitted_lines(preset.path, shares_that_apply(cluster, fit.of_device(cluster)))


def shares_that_apply(cluster: Cluster, shares: Mapping[str, float]) -> dict[str, float]:
    """Return the shares without those of formats and links that the device lacks."""
    applies = {
        "sustained_low_precision_share": cluster.fp8_tflops is not None,
        "pcie_share": cluster.topology == "pcie",
    }
    return {name: share for name, share in shares.items() if applies.get(name, True)}


def write_evidence(evidence: Evidence) -> None:
    """Write the sizes of the errors, and what the runs cover."""
    errors = {name: rounded(size) for name, size in asdict(evidence).items() if name != "seen"}
    print(listed(errors))
    document = yaml.safe_dump(errors | {"seen": sorted(evidence.seen)}, sort_keys=False)
    EVIDENCE_FILE.write_text(f"{HEADING} evidence.py says what each key means.\n{document}")


def listed(values: Mapping[str, float]) -> str:
    """Return the values on one line."""
    return ", ".join(f"{key} {value:.3g}" for key, value in values.items())


def main() -> None:
    parser = new_parser(__doc__)
    add_table_arguments(parser)
    parser.add_argument("--kernels", type=Path)
    arguments = parser.parse_args()

    if arguments.kernels:
        for fit in fit_devices(arguments.kernels):
            print(
                f"{fit.table:<12}{fit.device:<11}{fit.rows:>5} rows, "
                f"median error {fit.median_error:5.1%}: {listed(fit.values)}"
            )
            set_keys(find_presets()["cluster"][fit.device].path, fit.values)

    runs, _ = split_aside(read_runs(arguments.runs), arguments.aside)
    prior_fit = PriorFitter(runs).without()
    write_profiles(prior_fit)
    write_devices(prior_fit)
    write_evidence(prior_fit.evidence)


if __name__ == "__main__":
    main()
