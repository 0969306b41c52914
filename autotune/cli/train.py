"""Train one recipe for as many steps as asked, and report its speed and memory.

A recipe field that is left open takes its simplest value that is predicted to fit.

examples:
  autotune train sweeps/mine trainer.steps=100     that sweep's winner
  autotune train model=gpt2 recipe.zero=3 recipe.micro_batch=2
  autotune train model=gpt2 --write run.json       then: torchrun --nproc-per-node 2 -m autotune.trainers run.json
"""

import argparse
import json
import sys
from pathlib import Path

from autotune.cli.arguments import add_json, add_overrides
from autotune.schema.errors import AutotuneError, NothingFits
from autotune.schema.outcome_json import run_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--write", type=Path, metavar="FILE", help="do not train; write the run file for torchrun"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.progress import console_observer
    from autotune.display.text.numerics import EMULATED, kept_text
    from autotune.display.text.problem import routing_of
    from autotune.inputs.config.request import load_request
    from autotune.storage.files import write_json
    from autotune.tuning.runners.ray.discovery import ray_gpu_node
    from autotune.tuning.train import choose_run, train

    request = load_request(
        arguments.overrides,
        config_dir=arguments.config_dir,
        one_recipe=True,
        find_ray_node=ray_gpu_node,
    )
    with console_observer(request.problem, every_step=True) as observer:
        if arguments.write:
            chosen, _ = choose_run(request, observer)
            write_json(arguments.write, chosen.to_json())
            observer.status(f"Wrote {chosen.recipe.label} to {arguments.write}.")
        else:
            chosen, outcome = train(request, observer)
    if arguments.write:
        if arguments.json:
            print(json.dumps(chosen.to_json(), indent=2))
        return 0
    if arguments.json:
        print(json.dumps(run_json(chosen, outcome), indent=2))
    elif outcome.figures:
        print(
            f"{chosen.recipe.label}: {outcome.figures} ({outcome.figures.time_evidence} on {outcome.device_name})"
        )
        if kept := kept_text(chosen.problem, chosen.recipe):
            print(f"In BF16: {kept}")
        if chosen.problem.emulates(chosen.recipe):
            print(f"Emulated: {EMULATED}")
        if routing := routing_of(chosen.problem):
            print(f"Routing: {routing}")
    if outcome.status == "oom":
        raise NothingFits(f"{chosen.recipe.label} ran out of memory. {outcome.message}")
    if outcome.status != "ok":
        print(outcome.traceback, end="", file=sys.stderr)
        raise AutotuneError(f"{chosen.recipe.label} ended as {outcome.status}: {outcome.message}")
    return 0
