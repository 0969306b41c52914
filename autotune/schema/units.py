"""Sizes and durations as people read them."""

MIB = 2**20
GIB = 2**30
TIB = 2**40


def format_bytes(size_bytes: float) -> str:
    if size_bytes >= 1000 * GIB:
        return f"{size_bytes / TIB:.2f} TiB"
    return f"{size_bytes / GIB:.2f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.1f} MiB"


def format_seconds(duration_s: float) -> str:
    return f"{duration_s:.2f} s" if duration_s >= 1 else f"{duration_s * 1e3:.1f} ms"


def format_share(share: float) -> str:
    return f"{100 * share:.3g}%"


def rounded(figure: float) -> str:
    """Three significant digits, which is already more than a prediction has."""
    return f"{float(f'{figure:.3g}'):,.0f}" if figure >= 100 else f"{figure:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
