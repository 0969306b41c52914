"""Propose model shapes within 3% of the parameter count that train faster on this hardware.

examples:
  autotune shape model=gpt3-2.7b cluster=a100-80gb
  autotune shape model=qwen3-30b-a3b cluster=h100 cluster.devices=32 framework=megatron
"""

import argparse
import json
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_json, add_overrides

if TYPE_CHECKING:
    from autotune.planning.shape import Shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.estimates import (
        notes_on_export,
        notes_without_history,
        print_notes,
    )
    from autotune.inputs.config.request import load_request
    from autotune.planning.shape import shape

    request = load_request(arguments.overrides, config_dir=arguments.config_dir, model_axes=False)
    shapes = shape(request)
    print_notes(
        [*notes_without_history(request), *notes_on_export(request, shapes.original.estimate)]
    )
    if arguments.json:
        print(json.dumps(shapes.to_json(), indent=2))
    else:
        _print_shapes(shapes)
    return 0


def _print_shapes(shapes: "Shapes") -> None:
    from autotune.display.terminal.console import new_table, plain_console, print_table
    from autotune.display.terminal.estimates import (
        SPEED_HEADER,
        print_doubts,
        print_line,
        print_problem,
        speed_cell,
    )

    console, original = plain_console(stderr=False), shapes.original
    print_problem(console, original.estimate.problem)
    console.print(
        f"{shapes.shapes_scored} other shapes, each with its own best recipe. Every figure is predicted."
    )
    table = new_table(
        "gain", "shape", "parameters", SPEED_HEADER, "MFU", "recipe", text=["shape", "recipe"]
    )
    for each in [*shapes.faster, original]:
        changes = " ".join(f"{name}={size}" for name, size in each.changes.items()) or "as given"
        cells = (
            f"{each.parameter_change:+.1%}",
            speed_cell(each.estimate),
            f"{each.estimate.mfu:.1%}",
        )
        table.add_row(f"{each.gain:+.1%}", changes, *cells, each.estimate.label)
    print_table(console, table)
    if shapes.faster:
        print_line(
            console,
            "Fastest",
            " ".join(f"model.{name}={size}" for name, size in shapes.faster[0].changes.items()),
        )
        print_line(
            console,
            "Caution",
            "another shape is another model, and only its speed is predicted, not its loss",
        )
    else:
        print_line(console, "Keep it", "no similar shape is faster here")
    print_doubts(console, [original.estimate])
