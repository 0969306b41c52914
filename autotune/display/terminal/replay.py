"""Print a replay: how soon the search came near the best row of each group."""

import statistics
from collections.abc import Sequence

from rich.table import Table

from autotune.display.terminal.console import new_console, new_table, print_table
from autotune.planning.replay_results import Replay
from autotune.schema.units import counted

NEAR_THE_BEST = 0.02
WITHIN = f"within {NEAR_THE_BEST:.0%}"
MOST_ROWS_SHOWN = 12


def print_replays(replays: Sequence[Replay]) -> None:
    """Print the result of `autotune replay`. A group in which nothing was tried is left out."""
    console = new_console()
    searched = [replay for replay in replays if replay.order]
    print_table(console, _groups_table(searched))
    trials_needed = [replay.trials_until(NEAR_THE_BEST) for replay in searched]
    counts = [count for count in trials_needed if count]
    text = f"{len(counts):,} of {counted(len(searched), 'group')} came {WITHIN} of their best speed"
    if counts:
        mean = statistics.mean(counts)
        text += f", after {mean:.1f} trials on average and {max(counts)} at worst"
    console.print(f"{text}.")


def _groups_table(replays: Sequence[Replay]) -> Table:
    order_header = "rows in the order tried"
    table = new_table(
        "group",
        "candidates",
        f"trials until\n{WITHIN}",
        "OOMs",
        "short of\nthe best",
        order_header,
        text=["group", order_header],
    )
    for replay in replays:
        regrets = replay.regrets()
        order = " ".join(map(str, replay.order[:MOST_ROWS_SHOWN]))
        if len(replay.order) > MOST_ROWS_SHOWN:
            order += " ..."
        table.add_row(
            replay.group,
            f"{len(replay.candidates):,}",
            str(replay.trials_until(NEAR_THE_BEST) or "-"),
            str(replay.ooms),
            f"{regrets[-1]:.1%}" if regrets else "-",
            order,
        )
    return table
