"""These are the names in a sweep's folder that more than one package needs."""

MANIFEST = "sweep.json"
CONFIG = "config.yaml"
BEST_RUN = "best.json"
TRIALS = "trials"
"""This folder holds a folder for each run."""
