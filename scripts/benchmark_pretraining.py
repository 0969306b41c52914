"""Compare the prior's allocated memory with that of Megatron's and torchtitan's own loops.

    .venv/bin/python scripts/benchmark_pretraining.py [--only PATTERN] [--itemise] [--release NAME]

Each runs as one rank on a fake GPU. That needs g++, and `scripts/setup-targets .venv/targets`.
Exits with 1 if an error is over 5%.
"""

import math
import re
import statistics
import sys
from itertools import islice

from benchmark_common import new_parser, print_header, print_row

from autotune.priors.columns import as_float
from autotune.schema.units import GIB
from autotune.tuning.runners.script_trace.process import TracedRank, Untraced
from pretraining.cases import CASES, FRAMEWORKS, Case
from pretraining.tracing import tracing_process

MAX_ERROR = 0.05
ITEMISED_KINDS = 18


def itemise(case: Case, traced: TracedRank) -> None:
    """Print the largest kinds of tensor at the traced peak, and the parts of the estimate."""
    for kind, size_bytes in islice(traced.kinds.items(), ITEMISED_KINDS):
        print(f"    {size_bytes / GIB:7.3f} {kind}")
    parts = (f"{name} {as_float(size) / GIB:.3f}" for name, size in case.memory.at_peak().items())
    print(f"    between steps {traced.between_steps_bytes / GIB:.3f}; prior: {', '.join(parts)}")


def compare(case: Case, traced: TracedRank | Untraced, *, itemises: bool) -> float:
    """Print the case's row, and return the size of the prior's error."""
    if isinstance(traced, Untraced):
        print_row(case.target, case.name, f"{traced.status}: {traced.reason}", "", "")
        return math.inf
    sizes = sum(traced.in_step.values()), case.estimated_bytes()
    error = sizes[1] / sizes[0] - 1
    print_row(case.target, case.name, *(f"{size / GIB:.2f}" for size in sizes), f"{error:+.1%}")
    if itemises:
        itemise(case, traced)
    return abs(error)


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the cases whose framework or name match this")
    parser.add_argument("--itemise", action="store_true", help="also list what each peak holds")
    parser.add_argument("--release", help="one from scripts/targets/, such as torchtitan-0.4")
    options = parser.parse_args()
    chosen = [case for case in CASES if re.search(options.only, f"{case.target} {case.name}")]
    if not chosen:
        parser.error(f"no case matches --only {options.only}")

    print_header("Framework", "Case", "Traced, GiB", "Prior, GiB", "Error")
    errors = []
    for target in FRAMEWORKS:
        with tracing_process(target, chosen[0].run.problem.cluster, options.release) as process:
            for case in chosen:
                if case.target == target:
                    errors.append(compare(case, case.trace(process), itemises=options.itemise))
    median = statistics.median(errors)
    print(f"\n{len(errors)} cases: median absolute error {median:.1%}, worst {max(errors):.1%}")
    return 0 if max(errors) <= MAX_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
