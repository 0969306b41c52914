"""Train one recipe under plain torchrun, with nothing installed but torch."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from autotune.schema.environment import allocator_default
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.event_lines import event_line
from autotune.schema.outcome import Outcome
from autotune.schema.outcome_json import run_json
from autotune.schema.plugin import NAMING_FLAG
from autotune.schema.run import Failure, Rank, Run, Step, Trainer
from autotune.schema.text import decode
from autotune.schema.trainer import FULL_ENTRY


def _read_run(path: Path, steps: int | None) -> Run:
    try:
        run = Run.from_json(json.loads(decode(path.read_bytes())))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path} is not a run file ({type(error).__name__}: {error}). "
            "Use a sweep's best.json, or write one with `autotune train --write FILE`."
        ) from error
    return run if steps is None else replace(run, steps=steps)


def _check_plugin_is_named(run: Run, path: Path, named: str | None) -> None:
    """Raise BadInput unless the user has named the code that the run file holds, and no other."""
    held = [plugin.name for plugin in run.problem.plugins]
    if held and held != [named]:
        raise BadInput(
            f"{path} holds the code of the plug-in {held[0]}, which is run only if you name it. "
            f"If you trust the file, add {NAMING_FLAG} {held[0]}."
        )
    if named and not held:
        raise BadInput(f"{path} has no plug-in. Leave out {NAMING_FLAG} {named}.")


def _torchrun_rank(run: Run) -> Rank:
    """Return this process's rank. Raise BadInput if torchrun's layout does not suit the run."""
    devices = run.problem.cluster.devices
    world_size = os.environ.get("WORLD_SIZE", "not set")
    if world_size != str(devices):
        raise BadInput(
            f"The run has cluster.devices={devices}, but WORLD_SIZE is {world_size}. "
            f"Start it with torchrun and {devices} processes in all."
        )
    if int(os.environ.get("LOCAL_WORLD_SIZE", devices)) % run.recipe.tp:
        raise BadInput(
            f"--nproc-per-node must be a multiple of recipe.tp={run.recipe.tp}, "
            "so that no group spans nodes."
        )
    return Rank(index=int(os.environ["RANK"]), device_index=int(os.environ["LOCAL_RANK"]))


def _train_and_print(run: Run, rank: Rank, *, as_json: bool) -> int:
    os.environ.update(allocator_default(run.problem.cluster.platform, os.environ))
    # Imported here, because torch reads its allocator's settings as it loads.
    from .full import train

    events = []
    for event in train(run, rank):
        events.append(event)
        if isinstance(event, Step) and rank.index == 0:
            print(event, file=sys.stderr)
        if isinstance(event, Failure):
            print(
                f"{event.traceback}rank {rank.index}: {event.status}: {event.message}",
                file=sys.stderr,
            )
    outcome = Outcome.from_events(run, events)
    if rank.index == 0 and as_json:
        print(json.dumps(run_json(run, outcome), indent=2))
    elif rank.index == 0 and outcome.figures:
        print(f"{run.recipe.label}: {outcome.figures} (measured)")
    if outcome.status == "ok":
        return 0
    return NothingFits.exit_status if outcome.status == "oom" else AutotuneError.exit_status


def _train_and_print_events(run: Run, rank: Rank, entry: str) -> int:
    """Run a sweep's trial, whose outcome is read from the log. Rank 0 speaks for all that agree."""
    if run.problem.framework.expandable_segments:
        os.environ.update(allocator_default(run.problem.cluster.platform, os.environ))
    trainer: Trainer = resolve_name(entry)
    status = 0
    for event in trainer(run, rank):
        if isinstance(event, Failure):
            status = AutotuneError.exit_status
        if rank.index == 0 or isinstance(event, Failure):
            sys.stdout.write(f"{event_line(event)}\n")  # One write keeps the ranks' lines apart.
            sys.stdout.flush()
    return status


def main() -> int:
    """Train this process's rank of the run file, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="torchrun --nproc-per-node N -m autotune.trainers", description=__doc__
    )
    parser.add_argument(
        "run_file", type=Path, help="a sweep's best.json, or what `autotune train --write` wrote"
    )
    parser.add_argument("--steps", type=int, help="optimizer steps, warm-up included")
    parser.add_argument(NAMING_FLAG, metavar="NAME", help="run the plug-in that the run file holds")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")
    parser.add_argument(
        "--events", action="store_true", help="print each event as a JSON line, as a trial does"
    )
    parser.add_argument("--entry", default=FULL_ENTRY, help="with --events, the trainer to run")
    arguments = parser.parse_args()
    try:
        run = _read_run(arguments.run_file, arguments.steps)
        _check_plugin_is_named(run, arguments.run_file, arguments.technique)
        if arguments.events:
            return _train_and_print_events(run, _torchrun_rank(run), arguments.entry)
        return _train_and_print(run, _torchrun_rank(run), as_json=arguments.json)
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
