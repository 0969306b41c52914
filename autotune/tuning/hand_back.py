"""Hand the winner back as the user's own command: its edits, a launch script and the copies."""

import shlex
from pathlib import Path

from autotune.frameworks.launch import LAUNCH
from autotune.inputs.commands.draft import HOOK_ARGUMENTS, Draft
from autotune.planning.command_suggestions import lossy_suggestions
from autotune.planning.training_time import training_time_s
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.result import SweepResult
from autotune.schema.sweep_files import HOOK, TUNED
from autotune.schema.trial import figures_of
from autotune.schema.tuned import Suggestion, TunedCommand
from autotune.search.candidates import Candidates
from autotune.storage.exports import write_export
from autotune.tuning.runners.attached.trial_command import draft_for, stack_of
from autotune.tuning.runners.hook.files import ARGUMENTS_VARIABLE


def hand_back(
    result: SweepResult, candidates: Candidates, observer: Observer
) -> TunedCommand | None:
    """Write `tuned/` in the sweep's folder. Return None if there is no command or no winner."""
    request, best = result.request, result.best
    if best is None or not request.trainer.capabilities.edits_command:
        return None
    folder = result.out / TUNED
    try:
        draft = draft_for(request, stack_of(request), best.recipe, folder)
        script = _launch_script(draft, (result.out / HOOK).absolute())
        document = {"edits": [edit.to_json() for edit in draft.edits]}
        write_export(folder, draft.files | {LAUNCH: script}, document)
    except BadInput as error:
        observer.note(f"The tuned command was not written. {error}")
        return None

    suggestions: tuple[Suggestion, ...] = ()
    if request.setup:
        peak_bytes = figures_of(best).peak_bytes
        suggestions = lossy_suggestions(
            request.problem, request.setup, candidates.recipes, best.recipe, peak_bytes
        )
    return TunedCommand(
        words=draft.command.words,
        edits=tuple(draft.edits),
        launch_script=folder / LAUNCH,
        training_s=(
            training_time_s(result.request, result.baseline),
            training_time_s(result.request, best),
        ),
        suggestions=suggestions,
    )


def _launch_script(draft: Draft, hook: Path) -> str:
    command = draft.command
    lines = [
        "#!/usr/bin/env bash",
        "# Your command with the fastest settings that were found. Written by autotune.",
        "set -euo pipefail",
        f"cd {shlex.quote(str(Path.cwd()))}",
    ]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in command.environment.items()]
    if draft.in_code:
        lines += [
            "# These arguments are written in your code, so a hook sets them as the script starts.",
            "# Once you have changed them there, your own command does the same without it.",
            f"export {ARGUMENTS_VARIABLE}={shlex.quote(str(draft.folder / HOOK_ARGUMENTS))}",
            f'export PYTHONPATH={shlex.quote(str(hook))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        ]
    words = command.words[len(command.variables) :]
    return "\n".join([*lines, f'exec {shlex.join(words)} "$@"', ""])
