"""These are the names in a sweep's folder that more than one package needs."""

MANIFEST = "sweep.json"
CONFIG = "config.yaml"
RUN_TABLE = "runs.csv"
BEST_RUN = "best.json"
LOST_TIME = "lost-time.json"
TRIALS = "trials"
"""This folder holds a folder for each run."""
SCRATCH = "scratch"  # in a run's own folder
# A sweep of the command after -- also has these.
COMMAND = "command.json"
FIRST_RUN = "first-run"
UNFINISHED_FIRST_RUN = f"{FIRST_RUN}.new"
"""A first run has this folder until it has gone well, so that an earlier one is not lost."""
HOOK = "hook"
HOOK_PACKAGE = "autotune_hook"  # in that folder
TUNED = "tuned"
