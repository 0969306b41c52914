"""Format sizes, durations and counts for people to read."""

MIB = 2**20
GIB = 2**30
TIB = 2**40


def format_bytes(size_bytes: float) -> str:
    """Return a size in MiB, GiB or TiB, such as "1.50 GiB"."""
    if size_bytes >= 1000 * GIB:
        return f"{size_bytes / TIB:.2f} TiB"
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.2f} GiB"
    return f"{size_bytes / MIB:.1f} MiB"


def format_seconds(duration_s: float) -> str:
    """Return a duration in seconds, or in milliseconds if it is under a second."""
    return f"{duration_s:.2f} s" if duration_s >= 1 else f"{duration_s * 1e3:.1f} ms"


def format_share(share: float) -> str:
    """Return a share as a percentage with up to three significant digits."""
    return f"{100 * share:.3g}%"


def rounded(figure: float) -> str:
    """Return a figure to three significant digits, which is more than a prediction has."""
    text = f"{figure:.3g}"
    return f"{float(text):,.0f}" if figure >= 100 else text


def counted(number: int, noun: str) -> str:
    """Return a count with its noun, such as "1 node" or "2,048 devices"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
