"""How the time and memory of `autotune predict` grow with a run table's rows.

.venv/bin/python scripts/benchmark_tables.py [--rows 100000]
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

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


def cost(rows: int) -> tuple[float, float]:
    """CPU seconds and the peak of resident KiB."""
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "runs.csv")).open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*SHAPE, *CHOICES])
            writer.writerows(
                [*SHAPE.values(), *map(chance.choice, CHOICES.values())] for _ in range(rows)
            )
        process = subprocess.Popen(
            [sys.executable, "-m", "autotune", "predict", path], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, status
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    (few_s, few_kib), (many_s, many_kib) = cost(rows // 10), cost(rows)
    print(
        f"{rows:,} rows take {many_s:.0f} CPU seconds and {many_kib / 2**10:.0f} MiB: "
        f"{many_s / few_s:.1f}x the time and {many_kib / few_kib:.1f}x the memory of a tenth as many."
    )


if __name__ == "__main__":
    main()
