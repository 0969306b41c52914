"""Print the composed config, with every setting's final value.

examples:
  autotune config
  autotune config model=llama3-8b cluster=h100 > mine.yaml     then: autotune sweep mine.yaml
"""

import argparse
import sys

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.inputs.config.resolved import resolve_config

    config = resolve_config(arguments.overrides, arguments.config_dir)
    for note in config.notes:
        print(f"note: {note}", file=sys.stderr)
    if arguments.json:
        print_json(config.to_json())
    else:
        print(config.to_yaml(), end="")
    return 0
