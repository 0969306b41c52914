"""Write the report of a stored sweep or of a plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from autotune.display.report.plan import plan_page
from autotune.display.report.sweep import sweep_page
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.request import load_request
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.planning.fewest_devices import with_the_number
from autotune.planning.largest import with_the_size
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.sweep_files import MANIFEST
from autotune.schema.trial import latest_attempts
from autotune.search.study import read_probes, read_study
from autotune.storage.folder import REPORT, STUDY
from autotune.storage.learned import stored_lessons
from autotune.storage.location import SWEEPS
from autotune.storage.lost_time import lost_device_s
from autotune.storage.manifest import RESULT, read_manifest
from autotune.storage.tuned_command import stored_tuned_command
from autotune.tuning.confirmation.finalists import Confirmation


def write_report(
    words: Sequence[str], *, command: Sequence[str] | None = None, config_dir: Path | None = None
) -> Path:
    """Write the report that these arguments ask for, and return its path.

    The words are a sweep's folder, or a plan's overrides, or nothing for the latest sweep. `out=`
    among them names the file. With the user's `command`, the report is of its plan.
    """
    out_words = [word for word in words if word.lstrip("+").startswith("out=")]
    out = parse_overrides(out_words, ()).values.get("out")
    words = [word for word in words if word not in out_words]

    if command is not None or (words and not _names_folder(words[0])):
        folder = Path()
        result = plan(load_plan_requests(words, command, config_dir), with_front=True)
        words = with_the_size(with_the_number(words, result.fewest), result.largest)
        if config_dir:
            words = [*words, "--config-dir", str(config_dir)]
        page = plan_page(result, words, command or ())
    else:
        folder = Path(words[0]) if words else _latest_sweep()
        if len(words) > 1:
            raise BadInput(
                f"A report shows {folder} as it ran, so {words[1]} cannot apply. Only out= can."
            )
        page = sweep_page(stored_result(folder, config_dir))

    path = user_path(out) if out else folder / REPORT
    if exists(path) and path.is_dir():
        path /= REPORT
    page.write(path)
    return path


def _names_folder(word: str) -> bool:
    return word != "" and exists(Path(word)) and Path(word).is_dir()


def stored_result(folder: Path, config_dir: Path | None = None) -> SweepResult:
    """Return what a sweep has found so far. Nothing is run or changed."""
    for name in (MANIFEST, STUDY):
        if not (folder / name).is_file():
            raise BadInput(f"{folder} has no {name}. Name the folder of a sweep that has run.")
    read_manifest(folder, suggestion="Name a sweep's folder.")
    request = load_request([str(folder)], config_dir=config_dir, reads_text=False)
    attempts, repeats = read_study(folder / STUDY)
    trials = latest_attempts(attempts)
    result = SweepResult(
        out=folder,
        request=request,
        trials=tuple(trials),
        stop_reason=_stop_reason(folder, len(trials)),
        verdict=Confirmation(request, trials, repeats).verdict(),
        repeats=tuple(repeats),
        retried=tuple(trial for trial in attempts if trial not in trials),
        lessons=stored_lessons(folder),
        probes=tuple(read_probes(folder / STUDY)),
        lost_device_s=lost_device_s(folder),
    )
    return replace(result, tuned=stored_tuned_command(result))


def _stop_reason(folder: Path, trial_count: int) -> StopReason:
    """Return why the sweep stopped, by its stored result.

    A sweep that was killed, or is still running, has more trials than that result lists.
    """
    try:
        stored = read_mapping(folder / RESULT)
    except BadInput:
        return "interrupted"
    listed = stored.get("trials")
    if not isinstance(listed, list) or len(listed) != trial_count:
        return "interrupted"
    reason: StopReason = stored.get("stop_reason", "interrupted")
    return reason if reason in get_args(StopReason) else "interrupted"


def _latest_sweep() -> Path:
    studies = list(SWEEPS.glob(f"*/{STUDY}"))
    if not studies:
        raise BadInput(
            f"There is no sweep in {SWEEPS}/. "
            "Name a sweep's folder, or a plan such as model=gpt2 cluster=h100."
        )
    return max(studies, key=lambda path: path.stat().st_mtime).parent
