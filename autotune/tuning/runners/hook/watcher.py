"""A hooked command that runs far from any driver is watched by a shell function instead."""

import shlex
from pathlib import Path

from autotune.tuning.runners.command.supervisor import STOPPING_NOTICE
from autotune.tuning.runners.hook.files import REPORTS, TRIAL_FILE
from autotune.tuning.runners.hook.running import TORCH_WITHOUT_HOOK

FUNCTIONS = """\
reports={reports}
needs_hook={needs_hook}

# A hooked rank reports its end and then waits, so that your script never goes on to save.
hook_is_done() {{
  grep -qs '"event": "end"' "$reports"/rank-*.jsonl &&
    [ -z "$(grep -L '"event": "end"' "$reports"/rank-*.jsonl)" ]
}}

# Succeeds if process $1, whose parent is $2, or any below it has torch and no hook.
lacks_hook() {{
  local child own parents
  if [ ! -e "$reports/$1.pid" ] && grep -qs libtorch_python "/proc/$1/maps"; then
    # A fork has its parent's words, and its hook.
    own=$(cksum <"/proc/$1/cmdline") && parents=$(cksum <"/proc/$2/cmdline") &&
      [ "$own" != "$parents" ] && [ -e "/proc/$1/exe" ] && return
  fi
  for child in $(grep -ls "^PPid:[[:space:]]*$1\\$" /proc/[0-9]*/status | cut -d/ -f3); do
    lacks_hook "$child" "$1" && return
  done
  return 1
}}

# Runs its words as a command, and stops that before it can write over your own files.
watched() {{
  local command status=
  touch -c {trial_file}  # The hook protects what is older, such as a file saved during the wait.
  set -m  # The command gets a process group, so that all of it can be stopped.
  env "$@" </dev/null 2>&1 &
  command=$!
  set +m
  trap 'kill -TERM -- "-$command"' HUP INT TERM
  while [ -z "$status" ] && kill -0 "$command" 2>/dev/null; do
    sleep 0.2
    if hook_is_done; then
      status=0
    elif $needs_hook && ! grep -qs . "$reports"/rank-*.jsonl; then
      lacks_hook "$command" $$ 2>/dev/null && echo {error} && status=1
    fi
  done
  if [ -n "$status" ]; then
    echo {notice}
    kill -TERM -- "-$command" 2>/dev/null
  fi
  while kill -0 "$command" 2>/dev/null; do sleep 0.2; done
  wait "$command"
  return "${{status:-$?}}"
}}
"""


def watcher_functions(folder: Path, *, needs_hook: bool) -> str:
    """Return the bash that defines `watched COMMAND...` for the run in this folder.

    With `needs_hook`, a command that the hook cannot enter is stopped as soon as it loads torch.
    """
    folder = folder.absolute()
    return FUNCTIONS.format(
        reports=shlex.quote(str(folder / REPORTS)),
        needs_hook=str(needs_hook).lower(),
        trial_file=shlex.quote(str(folder / TRIAL_FILE)),
        error=shlex.quote(f"autotune: error: {TORCH_WITHOUT_HOOK}"),
        notice=shlex.quote(STOPPING_NOTICE.strip()),
    )
