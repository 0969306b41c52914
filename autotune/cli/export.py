"""Write a recipe as a framework's config, with a launch script and a Slurm script.

It takes a sweep's winner, or else the recipe that `plan` ranks first in that framework. What the
framework cannot express exactly is refused.

examples:
  autotune export sweeps/mine --to megatron        into sweeps/mine/export/megatron
  autotune export model=llama3-70b cluster=h100 cluster.devices=64 --to torchtitan
  autotune export model=llama3-8b cluster=rtx4090 job.adapter=qlora --to transformers out=launch
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json
from autotune.frameworks import TARGET_NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--to",
        metavar="TARGET",
        help=f"one of {', '.join(TARGET_NAMES)}; by default, that of framework=",
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.api import export
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.export import print_export

    exported = export(*arguments.overrides, config_dir=arguments.config_dir, to=arguments.to)
    print_notes(exported.notes)
    if arguments.json:
        print_json(exported.to_json())
    else:
        print_export(exported)
    return 0
