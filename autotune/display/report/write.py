"""One HTML page, of a stored sweep or of a plan."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

from autotune.display.report.plan import plan_page
from autotune.display.report.sweep import sweep_page
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.sweep_files import MANIFEST
from autotune.schema.trial import latest_attempts
from autotune.search.study import read_study
from autotune.storage.folder import REPORT, STUDY
from autotune.storage.location import SWEEPS
from autotune.storage.manifest import RESULT, read_manifest
from autotune.tuning.confirmation.finalists import Confirmation


def report(words: Sequence[str], *, config_dir: Path | None = None) -> Path:
    """The words are a sweep's folder, or a plan's overrides, or nothing for the latest sweep. `out=` names the file."""
    outs = [word for word in words if word.lstrip("+").startswith("out=")]
    out, words = (
        parse_overrides(outs, ()).values.get("out"),
        [word for word in words if word not in outs],
    )
    folder = Path(words[0]) if words else _latest_sweep()
    if words and not (words[0] and exists(folder) and folder.is_dir()):
        planned = plan(load_requests(words, config_dir=config_dir), with_front=True)
        page, folder = (
            plan_page(
                planned, [*words, *(["--config-dir", str(config_dir)] if config_dir else [])]
            ),
            Path(),
        )
    elif words[1:]:
        raise BadInput(
            f"A report shows {folder} as it ran, so {words[1]} cannot apply. Only out= can."
        )
    else:
        page = sweep_page(stored_result(folder, config_dir))
    path = user_path(out) if out else folder / REPORT
    page.write(path := path / REPORT if exists(path) and path.is_dir() else path)
    return path


def stored_result(folder: Path, config_dir: Path | None = None) -> SweepResult:
    """What a sweep has found so far. Nothing is run or changed."""
    if missing := [name for name in (MANIFEST, STUDY) if not (folder / name).is_file()]:
        raise BadInput(f"{folder} has no {missing[0]}. Name the folder of a sweep that has run.")
    read_manifest(folder, suggestion="Name a sweep's folder.")
    request = load_request([str(folder)], config_dir=config_dir, reads_text=False)
    attempts, repeats = read_study(folder / STUDY)
    trials = latest_attempts(attempts)
    return SweepResult(
        out=folder,
        request=request,
        trials=tuple(trials),
        stop_reason=_stop_reason(folder, len(trials)),
        verdict=Confirmation(request, trials, repeats).verdict(),
        repeats=tuple(repeats),
        retried=tuple(trial for trial in attempts if trial not in trials),
    )


def _stop_reason(folder: Path, trials: int) -> StopReason:
    """A sweep that was killed, or is still running, has more trials than its result."""
    with suppress(BadInput):
        match read_mapping(folder / RESULT):
            case {"stop_reason": reason, "trials": list(listed)} if len(listed) == trials:
                return next(
                    (known for known in get_args(StopReason) if known == reason), "interrupted"
                )
    return "interrupted"


def _latest_sweep() -> Path:
    if studies := list(SWEEPS.glob(f"*/{STUDY}")):
        return max(studies, key=lambda path: path.stat().st_mtime).parent
    raise BadInput(
        f"There is no sweep in {SWEEPS}/. Name a sweep's folder, or a plan such as model=gpt2 cluster=h100."
    )
