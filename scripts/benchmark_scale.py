"""Measure what a long sweep costs the driver and its workers.

    .venv/bin/python scripts/benchmark_scale.py [choice|memory]

choice  the time to choose a trial among 100,000 candidates, after 100 trials, in a study on SQLite
memory  the resident memory of a real sweep of 1,000 small trials on two CPU ranks: about 20 minutes
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from benchmark_common import new_parser

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.schema.observer import Observer
from autotune.schema.outcome import Figures, Outcome
from autotune.schema.problem import Problem
from autotune.schema.units import MIB
from autotune.search.alternatives import build_sampler
from autotune.search.candidates import Candidates
from autotune.search.prior import Prior
from autotune.search.study import open_study
from autotune.search.surrogate import Surrogate
from autotune.tuning.scheduler import NextTrial, next_trial
from autotune.tuning.sweep import sweep

CANDIDATES = 100_000
UNTIMED_TRIALS = 100
TIMED_TRIALS = 20
WIDE_SPACE = (
    "model=llama3-70b cluster=h100 cluster.devices=512 framework=generic memory=all precision=all"
)
ENDLESS = "search.tolerance=0 search.trials={trials}"
SMALL_TRIALS = (
    "model=tiny cluster=cpu model.layers=1 model.hidden=32 model.heads=4 model.kv_heads=4 "
    "model.vocab=300 model.ffn_hidden=range(32,192,8) job.seq_len=16 job.global_batch=8 "
    "trainer.steps=3 search.concurrency=1"
)


def made_up_outcome(problem: Problem, speed: float, peak_bytes: float) -> Outcome:
    """Return the outcome of a trial with this speed and peak."""
    if peak_bytes >= problem.cluster.memory_bytes:
        return Outcome(status="oom")
    figures = Figures(
        step_time_s=problem.step_time_s(speed),
        step_time_spread_s=None,
        tokens_per_s_per_device=speed,
        mfu=0,
        peak_bytes=round(peak_bytes),
    )
    return Outcome(status="ok", figures=figures)


def time_choices(folder: Path) -> None:
    """Print how long it takes to choose a trial, when outcomes are the prior's with 5% of noise."""
    endless = ENDLESS.format(trials=UNTIMED_TRIALS + TIMED_TRIALS)
    request = load_request(f"{WIDE_SPACE} {endless}".split())
    problem = request.problem
    generator = np.random.default_rng(0)
    legal = Ranker().rank(problem, request.axes, 0.5).recipes
    recipes = legal.take(generator.choice(len(legal), CANDIDATES, replace=False))
    prior = Prior.of(problem, recipes)
    surrogate = Surrogate(prior)
    candidates = Candidates([(problem, recipes)], surrogate, None)
    sampler = build_sampler(surrogate, request.search)

    choosing_s = []
    with_storing_s = []
    with open_study(folder / "study.db", sampler, request) as study:
        while study.trials_left:
            start_s = time.perf_counter()
            step = next_trial(candidates, sampler, study.search_state(), request.search)
            assert isinstance(step, NextTrial), step
            choosing_s.append(time.perf_counter() - start_s)
            number = study.ask(step.candidate)
            with_storing_s.append(time.perf_counter() - start_s)
            row = step.candidate.row
            noise = generator.lognormal(0, 0.05, 2)
            speed, peak_bytes = noise * [prior.speed[row], prior.peak_bytes[row]]
            study.tell(number, made_up_outcome(problem, speed, peak_bytes))
    timed_s = choosing_s[UNTIMED_TRIALS:]
    print(
        f"Choosing a trial of {CANDIDATES:,} candidates after {UNTIMED_TRIALS} trials: "
        f"median {statistics.median(timed_s):.3f} s, at most {max(timed_s):.3f} s. With Optuna's "
        f"writes to SQLite, {statistics.median(with_storing_s[UNTIMED_TRIALS:]):.3f} s."
    )


class MemoryWatch(Observer):
    """An observer that prints the resident memory of the driver and its ranks."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._finished = 0
        self._start_s = time.perf_counter()

    def trial_finished(self, number: int, outcome: Outcome) -> None:
        """Count the trial, and print after every so many."""
        assert outcome.status == "ok", outcome
        self._finished += 1
        if self._finished % self._every:
            return
        driver = psutil.Process()
        ranks = [child for child in driver.children(recursive=True) if "RankActor" in child.name()]
        print(
            f"after {self._finished:,} trials and {time.perf_counter() - self._start_s:.0f} s: "
            f"driver {driver.memory_info().rss / MIB:.0f} MiB, "
            f"largest rank {max(rank.memory_info().rss for rank in ranks) / MIB:.0f} MiB",
            flush=True,
        )


def main() -> None:
    """Run one measurement, or both."""
    parser = new_parser(__doc__)
    parser.add_argument("only", nargs="?", choices=["choice", "memory"])
    parser.add_argument("--trials", type=int, default=1000, help="of the real sweep")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.only != "memory":
            time_choices(Path(folder))
        if arguments.only != "choice":
            words = f"{SMALL_TRIALS} {ENDLESS.format(trials=arguments.trials)}"
            sweep(load_request(words.split()), MemoryWatch(every=arguments.trials // 10))


if __name__ == "__main__":
    main()
