"""A bounded part of a log file of any size."""

from pathlib import Path

from autotune.schema.units import format_bytes


def excerpt_of(path: Path, most_bytes: int) -> str:
    """Return a file's text. Of a longer file than `most_bytes`, return its start and its end."""
    left_out_bytes = path.stat().st_size - most_bytes
    with path.open("rb") as file:
        if left_out_bytes <= 0:
            return file.read(most_bytes).decode(errors="replace")
        start = file.read(most_bytes // 2)
        file.seek(len(start) + left_out_bytes)
        end = file.read(most_bytes - len(start))
    gap = f"\n[autotune left out {format_bytes(left_out_bytes)} here]\n"
    return start.decode(errors="replace") + gap + end.decode(errors="replace")
