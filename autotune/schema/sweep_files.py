"""These are the names in a sweep's folder that more than one package needs."""

MANIFEST = "sweep.json"
CONFIG = "config.yaml"
RUN_TABLE = "runs.csv"
BEST_RUN = "best.json"
TRIALS = "trials"
"""This folder holds a folder for each run."""
SCRATCH = "scratch"  # in a run's own folder
# A sweep of the command after -- also has these.
COMMAND = "command.json"
FIRST_RUN = "first-run"
HOOK = "hook"
HOOK_PACKAGE = "autotune_hook"  # in that folder
TUNED = "tuned"
