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
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.outcome import Outcome
from autotune.schema.outcome_json import run_json
from autotune.schema.request import Request
from autotune.schema.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--write", type=Path, metavar="FILE", help="do not train; write the run file for torchrun"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.inputs.config.request import load_request
    from autotune.tuning.runners.ray.discovery import ray_gpu_node

    request = load_request(
        arguments.overrides,
        config_dir=arguments.config_dir,
        one_recipe=True,
        find_ray_node=ray_gpu_node,
    )
    if arguments.write:
        _write_run_file(request, arguments.write, as_json=arguments.json)
    else:
        _train(request, as_json=arguments.json)
    return 0


def _write_run_file(request: Request, path: Path, *, as_json: bool) -> None:
    from autotune.display.terminal.progress import console_observer
    from autotune.storage.files import write_json
    from autotune.tuning.train import choose_run

    if request.problem.trials_in_transformers:
        raise BadInput(
            "--write makes a run file for the built-in trainer, not for "
            f"framework={request.problem.framework.name}. `autotune export` writes its launch."
        )
    with console_observer(request.problem) as observer:
        chosen, _ = choose_run(request, observer)
        write_json(path, chosen.to_json())
        observer.status(f"Wrote {chosen.recipe.label} to {path}.")
    if as_json:
        print_json(chosen.to_json())


def _train(request: Request, *, as_json: bool) -> None:
    from autotune.display.terminal.progress import console_observer
    from autotune.tuning.train import train

    with console_observer(request.problem, every_step=True) as observer:
        chosen, outcome = train(request, observer)
    if as_json:
        print_json(run_json(chosen, outcome))
    else:
        _print_figures(chosen, outcome)
    if outcome.status == "oom":
        raise NothingFits(f"{chosen.recipe.label} ran out of memory. {outcome.message}")
    if outcome.status != "ok":
        print(outcome.traceback, end="", file=sys.stderr)
        raise AutotuneError(f"{chosen.recipe.label} ended as {outcome.status}: {outcome.message}")


def _print_figures(chosen: Run, outcome: Outcome) -> None:
    from autotune.display.text.numerics import EMULATED, describe_kept_in_bf16
    from autotune.display.text.problem import describe_routing

    problem, recipe, figures = chosen.problem, chosen.recipe, outcome.figures
    if figures is None:
        return
    print(f"{recipe.label}: {figures} ({figures.time_evidence} on {outcome.device_name})")
    if kept := describe_kept_in_bf16(problem, recipe):
        print(f"In BF16: {kept}")
    if problem.emulates(recipe):
        print(f"Emulated: {EMULATED}")
    if routing := describe_routing(problem):
        print(f"Routing: {routing}")
