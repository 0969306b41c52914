"""Run the search on each group of a run table, in place of hardware. A row's outcome is revealed once it is picked.

examples:
  autotune replay runs.csv
  autotune replay runs.csv search.trials=20 search.sampler=tpe --json
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_config_dir, add_json
from autotune.schema.units import counted

if TYPE_CHECKING:
    from autotune.planning.replay import Replay

NEAR_THE_BEST = 0.02
MOST_ROWS_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, metavar="RUNS.csv", help="a run table, or - for standard input"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="search.KEY=VALUE", help="settings of the search"
    )
    add_config_dir(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.inputs.config.search import load_replay_settings
    from autotune.planning.replay import replay

    settings = load_replay_settings(arguments.overrides, arguments.config_dir)
    replays = replay(
        arguments.table, settings, ConsoleObserver(every_step=False), arguments.config_dir
    )
    if arguments.json:
        print(json.dumps({"groups": [each.to_json() for each in replays]}, indent=2))
    else:
        _print_replays([each for each in replays if each.order])
    return 0


def _print_replays(replays: Sequence["Replay"]) -> None:
    from autotune.display.terminal.console import new_table, plain_console, print_table

    near = f"within {NEAR_THE_BEST:.0%}"
    headers = (
        "group",
        "candidates",
        f"trials until\n{near}",
        "OOMs",
        "short of\nthe best",
        "rows in the order tried",
    )
    table, console = (
        new_table(*headers, text=[headers[0], headers[-1]]),
        plain_console(stderr=False),
    )
    for each in replays:
        regrets = each.regrets()
        table.add_row(
            each.group,
            f"{len(each.candidates):,}",
            str(each.trials_until(NEAR_THE_BEST) or "-"),
            str(each.ooms),
            f"{regrets[-1]:.1%}" if regrets else "-",
            " ".join(map(str, each.order[:MOST_ROWS_SHOWN]))
            + " ..." * (len(each.order) > MOST_ROWS_SHOWN),
        )
    print_table(console, table)
    counts = [count for each in replays if (count := each.trials_until(NEAR_THE_BEST))]
    after = (
        f", after {statistics.mean(counts):.1f} trials on average and {max(counts)} at worst"
        if counts
        else ""
    )
    console.print(
        f"{len(counts):,} of {counted(len(replays), 'group')} came {near} of their best speed{after}."
    )
