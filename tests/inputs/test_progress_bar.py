"""The steps of the Trainer are read from its progress bar, which the real tqdm draws here."""

import io
import json

import pytest
from tqdm import std, tqdm

from autotune.inputs.logs.log_file import COLOUR
from autotune.inputs.logs.steps import LoggedSteps
from autotune.schema.recipe import Recipe
from support.requests import request_of

JOB = "model=gpt2 cluster=h100 cluster.devices=2 job.global_batch=8 trainer.steps=6"
TIMES_S = [40.0, 6.0, 2.5, 2.5, 3.5, 2.5]


class Terminal:
    """This draws bars as the Trainer does, by a clock that only its steps move."""

    def __init__(self):
        self.file, self.now_s = io.StringIO(), 0.0

    def bar(self, total, **options):
        return tqdm(total=total, file=self.file, **options)

    def step(self, bar, time_s, steps=1):
        self.now_s += time_s
        bar.update(steps)

    def whole_bar(self, total, **options):
        with self.bar(total, **options) as bar:
            for _ in range(total):
                self.step(bar, 0.2)

    def log(self, **figures):
        tqdm.write(str(figures), file=self.file)

    def train(self, times_s, logging_steps=1, before_step=None, after_step=None):
        with self.bar(20) as bar:
            for number, time_s in enumerate(times_s, 1):
                if before_step:
                    before_step(number)
                self.step(bar, time_s)
                if number % logging_steps == 0:
                    self.log(loss=f"{1 / number:.4g}", grad_norm=2.0)
                if after_step:
                    after_step(number)

    def read(self, pattern=None):
        logged = LoggedSteps(request_of(JOB).run(Recipe(precision="bf16")), pattern)
        for line in COLOUR.sub("", self.file.getvalue()).splitlines():
            logged.read(line)
        return logged

    def times_s(self):
        return [step.time_s for step in self.read().steps]


@pytest.fixture
def terminal(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(std, "time", lambda: terminal.now_s)
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    return terminal


@pytest.mark.parametrize("scale", [1, 0.1, 30])
@pytest.mark.parametrize("logging_steps", [1, 5])
def test_a_slow_first_step_does_not_leak_into_the_others(terminal, scale, logging_steps):
    times_s = [scale * time_s for time_s in TIMES_S]
    terminal.train(times_s, logging_steps)
    assert terminal.times_s() == pytest.approx(times_s, rel=0.03)
    assert terminal.read().steps[4].loss == 0.2


def test_steps_that_share_a_drawing_share_its_time(terminal):
    terminal.train([1.0] + [0.06] * 9, logging_steps=9)
    assert terminal.times_s() == pytest.approx([1.0] + [0.06] * 5, rel=0.03)


@pytest.mark.parametrize("batches", [7, 20])
def test_other_bars_are_not_steps(terminal, batches):
    def evaluate(number):
        if number in (0, 1):
            terminal.whole_bar(batches, leave=number == 0)
            terminal.log(eval_loss=9.0)

    terminal.whole_bar(8, desc="Loading checkpoint shards")
    terminal.whole_bar(20, desc="Map", unit=" examples")
    evaluate(0)
    assert terminal.times_s() == []
    terminal.train(TIMES_S, after_step=evaluate)
    with_the_evaluation_s = [40.0, 6.0 + 0.2 * batches, *TIMES_S[2:]]
    assert terminal.times_s() == pytest.approx(with_the_evaluation_s, rel=0.03)


def test_an_earlier_bar_is_not_taken_for_a_training_without_one(terminal):
    terminal.whole_bar(8)
    terminal.log(loss=1.0)
    terminal.log(loss=0.9)
    assert terminal.times_s() == []


def test_a_resumed_training_counts_from_its_first_step(terminal):
    with terminal.bar(900) as bar:
        for steps in (501, 1, 1):
            terminal.step(bar, 300.0, steps)
            terminal.log(loss=1.0)
    assert terminal.times_s() == pytest.approx([300.0] * 3, rel=0.03)


def test_a_bar_and_a_loss_may_share_a_line(terminal):
    for number in range(1, 5):
        bar = f" 1%|  | {number}/400 [00:09<20:00,  3.07s/it]"
        print(bar, {"loss": 2.5, "grad_norm": float("nan")}, sep="", file=terminal.file)
    assert terminal.times_s() == pytest.approx([3.07] * 4)
    assert terminal.read().divergence == "The gradient norm is not finite."


@pytest.mark.parametrize(
    "line",
    [
        json.dumps({"autotune": {"step": "NUMBER", "step_time_s": 0.5}}),
        "global_step=NUMBER, CurrSamplesPerSec=16.0, MaxMemAllocated=1.0GB",
    ],
)
def test_any_other_format_wins_even_if_it_starts_later(terminal, line):
    def print_line(number):
        if number > 2:
            print(line.replace("NUMBER", str(number)), file=terminal.file)

    terminal.train(TIMES_S, before_step=print_line)
    assert terminal.times_s() == [0.5] * 4


def test_a_pattern_turns_the_bar_off(terminal):
    terminal.train(TIMES_S)
    assert terminal.read(r"took (?P<step_time_s>\d+)").steps == []
