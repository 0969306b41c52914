"""What a long sweep costs the driver and its workers.

choice  the time to choose a trial among 100,000 candidates, after 100 trials, in a study on SQLite
memory  the resident memory of a real sweep of 1,000 small trials on two CPU ranks: about 20 minutes

.venv/bin/python scripts/benchmark_scale.py [choice|memory]
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from autotune.inputs.config.request import load_request
from autotune.planning.ranking import rank
from autotune.schema.observer import Observer
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.units import MIB
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidates
from autotune.search.prior import Prior
from autotune.search.study import open_study
from autotune.search.surrogate import Surrogate
from autotune.tuning.scheduler import Next, next_up
from autotune.tuning.sweep import sweep

CANDIDATES, FINISHED, TIMED = 100_000, 100, 20
WIDE_SPACE = (
    "model=llama3-70b cluster=h100 cluster.devices=512 framework=generic memory=all precision=all"
)
ENDLESS = "search.tolerance=0 search.trials={trials}"
SMALL_TRIALS = (
    "model=tiny cluster=cpu model.layers=1 model.hidden=32 model.heads=4 model.kv_heads=4 model.vocab=300 "
    "model.ffn_hidden=range(32,192,8) job.seq_len=16 job.global_batch=8 trainer.steps=3 search.concurrency=1"
)


def time_choices(folder: Path) -> None:
    request = load_request(f"{WIDE_SPACE} {ENDLESS.format(trials=FINISHED + TIMED)}".split())
    problem, generator = request.problem, np.random.default_rng(0)
    legal = rank(problem, request.axes, 0.5).recipes
    recipes = legal.take(generator.choice(len(legal), CANDIDATES, replace=False))
    prior = Prior.of(problem, recipes)
    candidates = Candidates([(problem, recipes)], Surrogate(prior), None)
    sampler, choosing_s, with_storing_s = build_sampler(candidates.belief, request.search), [], []
    with open_study(folder / "study.db", sampler, request) as study:
        while study.trials_left:
            start_s = time.perf_counter()
            step = next_up(candidates, sampler, study.situation(), request.search)
            assert isinstance(step, Next), step
            choosing_s.append(time.perf_counter() - start_s)
            number = study.ask(step.candidate)
            with_storing_s.append(time.perf_counter() - start_s)
            speed, peak_bytes = generator.lognormal(0, 0.05, 2) * [
                prior.speed[step.candidate.row],
                prior.peak_bytes[step.candidate.row],
            ]
            figures = Figures(
                step_time_s=problem.step_time_s(speed),
                step_time_spread_s=None,
                tokens_per_s_per_device=speed,
                mfu=0,
                peak_bytes=round(peak_bytes),
            )
            fits = peak_bytes < problem.cluster.memory_bytes
            study.tell(
                number, Outcome(status="ok", figures=figures) if fits else Outcome(status="oom")
            )
    print(
        f"Choosing a trial of {CANDIDATES:,} candidates after {FINISHED} trials: median "
        f"{statistics.median(choosing_s[FINISHED:]):.3f} s, at most {max(choosing_s[FINISHED:]):.3f} s (target: under "
        f"0.1 s). With Optuna's writes to SQLite, {statistics.median(with_storing_s[FINISHED:]):.3f} s."
    )


class MemoryWatch(Observer):
    def __init__(self, every: int) -> None:
        self._every, self._finished, self._start_s = every, 0, time.perf_counter()

    def trial_finished(self, number: int, outcome: Outcome) -> None:
        assert outcome.status == "ok", outcome
        self._finished += 1
        if self._finished % self._every == 0:
            driver = psutil.Process()
            ranks = [
                child for child in driver.children(recursive=True) if "RankActor" in child.name()
            ]
            print(
                f"after {self._finished:,} trials and {time.perf_counter() - self._start_s:.0f} s: "
                f"driver {driver.memory_info().rss / MIB:.0f} MiB, "
                f"fullest rank {max(rank.memory_info().rss for rank in ranks) / MIB:.0f} MiB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="?", choices=["choice", "memory"])
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.only != "memory":
            time_choices(Path(folder))
        if arguments.only != "choice":
            words = f"{SMALL_TRIALS} {ENDLESS.format(trials=arguments.trials)}"
            sweep(load_request(words.split()), MemoryWatch(every=arguments.trials // 10))


if __name__ == "__main__":
    main()
