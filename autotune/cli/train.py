"""Train one recipe for as many steps as asked, and report its speed and memory.

A recipe field that is left open takes its simplest value that is predicted to fit.

examples:
  autotune train sweeps/mine trainer.steps=100     that sweep's winner
  autotune train model=gpt2 recipe.zero=3 recipe.micro_batch=2
  autotune train model=gpt2 --write run.json
      then: torchrun --nproc-per-node 2 -m autotune.trainers run.json
"""

import argparse
import sys
from pathlib import Path

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json
from autotune.schema.errors import AutotuneError, NothingFits
from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.schema.trained import Trained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--write", type=Path, metavar="FILE", help="do not train; write the run file for torchrun"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.tuning.requests import load_train_request

    request = load_train_request(arguments.overrides, arguments.config_dir)
    if arguments.write:
        _write_run_file(request, arguments.write, as_json=arguments.json)
    else:
        _train(request, as_json=arguments.json)
    return 0


def _write_run_file(request: Request, path: Path, *, as_json: bool) -> None:
    from autotune.display.terminal.progress import console_observer
    from autotune.tuning.run_file import write_run_file

    with console_observer(request.problem) as observer:
        chosen = write_run_file(request, path, observer)
    if as_json:
        print_json(chosen.to_json())


def _train(request: Request, *, as_json: bool) -> None:
    from autotune.display.terminal.progress import console_observer
    from autotune.tuning.train import train

    with console_observer(request.problem, every_step=True) as observer:
        chosen, outcome = train(request, observer)
    if as_json:
        print_json(Trained(chosen, outcome).to_json())
    else:
        _print_figures(chosen, outcome)
    name = _name_of(chosen)
    if outcome.status == "oom":
        raise NothingFits(f"{name} ran out of memory. {outcome.message}")
    if outcome.status != "ok":
        print(outcome.traceback, end="", file=sys.stderr)
        raise AutotuneError(f"{name} ended as {outcome.status}: {outcome.message}")


def _print_figures(chosen: Run, outcome: Outcome) -> None:
    from autotune.display.text.numerics import EMULATED, describe_kept_in_bf16, set_apart_lines
    from autotune.display.text.problem import describe_routing

    problem, recipe, figures = chosen.problem, chosen.recipe, outcome.figures
    if figures is None:
        return
    print(f"{_name_of(chosen)}: {figures} ({figures.time_evidence} on {outcome.device_name})")
    if kept := describe_kept_in_bf16(problem, recipe):
        print(f"In BF16: {kept}")
    if problem.emulates(recipe):
        print(f"Emulated: {EMULATED}")
    for heading, text in set_apart_lines([(problem, recipe)]):
        print(f"{heading}: {text}")
    if routing := describe_routing(problem):
        print(f"Routing: {routing}")


def _name_of(chosen: Run) -> str:
    from autotune.frameworks.vocabulary import recipe_in_words

    if chosen.problem.framework.built_in:
        return chosen.recipe.label
    return recipe_in_words(chosen.problem, chosen.recipe)
