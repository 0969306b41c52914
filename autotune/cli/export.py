"""Write a recipe as a framework's config, with a launch script and a Slurm script.

It takes a sweep's winner, or else the recipe that `plan` ranks first in that framework. What the framework cannot
express exactly is refused.

examples:
  autotune export sweeps/mine --to megatron        into sweeps/mine/export/megatron
  autotune export model=llama3-70b cluster=h100 cluster.devices=64 --to torchtitan
  autotune export model=llama3-8b cluster=rtx4090 job.adapter=qlora --to transformers out=launch
"""

import argparse
import json
import shlex
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_json, add_overrides
from autotune.schema.units import format_bytes, rounded

if TYPE_CHECKING:
    from autotune.planning.export import Exported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--to",
        metavar="TARGET",
        help="torchtitan, megatron, deepspeed, transformers or native; by default, framework=",
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.estimates import print_notes
    from autotune.inputs.config.request import load_request
    from autotune.planning.export import export

    exported = export(
        load_request(
            arguments.overrides, config_dir=arguments.config_dir, one_recipe=True, reads_text=False
        ),
        arguments.to,
    )
    print_notes(exported.notes)
    if arguments.json:
        print(json.dumps(exported.to_json(), indent=2))
    else:
        _print(exported)
    return 0


def _print(exported: "Exported") -> None:
    from autotune.display.terminal.console import describe, plain_console
    from autotune.display.terminal.estimates import print_line
    from autotune.frameworks.launch import LAUNCH, SLURM

    console, estimate = plain_console(stderr=False), exported.estimate
    problem, prediction = estimate.problem, estimate.prediction
    console.print(f"{describe(problem)}.\n")
    print_line(console, "Recipe", f"{estimate.label}, for {exported.release}", "bold green")
    figures = f"{rounded(prediction.tokens_per_s_per_device)} tokens/s/device, peak {format_bytes(prediction.peak_bytes)}"
    print_line(console, "Predicted", f"{figures}, in {problem.framework.name}")
    print_line(console, "Wrote", f"{exported.out}: {', '.join(exported.files)}")
    for heading, lines, style in (
        ("To do", exported.launch.changes, None),
        ("Warning", exported.warnings, "yellow"),
    ):
        for index, line in enumerate(lines):
            print_line(console, "" if index else heading, line, style)
    launch, slurm = (shlex.quote(str(exported.out / name)) for name in (LAUNCH, SLURM))
    nodes = problem.cluster.nodes
    console.print("\nNext:", style="bold")
    if nodes > 1:
        console.print(f"  # on each of the {nodes} nodes, with its own NODE_RANK", style="dim")
    console.print(
        f"  {'MASTER_ADDR=HOST NODE_RANK=0 ' * (nodes > 1)}bash {launch} {exported.launch.example}"
    )
    console.print("  # or under Slurm", style="dim")
    console.print(f"  sbatch {slurm} {exported.launch.example}")
