"""Show a calibration and a dry run in a notebook.

Their modules are slow to import, so this one is loaded only when either is shown.
"""

from dataclasses import asdict

from autotune.schema.tabular import Row, rows_of, summary_of
from autotune.schema.units import counted
from autotune.tuning.calibrate import Calibrated
from autotune.tuning.dry_run import DryRun


@rows_of.register
def _calibration_rows(result: Calibrated) -> list[Row]:
    return [asdict(comparison) for comparison in result.comparisons]


@summary_of.register
def _calibration_summary(result: Calibrated) -> str:
    faults = [f"slow: {part}" for part in result.slow]
    if result.failed:
        faults.append(f"{counted(len(result.failed), 'case')} could not be timed")
    return "; ".join([f"Measured on {result.device_name}, and written to {result.out}", *faults])


@rows_of.register
def _first_trial_rows(result: DryRun) -> list[Row]:
    rows = []
    for entry in result.to_json()["first"]:
        recipe = entry.pop("recipe")
        rows.append(entry | {f"recipe.{name}": value for name, value in recipe.items()})
    return rows


@summary_of.register
def _dry_run_summary(result: DryRun) -> str:
    trials, recipes = counted(result.trials, "trial"), counted(result.recipes, "recipe")
    return f"A sweep would run up to {trials} among {recipes}"
