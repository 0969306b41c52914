"""Measure what tuning a user's own command costs, and compare it with auto_find_batch_size.

    .venv/bin/python scripts/benchmark_command.py [hook] [trial] [compare]

hook     The hook's time in a step, over the step time of a small Llama.
trial    A trial's time, less the time that the command itself takes for as many steps.
compare  The speed of one epoch, with ample memory and then with little memory and two long rows.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmark_common import new_parser, print_header, print_row

import autotune

SCRIPT = [sys.executable, str(Path(__file__).parent.resolve() / "users_script/train.py")]
QUIET = "--output_dir out --use_cpu --save_strategy no --disable_tqdm true --num_train_epochs 1"
TRIVIAL_MODEL = "--hidden 16 --layers 1"
GLOBAL_BATCH = 16
CAUTIOUS = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {GLOBAL_BATCH}"
CHECKPOINTING = "--gradient_checkpointing true"
TIGHT_MEMORY = "--long_row 1024 --spare_mib 900"
ROUNDS = 5


def command(*flags: str) -> list[str]:
    return [*SCRIPT, *" ".join((QUIET, *flags)).split()]


def train(words: list[str]) -> dict | None:
    """Run a whole training, and return the figures that it prints, or None if it fails."""
    output = subprocess.run(words, capture_output=True, text=True).stdout
    _, found, figures = output.rpartition("FIGURES ")
    return json.loads(figures) if found else None


def step_times_s(figures: dict) -> list[float]:
    return [end_s - start_s for start_s, end_s in pairwise(figures["ends_s"])]


def benchmark_hook() -> None:
    """A step is timed from inside with the hook's work, and by the hook without it.

    The difference of two runs would be lost in their noise. The hook's few wrappers around each
    micro-batch are in both times, and take microseconds.
    """
    print_header("Micro-batches a step", "Step", "The hook's work", "Share")
    for micro_batch in (1, GLOBAL_BATCH):
        sizes = (
            f"--per_device_train_batch_size {micro_batch} "
            f"--gradient_accumulation_steps {GLOBAL_BATCH // micro_batch} --print_each_step"
        )
        settings = ("trainer.steps=30", "search.trials=1", "search.repeats=0")
        result = autotune.sweep(*settings, "--", *command(sizes))
        outcome = result.trials[0].outcome
        log = (result.out / outcome.log).read_text()
        ends_s = [float(line.split()[1]) for line in log.splitlines() if line.startswith("ENDED ")]
        # The script's callback runs just before the hook's, so each of its intervals has the
        # hook's work for one step, and then the next step.
        whole_s = [end_s - start_s for start_s, end_s in pairwise(ends_s)]
        costs_s = [
            whole - step.time_s for whole, step in zip(whole_s, outcome.steps[1:], strict=False)
        ]
        cost_s, step_s = statistics.median(costs_s), outcome.figures.step_time_s
        cells = (f"{step_s * 1e3:.0f} ms", f"{cost_s * 1e3:.2f} ms", f"{cost_s / step_s:.2%}")
        print_row(GLOBAL_BATCH // micro_batch, *cells)


class TrialClock(autotune.Observer):
    """This observer notes when each trial starts."""

    def __init__(self) -> None:
        self.starts_s: list[float] = []

    def trial_started(self, *_: object) -> None:
        self.starts_s.append(time.monotonic())


def benchmark_trial() -> None:
    """The model is trivial, so that every recipe's steps take about the same short time."""
    words = command(
        TRIVIAL_MODEL, "--per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    )
    print_header("Launcher", "The command alone", "A trial", "Ours")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    for launcher, launched in (("python", words), ("torchrun", [*torchrun, *words[1:]])):
        alone_s = []
        for _ in range(ROUNDS):
            start_s = time.monotonic()
            assert train([*launched, "--max_steps", "9"])
            alone_s.append(time.monotonic() - start_s)
        clock = TrialClock()
        settings = ("search.sampler=grid", f"search.trials={ROUNDS + 2}", "search.repeats=0")
        workers = "recipe.extra.dataloader_num_workers=0"
        autotune.sweep(
            *settings, workers, "recipe.extra.seed=42,1", "--", *launched, observer=clock
        )
        # Trial 0 is the first run, which is over by then.
        trial_s = statistics.median(end - start for start, end in pairwise(clock.starts_s[1:]))
        own_s = statistics.median(alone_s)
        print_row(launcher, f"{own_s:.2f} s", f"{trial_s:.2f} s", f"{trial_s - own_s:+.2f} s")


def result_cells(figures: dict | None, baseline_s: float) -> tuple[object, str]:
    """Return a training's global batch, and its speed over the cautious command's."""
    if figures is None:
        return "-", "failed"
    return figures["global_batch"], f"{baseline_s / sum(step_times_s(figures)):.2f}x"


def compare() -> None:
    print_header("Memory", "Method", "Edits by hand", "Runs to tune", "Global batch", "Speed")
    for memory, flags in (("ample", ""), ("tight", TIGHT_MEMORY)):
        cautious = command(flags, CAUTIOUS, CHECKPOINTING)
        baseline_s = sum(step_times_s(train(cautious)))

        # It only ever lowers the batch, so the user must first raise it.
        whole = f"--per_device_train_batch_size {GLOBAL_BATCH} --gradient_accumulation_steps 1"
        found = train(command(flags, whole, CHECKPOINTING, "--auto_find_batch_size"))
        starts = f"{found['starts']} starts" if found else "-"
        print_row(memory, "auto_find_batch_size", 3, starts, *result_cells(found, baseline_s))
        result = autotune.sweep("--", *cautious)
        runs = f"{len(result.trials)} trials and {len(result.repeats)} repeats"
        tuned = train(["bash", str(result.tuned.launch_script)])
        print_row(memory, "autotune", 0, runs, *result_cells(tuned, baseline_s))


def main() -> None:
    benchmarks = {"hook": benchmark_hook, "trial": benchmark_trial, "compare": compare}
    parser = new_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    names = parser.parse_args().names or benchmarks
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in names:
            benchmarks[name]()
            print()


if __name__ == "__main__":
    main()
