"""The terminal, tables on it, and commands that the user can paste into it."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from autotune.schema.problem import Problem
from autotune.schema.units import counted, format_bytes


def plain_console(*, stderr: bool) -> Console:
    """Names and paths are the user's, so nothing in them is markup, and a long command stays on one line."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # a file has no edge to wrap at
    return console


def new_table(*headers: str, text: Iterable[str] = ()) -> Table:
    """The columns named in `text` are left-aligned, and wrap if they must."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header in text:
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="right", no_wrap=True)
    return table


def print_table(console: Console, table: Table) -> None:
    console.print()
    for cells in console.render_lines(table, pad=False):
        line = Text.assemble(*((cell.text, cell.style or "") for cell in cells))
        line.rstrip()
        console.print(line)
    console.print()


def describe_job(problem: Problem) -> str:
    model, job = problem.model, problem.job
    adapter = f", {job.adapter} of rank {job.lora_rank}" * (job.adapter != "none")
    adapter += f" on {', '.join(job.lora_targets)}" * bool(adapter and job.lora_targets)
    step = f"{job.global_batch} x {job.seq_len} tokens a step"
    if job.lengths:
        spread = f"{job.lengths.mean:,.0f} tokens on average and {job.lengths.max:,} at most"
        step = (
            f"{step}, packed from sequences of {spread}"
            if job.packing
            else f"{job.global_batch} sequences a step of {spread}"
        )
    return f"{model.name} ({model.parameters:,} parameters){adapter}, {step}"


def describe(problem: Problem) -> str:
    cluster = problem.cluster
    devices = counted(cluster.devices, "CPU rank") if cluster.platform == "cpu" else cluster.label
    return f"{describe_job(problem)}, on {devices} with {format_bytes(cluster.memory_bytes)} each"


def autotune_command() -> str:
    # scripts/run sets this, since its environment is not on the user's PATH.
    return os.environ.get("AUTOTUNE_COMMAND") or executable("autotune")


def executable(name: str) -> str:
    """The bare name if that finds this environment's program, and otherwise its path."""
    ours = Path(sys.executable).parent / name
    found = shutil.which(name)
    if not ours.exists() or (found and ours.samefile(found)):
        return name
    return shlex.quote(str(ours.relative_to(Path.cwd()) if ours.parent.parent.is_relative_to(Path.cwd()) else ours))


def routing_of(problem: Problem) -> str | None:
    """What the figures of a model with experts assume."""
    imbalance = problem.job.expert_imbalance
    if not problem.model.experts:
        return None
    if imbalance is None:
        return "left to the router (job.expert_imbalance=null): predicted as balanced, and a short run misses its drift"
    if imbalance == 1:
        return "held balanced (job.expert_imbalance=1). Real training drifts from that, so state your own, such as 1.3"
    return f"the busiest expert is held at {imbalance:g} times the mean load (job.expert_imbalance)"
