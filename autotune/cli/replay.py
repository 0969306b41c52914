"""Run the search on each group of a run table, in place of hardware.

A row's outcome is revealed once it is picked.

examples:
  autotune replay runs.csv
  autotune replay runs.csv search.trials=20 search.sampler=tpe --json
"""

import argparse

from autotune.cli.arguments import add_config_dir, add_json, add_run_table
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_table(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="search.KEY=VALUE", help="settings of the search"
    )
    add_config_dir(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.api import replay
    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.display.terminal.replay import print_replays

    replays = replay(
        arguments.table,
        *arguments.overrides,
        config_dir=arguments.config_dir,
        observer=ConsoleObserver(every_step=False),
    )
    if arguments.json:
        print_json(replays.to_json())
    else:
        print_replays(replays.groups)
    return 0
