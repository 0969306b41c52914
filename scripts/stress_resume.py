"""Kill a real sweep's driver at random moments, and check that resuming loses and repeats nothing.

.venv/bin/python scripts/stress_resume.py [--kills 20] [--seed 0]
"""

import contextlib
import csv
import ctypes
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmark_common import new_parser

from autotune.search.study import read_study
from autotune.storage.mlflow.sweep_runs import TRIAL_TAG
from autotune.storage.mlflow.tracking import EXPERIMENT, Tracking

SWEEP = (
    "sweep model=tiny cluster=cpu model.layers=2 model.hidden=32 model.heads=4 model.kv_heads=4 "
    "model.vocab=300 model.ffn_hidden=64 job.seq_len=16 job.global_batch=8 trainer.steps=4 "
    "search.concurrency=1 search.tolerance=0 recipe.compile=false out=out"
)
OUT = Path("out")
PR_SET_CHILD_SUBREAPER = 36
FINISHED = re.compile(r"^trial (\d+): (?:ok|pruned)", re.MULTILINE)
START_LINES = 4  # that a sweep prints before its first trial
EXIT_TIMEOUT_S = 10  # for the processes of a driver that is gone


def check(holds: object, promise: str) -> None:
    """Exit with the promise as an error, unless it holds."""
    if not holds:
        sys.exit(f"Broken: {promise}")


def run_and_kill(command: list[str], generator: random.Random) -> tuple[str, float]:
    """Kill a sweep, and return its log and how long its processes took to exit.

    The kill comes a random while after a random line, so that it hits both start-up and trials on
    a machine of any speed.
    """
    lines = generator.randrange(3 * START_LINES)
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as driver:
        assert driver.stderr
        log = "".join(driver.stderr.readline() for _ in range(lines))
        time.sleep(generator.uniform(0, 6 if lines <= START_LINES else 1))
        driver.kill()
        driver.wait()
        exit_s = wait_for_children()
        log += driver.stderr.read()
    check(driver.returncode == -signal.SIGKILL, f"the sweep runs until it is killed.\n{log}")
    return log, exit_s


def wait_for_children() -> float:
    """Wait until this process has no children, and return how long that took."""
    start_s = time.monotonic()
    while True:
        psutil.wait_procs(psutil.Process().children(), timeout=0.1)
        left = psutil.Process().children()
        waited_s = time.monotonic() - start_s
        if not left:
            return waited_s
        check(waited_s < EXIT_TIMEOUT_S, f"no process is left. There are {left}.")


def check_study(announced: list[int], trials: int) -> list[int]:
    """Check that the study has every announced trial once, and return its trials' numbers."""
    stored = read_study(OUT / "study.db")[0]
    numbers = [trial.number for trial in stored]
    recipes = {trial.recipe for trial in stored}
    check(len(set(announced)) == len(announced), "no trial finishes twice.")
    check(set(announced) <= set(numbers), "no finished trial is lost.")
    check(len(recipes) == len(stored) == trials, "each recipe is in the study once.")
    check(all(trial.outcome.figures for trial in stored), "no kill is blamed on a recipe.")
    return numbers


def check_files(numbers: list[int]) -> None:
    """Check that the result files have each trial once."""
    listed = json.loads((OUT / "result.json").read_text())["trials"]
    check([trial["number"] for trial in listed] == numbers, "result.json has each trial once.")
    rows = list(csv.DictReader((OUT / "runs.csv").read_text().splitlines()))
    check(len(rows) == len(numbers), "runs.csv has each trial once.")


def check_mlflow(numbers: list[int]) -> None:
    """Check that MLflow has one ended run for the sweep, and one for each trial."""
    client = Tracking.from_environment().client()
    runs = client.search_runs([client.get_experiment_by_name(EXPERIMENT).experiment_id])
    parent = -1
    mirrored = sorted(int(run.data.tags.get(TRIAL_TAG, parent)) for run in runs)
    check(mirrored == [parent, *numbers], "MLflow has one parent, and each trial once.")
    check(all(run.info.status != "RUNNING" for run in runs), "every run in MLflow has ended.")


def main() -> None:
    """Kill and resume the sweep, let it finish, and check its records."""
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    trials = 4 * arguments.kills
    command = [sys.executable, "-m", "autotune", *SWEEP.split(), f"search.trials={trials}"]
    generator = random.Random(arguments.seed)
    is_subreaper = ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1) == 0
    check(is_subreaper, "orphans become children of this process.")
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    log = ""
    slowest_s = 0.0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for kill in range(1, arguments.kills + 1):
            printed, exit_s = run_and_kill(command, generator)
            log += printed
            slowest_s = max(slowest_s, exit_s)
            print(f"kill {kill}: {len(FINISHED.findall(log))} trials so far", flush=True)
        last = subprocess.run(command, capture_output=True, text=True, check=False)
        check(last.returncode == 0, f"the sweep resumes.\n{last.stderr}")
        wait_for_children()
        announced = [int(number) for number in FINISHED.findall(log + last.stderr)]
        numbers = check_study(announced, trials)
        check_files(numbers)
        check_mlflow(numbers)
    print(
        f"All {trials} trials are in the study, the files and MLflow once. "
        f"Processes exited within {slowest_s:.1f} s."
    )


if __name__ == "__main__":
    main()
