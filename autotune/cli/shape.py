"""Propose model shapes within 3% of the parameter count that train faster on this hardware.

examples:
  autotune shape model=gpt3-2.7b cluster=a100-80gb
  autotune shape model=qwen3-30b-a3b cluster=h100 cluster.devices=32 framework=megatron
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.api import shape
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.shape import print_shapes

    shapes = shape(*arguments.overrides, config_dir=arguments.config_dir)
    print_notes(shapes.notes)
    if arguments.json:
        print_json(shapes.to_json())
    else:
        print_shapes(shapes)
    return 0
