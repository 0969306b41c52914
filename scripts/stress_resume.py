"""Kill a real sweep's driver at random moments, and check that the same command loses and repeats nothing.

.venv/bin/python scripts/stress_resume.py [--kills 20] [--seed 0]
"""

import argparse
import contextlib
import csv
import ctypes
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from autotune.search.study import read_study
from autotune.storage.mlflow.mirror import TRIAL_TAG
from autotune.storage.mlflow.tracking import EXPERIMENT, Tracking

SWEEP = (
    "sweep model=tiny cluster=cpu model.layers=2 model.hidden=32 model.heads=4 model.kv_heads=4 model.vocab=300 "
    "model.ffn_hidden=64 job.seq_len=16 job.global_batch=8 trainer.steps=4 search.concurrency=1 search.tolerance=0 "
    "recipe.compile=false out=out"
)
OUT = Path("out")
PR_SET_CHILD_SUBREAPER = 36
FINISHED = re.compile(r"^trial (\d+): (?:ok|pruned)", re.MULTILINE)
START_LINES = 4  # that a sweep prints before its first trial
LEAVING_S = 10


def check(holds: object, promise: str) -> None:
    if not holds:
        sys.exit(f"Broken: {promise}")


def killed(command: list[str], chance: random.Random) -> tuple[str, float]:
    """A random while after a random line, so that start-up and trials are both hit on any machine.

    Returns its log, and how long its processes took to leave.
    """
    lines = chance.randrange(3 * START_LINES)
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as driver:
        assert driver.stderr
        log = "".join(driver.stderr.readline() for _ in range(lines))
        time.sleep(chance.uniform(0, 6 if lines <= START_LINES else 1))
        driver.kill()
        driver.wait()
        leaving_s = wait_until_none_is_left()
        log += driver.stderr.read()
    check(driver.returncode == -9, f"the sweep runs until it is killed.\n{log}")
    return log, leaving_s


def wait_until_none_is_left() -> float:
    start_s = time.monotonic()
    while (
        left := psutil.wait_procs(psutil.Process().children(), timeout=0.1)[1]
        or psutil.Process().children()
    ):
        check(time.monotonic() < start_s + LEAVING_S, f"no process is left. There are {left}.")
    return time.monotonic() - start_s


def check_the_records(announced: list[int], trials: int) -> None:
    stored = read_study(OUT / "study.db")[0]
    numbers = [trial.number for trial in stored]
    check(
        len(set(announced)) == len(announced) and {*announced} <= {*numbers},
        "no finished trial is lost.",
    )
    check(
        len({trial.recipe for trial in stored}) == len(stored) == trials,
        "each recipe is in the study once.",
    )
    check(all(trial.outcome.figures for trial in stored), "no kill is blamed on a recipe.")
    listed = json.loads((OUT / "result.json").read_text())["trials"]
    check([trial["number"] for trial in listed] == numbers, "result.json has each trial once.")
    check(
        len(list(csv.DictReader((OUT / "runs.csv").read_text().splitlines()))) == trials,
        "runs.csv has each once.",
    )
    client = Tracking.from_environment().client()
    runs = client.search_runs(
        [each.experiment_id for each in client.search_experiments() if each.name == EXPERIMENT]
    )
    mirrored = sorted(int(run.data.tags.get(TRIAL_TAG, -1)) for run in runs)
    check(mirrored == [-1, *numbers], "MLflow has one parent, and each trial once.")
    check(all(run.info.status != "RUNNING" for run in runs), "every run in MLflow has ended.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    trials, chance, log, slowest_s = 4 * arguments.kills, random.Random(arguments.seed), "", 0.0
    command = [sys.executable, "-m", "autotune", *SWEEP.split(), f"search.trials={trials}"]
    check(
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1) == 0,
        "orphans become children of this process.",
    )
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for kill in range(1, arguments.kills + 1):
            its_log, leaving_s = killed(command, chance)
            log, slowest_s = log + its_log, max(slowest_s, leaving_s)
            print(f"kill {kill}: {len(FINISHED.findall(log))} trials so far", flush=True)
        last = subprocess.run(command, capture_output=True, text=True, check=False)
        check(last.returncode == 0, f"the sweep resumes.\n{last.stderr}")
        wait_until_none_is_left()
        check_the_records([int(number) for number in FINISHED.findall(log + last.stderr)], trials)
    print(
        f"All {trials} trials are in the study, the files and MLflow once. Processes left in {slowest_s:.1f} s."
    )


if __name__ == "__main__":
    main()
