"""`ask` writes the next trial's folder and returns its command. It runs nothing."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from autotune.frameworks.vocabulary import trial_in_words
from autotune.schema.errors import BadInput
from autotune.schema.handouts import Asked
from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.sweep_files import MANIFEST, RUN_TABLE
from autotune.schema.template import Template
from autotune.search.candidates import Candidate
from autotune.storage.command_folder import why_stale
from autotune.storage.conditions import conditions_of
from autotune.storage.folder import ANOTHER_OUT, folder_path, in_turn, locked, open_folder
from autotune.storage.location import as_resumed, join_briefly
from autotune.storage.manifest import changes_since, read_manifest
from autotune.tuning.command_request import CommandSweep, load_sweep_request, settings_and_command
from autotune.tuning.handout.choice import choose
from autotune.tuning.handout.record import (
    ASKED_FIRST_RUN,
    TypedCommand,
    read_handouts,
    write_handout,
)
from autotune.tuning.handout.recording import record_waiting_logs, trials_out
from autotune.tuning.handout.runs import write_run
from autotune.tuning.loop.state import SweepState
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.attached.first_run import write_first_run
from autotune.tuning.runners.trial_folders import new_folder
from autotune.tuning.sweep import ReportWriter, conclude, opened_state
from autotune.tuning.time_budget import TimeBudget


def ask(
    words: Sequence[str],
    command_words: Sequence[str] | None,
    config_dir: Path | None,
    observer: Observer,
    write_report: ReportWriter | None = None,
) -> Asked:
    """Hand out the next trial of the sweep with these settings, which is begun if need be."""
    words, command_words = settings_and_command(words, command_words)
    if command_words is None:
        request = as_resumed(load_sweep_request(words, None, config_dir, observer))
        _check_trainer(request)
        path = folder_path(request)
        with in_turn(path):
            if (path / MANIFEST).exists() and _numbers_out(path):
                stored = read_manifest(path, suggestion=ANOTHER_OUT)
                _check_none_is_out(path, changes_since(path, stored, conditions_of(request)))
            return _ask_of(request, words, observer, write_report)

    sweep = CommandSweep(words, command_words, config_dir)
    _check_trainer(sweep.how_to_run)
    with in_turn(sweep.folder):
        with locked(sweep.folder):
            reasons = why_stale(sweep.folder, sweep.how_to_run)
            if reasons is not None:
                _check_none_is_out(sweep.folder, reasons)
                if sweep.needs_first_run:
                    return _ask_first_run(sweep, words, config_dir, observer)
                sweep.begin(None, reasons, observer)
        return _ask_of(as_resumed(sweep.remembered_request()), words, observer, write_report)


def _ask_of(
    request: Request, words: Sequence[str], observer: Observer, write_report: ReportWriter | None
) -> Asked:
    path = folder_path(request)
    is_new = not (path / MANIFEST).exists()
    # The notes on the settings are the same each time, so they are shown once.
    candidates = find_candidates(request, observer if is_new else Observer(), path / RUN_TABLE)
    if is_new:
        _note_assumptions(request, words, observer)
    with (
        open_folder(request) as folder,
        opened_state(request, candidates, folder, observer, TimeBudget(request, None)) as sweep,
    ):
        for note in folder.notes:
            observer.note(note)
        record_waiting_logs(sweep)
        choice = choose(sweep)
        if isinstance(choice, Candidate):
            return _hand_out(sweep, choice)
        if waiting := trials_out(sweep):
            return Asked(out=folder.path, waiting=tuple(waiting))
        return Asked(out=folder.path, result=conclude(sweep, folder, choice, write_report))


def _hand_out(sweep: SweepState, candidate: Candidate) -> Asked:
    model, recipe = candidate.problem.model, candidate.recipe
    sweep.provenance.record_ahead()  # `tell` may run in another environment.
    number = sweep.study.ask(candidate)
    run, folder = sweep.request.run(recipe, model), new_folder(sweep.folder, number)
    command = write_run(sweep, number, run, folder)
    handout = write_handout(folder, number, command, nodes=run.problem.cluster.nodes)
    sweep.study.hand_out(number)
    label = trial_in_words(sweep.request, model, recipe)
    sweep.observer.trial_started(number, label, run, candidate.prediction)
    return Asked(out=sweep.folder, number=number, command=handout.line)


def _ask_first_run(
    sweep: CommandSweep, words: Sequence[str], config_dir: Path | None, observer: Observer
) -> Asked:
    """Hand out the user's command as it is. No other recipe is known until that has been told."""
    folder, request = sweep.folder / ASKED_FIRST_RUN, sweep.how_to_run
    typed = TypedCommand(
        settings=list(words),
        words=list(sweep.command.words),
        config_dir=str(config_dir.absolute()) if config_dir else None,
        conditions=conditions_of(request),
    )
    earlier = read_handouts(sweep.folder).get(folder)
    if earlier and earlier.first_run_of and not earlier.is_told:
        if earlier.first_run_of.words != typed.words:
            raise BadInput(f"{sweep.folder} has a trial of another command out. {ANOTHER_OUT}")
        return Asked(out=sweep.folder, waiting=(0,))
    shutil.rmtree(folder, ignore_errors=True)
    command = write_first_run(request, sweep.command, sweep.folder, folder)
    handout = write_handout(folder, 0, command, first_run_of=typed)
    observer.status(
        f"trial 0: your command as it is, for {request.trainer.steps} steps. "
        "The other trials follow from what it shows."
    )
    return Asked(out=sweep.folder, number=0, command=handout.line)


def _numbers_out(sweep: Path) -> list[int]:
    handouts = read_handouts(sweep).values()
    return [handout.number for handout in handouts if not (handout.is_told or handout.first_run_of)]


def _check_none_is_out(sweep: Path, changes: Sequence[str]) -> None:
    """Raise BadInput if the sweep would begin afresh, and so lose the trials that are out."""
    numbers = _numbers_out(sweep)
    if changes and numbers:
        raise BadInput(
            f"The sweep in {sweep} cannot go on, since {join_briefly(list(changes))}. It has "
            f"trials out: {', '.join(map(str, numbers))}. Undo the change, or tell them and ask "
            "again to begin afresh, or choose another out=."
        )


def _check_trainer(request: Request) -> None:
    trainer = request.trainer
    if not trainer.capabilities.runs_whole_job:
        raise BadInput(
            f"`autotune ask` hands out runs of the whole job, and trainer={trainer.kind} makes "
            "none. Leave it out, or use `autotune sweep`."
        )
    if request.problem.cluster.pools:
        raise BadInput(
            f"`autotune ask` cannot place ranks on the pools of {request.problem.cluster.label}. "
            "Ask for one kind of device, or use `autotune sweep` on a Ray cluster."
        )


def _note_assumptions(request: Request, words: Sequence[str], observer: Observer) -> None:
    trainer = request.trainer
    names_a_cluster = any(word.startswith("cluster=") for word in words)
    if request.problem.cluster.platform == "cpu" and not names_a_cluster:
        observer.note(
            "These trials are chosen for CPU ranks. If they will run on GPUs that this machine "
            "lacks, name those, as in cluster=h100."
        )
    is_template = trainer.command and not trainer.capabilities.edits_command
    if is_template and "steps" not in Template(trainer.command or "").fields:
        observer.note(
            f"trainer.command has no {{steps}}, and nothing else stops a trial after its "
            f"{trainer.steps} steps. Pass that field to your script, or stop each run yourself."
        )
