"""Read the output of nccl-tests or rccl-tests: which collective ran, where, and how fast."""

import re
import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple

Operation = Literal["all_reduce", "ring", "other"]
"""A `ring` is an all-gather or a reduce-scatter."""

# No pattern is tied to the start of a line, where mpirun, srun or kubectl may put a label.
START_OF_A_TEST = re.compile(r"nThread\s+\d+\s+nGpus")
PROGRAM = re.compile(r"Collective test (?:starting|concluded):\s+(\w+?)_perf")
RANK = re.compile(
    r"Rank\s+(?P<rank>\d+)\s+(?:Group\s+(?P<group>\d+)\s+)?Pid\s+\d+\s+on\s+(?P<host>\S+)"
    r"\s+device\s+\d+\s+\[\S*\] *(?P<device>[^\n]*)"
)
# The columns are size, count, type, redop, root, and then time, algbw, busbw and errors, first out
# of place and then in place. Older releases print redop and root only where they apply.
ROW = re.compile(
    r"(?<![\w.])(?P<size>\d{1,15})\s+\d+\s+[a-z]\w+\s+(?:[a-z]+\s+)?(?:-?\d+\s+)?"
    r"(?P<time_us>\d+(?:\.\d+)?)\s+(?P<algbw>\d+\.\d\d)\s+(?P<busbw>\d+\.\d\d)\s+(?P<errors>\S+)"
    r"(?:\s+\S+\s+\S+\s+\S+\s+(?P<errors_in_place>\S+))?"
)
RING_IS_FORCED = re.compile(r"NCCL_ALGO(?: set by environment to |=)ring\s", re.IGNORECASE)
OPERATIONS: dict[str, Operation] = {
    "all_reduce": "all_reduce",
    "all_gather": "ring",
    "reduce_scatter": "ring",
}


class Row(NamedTuple):
    """One line of results, with the figures of its out-of-place half."""

    size_bytes: int
    algbw_gb_per_s: float
    busbw_gb_per_s: float
    skips_the_check_in_place: bool


@dataclass(frozen=True)
class NcclTest:
    """One run of one program, such as all_gather_perf."""

    operation: Operation
    ranks: int
    """The number of ranks, which is 0 if the lines that list them are missing."""
    nodes: int
    groups: int
    """The number of communicators that the ranks were split into."""
    device_name: str
    largest_bytes: int
    busbw_gb_per_s: float
    """The bus bandwidth at that size."""
    ring_is_forced: bool


def parse_tests(text: str) -> list[NcclTest]:
    """Return each test in a log that has any results."""
    parts = START_OF_A_TEST.split(text)
    tests = []
    for before, part in zip(["", *parts], parts, strict=False):
        rows = [row for line in part.splitlines() if (row := _row_in(line))]
        if rows:
            # Newer releases name the program just above the header.
            programs = PROGRAM.findall("\n".join(before.splitlines()[-2:]))
            program = programs[-1] if programs else None
            tests.append(_test_of(part, rows, program))
    return tests


def _row_in(line: str) -> Row | None:
    """Return a line's results, unless it has none, or NCCL's own messages have cut into them."""
    found = ROW.search(line)
    if found is None or not float(found["time_us"]):
        return None
    size_bytes, algbw = int(found["size"]), float(found["algbw"])
    implied_algbw = size_bytes / float(found["time_us"]) / 1e3
    if not algbw or abs(implied_algbw - algbw) > 0.01 + 0.02 * algbw:
        return None
    skips_the_check = found["errors"] != "N/A" and found["errors_in_place"] == "N/A"
    return Row(size_bytes, algbw, float(found["busbw"]), skips_the_check)


def _test_of(text: str, rows: list[Row], program: str | None) -> NcclTest:
    ranks = {found["rank"]: found for found in RANK.finditer(text)}
    largest_bytes = max(row.size_bytes for row in rows)
    largest = [row for row in rows if row.size_bytes == largest_bytes]
    if program:
        operation = OPERATIONS.get(program, "other")
    else:
        operation = _operation_of(largest[0], max(1, len(ranks)))
    return NcclTest(
        operation=operation,
        ranks=len(ranks),
        nodes=len({rank["host"] for rank in ranks.values()}),
        groups=len({rank["group"] for rank in ranks.values()}),
        device_name=next((rank["device"].strip() for rank in ranks.values()), ""),
        largest_bytes=largest_bytes,
        busbw_gb_per_s=statistics.median(row.busbw_gb_per_s for row in largest),
        ring_is_forced=bool(RING_IS_FORCED.search(text)),
    )


def _operation_of(row: Row, ranks: int) -> Operation:
    """Tell the operation of an unnamed test by the factor between its two bandwidths."""
    if row.skips_the_check_in_place:  # as alltoall_perf and sendrecv_perf do
        return "other"
    ring_factor = (ranks - 1) / ranks
    factors: dict[Operation, float] = {
        "all_reduce": 2 * ring_factor,
        "ring": ring_factor,
        "other": 1,
    }
    factor = row.busbw_gb_per_s / row.algbw_gb_per_s
    return min(factors, key=lambda operation: abs(factors[operation] - factor))
