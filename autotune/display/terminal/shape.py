"""Print the model shapes that would train faster, above the one that was given."""

from rich.table import Table

from autotune.display.terminal.console import (
    new_console,
    new_table,
    print_line,
    print_lines,
    print_table,
)
from autotune.display.text.predictions import (
    SPEED_HEADER,
    caveat_lines,
    evidence_sentence,
    speed_cell,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.recipes import estimate_names
from autotune.frameworks.vocabulary import uses_tool_keys
from autotune.planning.shape import Shapes


def print_shapes(shapes: Shapes) -> None:
    """Print the result of `autotune shape`."""
    console = new_console()
    original = shapes.original.estimate
    console.print(problem_sentence(original.problem))
    console.print(
        f"{shapes.shapes_scored} other shapes, each with its own best recipe. "
        f"{evidence_sentence([original])}"
    )
    shared, names = estimate_names([shape.estimate for shape in [*shapes.faster, shapes.original]])
    if shared:
        console.print(shared)
    print_table(console, _shapes_table(shapes, names))
    if shapes.faster:
        overrides = [f"model.{name}={size}" for name, size in shapes.faster[0].changes.items()]
        print_line(console, "Fastest", " ".join(overrides))
        caution = "another shape is another model, and only its speed is predicted, not its loss"
        print_line(console, "Caution", caution)
    else:
        print_line(console, "Keep it", "no similar shape is faster here")
    print_lines(console, caveat_lines([original]))


def _shapes_table(shapes: Shapes, recipe_names: list[str]) -> Table:
    headers = "gain", "shape", "parameters", SPEED_HEADER, "MFU", "recipe"
    table = new_table(*headers, text=["shape", "recipe"])
    if uses_tool_keys(shapes.original.estimate.problem):  # Those keys need the room.
        sizes = [
            f"{name}={size}" for shape in shapes.faster for name, size in shape.changes.items()
        ]
        table.columns[headers.index("shape")].max_width = max(map(len, sizes), default=None)
    for shape, recipe in zip([*shapes.faster, shapes.original], recipe_names, strict=True):
        changes = " ".join(f"{name}={size}" for name, size in shape.changes.items())
        table.add_row(
            f"{shape.gain:+.1%}",
            changes or "as given",
            f"{shape.parameter_change:+.1%}",
            speed_cell(shape.estimate),
            f"{shape.estimate.mfu:.1%}",
            recipe,
        )
    return table
