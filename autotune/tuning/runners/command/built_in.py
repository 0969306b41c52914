"""Run a trial of the built-in trainer as a command, under torchrun, and read it from its log."""

import sys
from collections.abc import Sequence
from pathlib import Path

from autotune.frameworks.launch import as_json
from autotune.frameworks.native.export import RUN_FILE
from autotune.schema.event_lines import events_in
from autotune.schema.request import Request
from autotune.schema.run import Event, Failure, Run
from autotune.schema.template import Command

__all__ = ["built_in_command", "events_in", "root_cause_first"]


def built_in_command(
    request: Request, run: Run, folder: Path, entry: str | None = None
) -> tuple[Command, dict[str, str]]:
    """Return the command for each node, and the file that it expects in the folder.

    `entry` names the trainer, if that is not the request's. On several nodes, torchrun takes the
    rest from PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT.
    """
    cluster = run.problem.cluster
    words = [sys.executable, "-m", "torch.distributed.run"]
    words += ["--nproc-per-node", str(cluster.devices_on_a_node)]
    words += ["--standalone"] if cluster.nodes == 1 else ["--nnodes", str(cluster.nodes)]
    words += ["-m", "autotune.trainers", str(folder.absolute() / RUN_FILE), *run.naming_words]
    words += ["--events", "--entry", entry or request.trainer.entry]
    # Each CPU rank is one core, as among Ray's workers.
    environment = {"OMP_NUM_THREADS": "1"} if cluster.platform == "cpu" else {}
    return Command(tuple(words), environment), {RUN_FILE: as_json(run.to_json())}


def root_cause_first(events: Sequence[Event]) -> list[Event]:
    """Return the events with their failures in order of likely cause.

    When one rank fails, its peers fail on their links to it, and may be the first to say so.
    """
    failures = [event for event in events if isinstance(event, Failure)]
    failures.sort(key=lambda failure: (failure.status != "oom", failure.of_machine))
    return [*(event for event in events if not isinstance(event, Failure)), *failures]
