"""Record a trial that `autotune ask` handed out, from its log.

The log gives its steps and memory, or that it ran out of memory or crashed. A log that is empty,
still growing or another trial's is refused, and the trial stays open.

examples:
  autotune tell sweeps/mine 3 slurm-4711.out
  kubectl logs job/trial-3 | autotune tell sweeps/mine 3 -
  autotune tell sweeps/mine 3 killed.log --ended
"""

import argparse
import sys
from contextlib import redirect_stdout

from autotune.cli.arguments import add_json
from autotune.cli.ask import print_ending, trials_named
from autotune.cli.output import print_json
from autotune.inputs.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", metavar="SWEEP", help="the sweep's folder")
    parser.add_argument("number", metavar="NUMBER", type=int, help="the trial's number")
    parser.add_argument("log", metavar="LOG", help="the trial's output, or - for standard input")
    parser.add_argument(
        "--ended", action="store_true", help="the run is over, though its log does not show that"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.report.sweep import write_sweep_report
    from autotune.display.terminal.console import autotune_command
    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.display.text.paths import shown_path
    from autotune.inputs.config.stored_plugins import plugins_beside
    from autotune.schema.plugin import config_dir_of
    from autotune.schema.sweep_files import CONFIG
    from autotune.tuning.handout.tell import tell

    observer = ConsoleObserver(every_step=False)
    with redirect_stdout(sys.stderr):  # Standard output is for the answer alone.
        told = tell(
            user_path(arguments.sweep),
            arguments.number,
            arguments.log,
            observer,
            write_sweep_report,
            has_ended=arguments.ended,
        )
    if arguments.json:
        print_json(told.to_json())
    if told.result:
        print_ending(told.result, as_json=arguments.json)
    elif told.trial and not arguments.json:
        text = f"Trial {told.trial.number} is recorded as {told.trial.outcome.status}"
        if told.waiting:
            text += f", and {trials_named(told.waiting)} still out"
        ask = f"{autotune_command()} ask {shown_path(told.out)}"
        if config_dir := config_dir_of(plugins_beside(told.out / CONFIG)):
            ask += f" --config-dir {shown_path(config_dir)}"
        print(f"{text}. Next: {ask}")
    return 0
