"""A trial that is handed out runs under a small shell script, which stands in for the driver.

The script needs only bash. It marks the start and the end of the log, so that `tell` knows whose
log it is and how the run ended.
"""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from autotune.schema.environment import tuning_variables
from autotune.storage.conditions import OTHER_VARIABLES
from autotune.tuning.runners.hook.watcher import watcher_functions

SCRIPT = "run.sh"
MARK = r"autotune: trial (?P<number>\d+) \[(?P<token>[0-9a-f]{8})\] "
STARTED = re.compile(MARK + r"started at (?P<time_s>\d+)")
ENDED = re.compile(MARK + r"ended at (?P<time_s>\d+) with status (?P<status>\d+)")

TEXT = """\
#!/usr/bin/env bash
# Runs the command that follows as trial {number} of a sweep. Written by autotune.
{variables}
mark() {{ echo "autotune: trial {number} [{token}] $1 at $(date +%s)${{2:+ with status $2}}"; }}
{watcher}
cd {working_folder} || exit
rm -f "$reports"/rank-*.jsonl  # those of an earlier attempt
mark started
watched "$@"
status=$?
echo
mark ended "$status"
exit "$status"
"""


def run_script(
    folder: Path, number: int, token: str, environment: Mapping[str, str], *, needs_hook: bool
) -> str:
    """Return the script for a run in this folder. `environment` is that of the `ask`."""
    # A scheduler need not pass these on, and the sweep records that its trials had them.
    variables = tuning_variables(environment) | {"PYTHONUNBUFFERED": "1"}
    variables |= {name: environment[name] for name in OTHER_VARIABLES if name in environment}
    exports = [
        f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}'
        for name, value in variables.items()
        if name.isidentifier()
    ]
    return TEXT.format(
        number=number,
        token=token,
        variables="\n".join(exports),
        watcher=watcher_functions(folder, needs_hook=needs_hook),
        working_folder=shlex.quote(str(Path.cwd())),
    )
