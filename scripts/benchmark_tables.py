"""Measure how the time and memory of `autotune predict` grow with a run table's rows.

.venv/bin/python scripts/benchmark_tables.py [--rows 100000]
"""

import csv
import random
import tempfile
from pathlib import Path

from benchmark_common import new_parser, resources_used_by

SHAPE = {"hidden": 4096, "heads": 32, "ffn_hidden": 11008, "vocab": 32000, "global_batch": 512}
CHOICES: dict[str, list[object]] = {
    "layers": list(range(8, 65, 4)),
    "seq_len": [1024, 2048, 4096, 8192],
    "device": ["a100-80gb", "h100"],
    "devices": [8, 16, 32, 64],
    "tp": [1, 2, 4],
    "micro_batch": [1, 2, 4],
    "zero": [0, 1, 2, 3],
    "recompute": ["none", "selective", "full"],
}


def cost_of_predicting(rows: int) -> tuple[float, float]:
    """Return the CPU-seconds and the peak resident KiB that a table of random rows takes."""
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.csv")
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*SHAPE, *CHOICES])
            for _ in range(rows):
                writer.writerow([*SHAPE.values(), *map(generator.choice, CHOICES.values())])
        usage = resources_used_by(["predict", path])
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main() -> None:
    """Print the cost of the table, beside that of one with a tenth of its rows."""
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    few_s, few_kib = cost_of_predicting(rows // 10)
    many_s, many_kib = cost_of_predicting(rows)
    print(
        f"{rows:,} rows take {many_s:.0f} CPU-seconds and {many_kib / 2**10:.0f} MiB: "
        f"{many_s / few_s:.1f}x the time and {many_kib / few_kib:.1f}x the memory "
        "of a tenth as many."
    )


if __name__ == "__main__":
    main()
