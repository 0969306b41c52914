"""Print the model shapes that would train faster, above the one that was given."""

from autotune.display.terminal.console import (
    new_console,
    print_line,
    print_lines,
)
from autotune.display.terminal.recipe_table import RECIPE, print_recipe_table
from autotune.display.text.predictions import (
    SPEED_HEADER,
    caveat_lines,
    evidence_sentence,
    speed_cell,
)
from autotune.display.text.problem import problem_sentence
from autotune.display.text.recipes import estimate_names
from autotune.display.text.section import TextTable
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
    print_recipe_table(console, _shapes_table(shapes, names))
    if shapes.faster:
        overrides = [f"model.{name}={size}" for name, size in shapes.faster[0].changes.items()]
        print_line(console, "Fastest", " ".join(overrides))
        caution = "another shape is another model, and only its speed is predicted, not its loss"
        print_line(console, "Caution", caution)
    else:
        print_line(console, "Keep it", "no similar shape is faster here")
    print_lines(console, caveat_lines([original]))


def _shapes_table(shapes: Shapes, recipe_names: list[str]) -> TextTable:
    headers = "gain", "shape", "parameters", SPEED_HEADER, "MFU", RECIPE
    rows = [
        [
            f"{shape.gain:+.1%}",
            " ".join(f"{name}={size}" for name, size in shape.changes.items()) or "as given",
            f"{shape.parameter_change:+.1%}",
            speed_cell(shape.estimate),
            f"{shape.estimate.mfu:.1%}",
            recipe,
        ]
        for shape, recipe in zip([*shapes.faster, shapes.original], recipe_names, strict=True)
    ]
    return TextTable(headers=headers, rows=rows, text_columns=["shape", RECIPE])
