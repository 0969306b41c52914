"""Read a bounded part of a log file of any size."""

from pathlib import Path

from autotune.schema.units import format_bytes


def excerpt_of(path: Path, max_bytes: int) -> str:
    """Return a file's text, or only its start and its end if it is over `max_bytes`."""
    left_out_bytes = path.stat().st_size - max_bytes
    with path.open("rb") as file:
        if left_out_bytes <= 0:
            return file.read(max_bytes).decode(errors="replace")
        start = file.read(max_bytes // 2)
        file.seek(len(start) + left_out_bytes)
        end = file.read(max_bytes - len(start))
    gap = f"\n[autotune left out {format_bytes(left_out_bytes)} here]\n"
    return start.decode(errors="replace") + gap + end.decode(errors="replace")
