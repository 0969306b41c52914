"""Print an export: the recipe, the files that were written, and how to launch them."""

import shlex

from autotune.display.terminal.console import new_console, print_line, print_lines, print_next
from autotune.display.text.launch import NextCommand
from autotune.display.text.lines import under_heading
from autotune.display.text.problem import describe_framework, describe_problem
from autotune.frameworks.launch import LAUNCH, SLURM
from autotune.planning.export import Exported
from autotune.schema.units import format_bytes, rounded


def print_export(exported: Exported) -> None:
    """Print the result of `autotune export`."""
    console = new_console()
    estimate = exported.estimate
    problem, prediction = estimate.problem, estimate.prediction
    console.print(f"{describe_problem(problem)}.\n")
    print_line(console, "Recipe", f"{estimate.name}, for {exported.release}", "bold green")
    predicted = (
        f"{rounded(prediction.tokens_per_s_per_device)} tokens/s/device, "
        f"peak {format_bytes(prediction.peak_bytes)}, in {describe_framework(problem.framework)}"
    )
    print_line(console, "Predicted", predicted)
    print_line(console, "Wrote", f"{exported.out}: {', '.join(exported.files)}")
    print_lines(console, under_heading("To do", exported.launch.changes))
    print_lines(console, under_heading("Warning", exported.warnings), "yellow")
    print_next(console, _next_commands(exported))


def _next_commands(exported: Exported) -> list[NextCommand]:
    bash = exported.launch.example_command(f"bash {shlex.quote(str(exported.out / LAUNCH))}")
    sbatch = exported.launch.example_command(f"sbatch {shlex.quote(str(exported.out / SLURM))}")
    nodes = exported.estimate.problem.cluster.nodes
    purpose = ""
    if nodes > 1:
        purpose = f"on each of the {nodes} nodes, with its own NODE_RANK"
        bash = f"MASTER_ADDR=HOST NODE_RANK=0 {bash}"
    return [(purpose, bash), ("or under Slurm", sbatch)]
