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
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.estimates import notes_on_estimate
    from autotune.display.terminal.shape import print_shapes
    from autotune.inputs.config.request import load_request
    from autotune.planning.shape import shape

    request = load_request(arguments.overrides, config_dir=arguments.config_dir, model_axes=False)
    shapes = shape(request)
    print_notes(notes_on_estimate(request, shapes.original.estimate, shapes.notes))
    if arguments.json:
        print_json(shapes.to_json())
    else:
        print_shapes(shapes)
    return 0
