"""Compare traces of Megatron's own loop with the peak allocated memory of a table's runs.

    .venv/bin/python scripts/benchmark_trace.py TABLE.csv [--only PATTERN] [--sample N] [--itemise]

Each row becomes flags through `export`, and the rank that it measured is traced as `trainer=trace`
does it. That needs a C++ compiler, and `scripts/setup-targets .venv/targets`.
"""

import random
import re
import statistics
import sys
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

from benchmark_common import new_parser, print_header, print_row

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.priors.proxies.memory import workspaces_by_stage
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.run import Run
from autotune.schema.units import GIB
from autotune.tuning.runners.script_trace.process import TracedRank, TracingProcess, Untraced
from pretraining.tracing import trace_export, tracing_process

MAX_ERROR = 0.05
ITEMISED_KINDS = 14
SAMPLE_SEED = 0


class RowTracer:
    """It traces rows. Those that differ only in their device have the same trace."""

    def __init__(self, process: TracingProcess) -> None:
        self._process = process
        self._traces: dict[object, TracedRank | Untraced] = {}

    def trace(self, row: RunRow, notes: str) -> TracedRank | Untraced:
        """Return the trace of the row's measured stage."""
        problem, recipe = with_megatrons_defaults(row.problem), row.recipe
        if "layer_pattern=" in notes:  # Its columns describe a plain transformer.
            return Untraced("unfollowed", "a hybrid whose layers only its notes give")
        flags = ("--transformer-impl", "local") if "local_layers=true" in notes else ()
        key = problem.model, problem.job, problem.cluster.devices, recipe, stage_of(row), flags
        if key not in self._traces:
            run = Run(problem=problem, recipe=recipe, steps=4, warmup_steps=2, text=b"")
            rank = stage_of(row) * problem.cluster.devices // recipe.pp
            try:
                self._traces[key] = trace_export(self._process, run, rank, flags)
            except BadInput as error:
                self._traces[key] = Untraced("unfollowed", f"no export: {error}")
        return self._traces[key]


def with_megatrons_defaults(problem: Problem) -> Problem:
    """Return the problem with GELU and biases in a plain MLP. Tables state neither."""
    model = problem.model
    if model.gated_mlp or model.layer_pattern:
        return problem
    if model.experts:  # Megatron cannot shard experts that have biases.
        return replace(problem, model=replace(model, activation="gelu"))
    biases = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
    return replace(problem, model=replace(model, activation="gelu_tanh", **biases))


def stage_of(row: RunRow) -> int:
    """Return the number of the stage whose memory the row gives."""
    return row.recipe.pp - 1 if row.memory_stage == "last" else 0


def compare(name: str, row: RunRow, traced: TracedRank, *, itemises: bool) -> float:
    """Print the row's line, and return the error of its trace with the workspaces."""
    workspace_bytes = workspaces_by_stage(row.problem, row.recipe)[stage_of(row)]
    peak_bytes = sum(traced.at_peak.values()) + workspace_bytes
    error = peak_bytes / row.allocated_bytes - 1
    sizes = (row.allocated_bytes, peak_bytes, traced.between_steps_bytes + workspace_bytes)
    print_row(name, row.problem.cluster.device, *(f"{s / GIB:.2f}" for s in sizes), f"{error:+.1%}")
    if itemises:
        for kind, size_bytes in islice(traced.kinds.items(), ITEMISED_KINDS):
            print(f"    {size_bytes / GIB:7.3f} {kind}")
    return error


def summary(errors: list[float]) -> str:
    """Return the count, the median and worst sizes of the errors, and the share within 5%."""
    sizes = [abs(error) for error in errors]
    within = sum(size <= MAX_ERROR for size in sizes)
    return (
        f"{len(sizes)} rows, median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}, "
        f"{within} ({within / len(sizes):.0%}) within {MAX_ERROR:.0%}"
    )


def measured_rows(path: Path, pattern: str) -> list[tuple[RunRow, str]]:
    """Return the Megatron rows that have an allocated peak and match, each with its notes."""
    table, rows = read_run_table(path, find_presets(None))
    chosen = []
    for cells, row in zip(table.rows, rows, strict=True):
        notes = dict(zip(table.columns, cells, strict=False)).get("notes", "")
        is_measured = isinstance(row, RunRow) and row.allocated_bytes
        if is_measured and row.problem.framework.target == "megatron" and re.search(pattern, notes):
            if "local_layers=true" in notes and row.problem.model.experts:  # no grouped GEMM
                row = replace(row, recipe=replace(row.recipe, expert_kernel="loop"))
            chosen.append((row, notes))
    return chosen


def main() -> int:
    """Print the table, and return 1 if the median error is over 5%."""
    parser = new_parser(__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--only", default="", help="the rows whose notes match this")
    parser.add_argument("--sample", type=int, help="take this many rows, at random with a seed")
    parser.add_argument("--itemise", action="store_true", help="also list what each peak holds")
    options = parser.parse_args()
    rows = measured_rows(options.table, options.only)
    if not rows:
        parser.error(f"{options.table} has no such row of Megatron's with peak_allocated_gib")
    if options.sample:
        rows = random.Random(SAMPLE_SEED).sample(rows, min(options.sample, len(rows)))

    print_header("Row", "Device", "Measured, GiB", "Traced, GiB", "Between steps, GiB", "Error")
    errors: dict[str, list[float]] = {"Local layers": [], "Transformer Engine": []}
    untraced = Counter[str]()
    with tracing_process("megatron", rows[0][0].problem.cluster) as process:
        tracer = RowTracer(process)
        for row, notes in rows:
            case = re.search(r"case=([^;]*)", notes)
            traced = tracer.trace(row, notes)
            if isinstance(traced, Untraced):
                untraced[f"{traced.status}: {traced.reason}"] += 1
                continue
            name = case[1] if case else row.recipe.label
            layers = "Local layers" if "local_layers=true" in notes else "Transformer Engine"
            errors[layers].append(compare(name, row, traced, itemises=options.itemise))
    print()
    for reason, count in untraced.most_common():
        print(f"{count} not traced, {reason}")
    errors["All"] = [error for of_layers in errors.values() for error in of_layers]
    for layers in filter(errors.get, errors):
        print(f"{layers}: {summary(errors[layers])}")
    return 0 if errors["All"] and statistics.median(map(abs, errors["All"])) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
