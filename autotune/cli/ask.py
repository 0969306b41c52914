"""Print the next trial's number and command, for your own scheduler or terminal. Run nothing.

It takes the settings of `autotune sweep`, and needs no GPU. Run the command, keep its output, and
give that to `autotune tell`. Several trials may be out at once. The last answer names the winner.

examples:
  autotune ask cluster=h100 -- torchrun --nproc-per-node 8 pretrain_gpt.py --num-layers 32 ...
  autotune ask -- trl sft --config sft.yaml
  autotune ask model=llama3-8b cluster=h100 out=sweeps/mine --json
  autotune ask sweeps/mine                  the next trial of a sweep that has begun
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json
from autotune.cli.sweep import no_winner_error
from autotune.schema.result import SweepResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.report.sweep import write_sweep_report
    from autotune.display.terminal.console import autotune_command
    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.display.text.paths import shown_path
    from autotune.tuning.handout.ask import ask

    observer = ConsoleObserver(every_step=False)
    with redirect_stdout(sys.stderr):  # Standard output is for the answer alone.
        asked = ask(
            arguments.overrides,
            arguments.command,
            arguments.config_dir,
            observer,
            write_sweep_report,
        )
    if arguments.json:
        print_json(asked.to_json())
    elif asked.command:
        print(f"# trial {asked.number}\n{asked.command}", flush=True)

    tell = f"{autotune_command()} tell {shown_path(asked.out)}"
    if asked.command:
        observer.status(f"Run it with its output in a log. Then: {tell} {asked.number} LOG")
    elif asked.result:
        print_ending(asked.result, as_json=arguments.json)
        if asked.result.best is None:
            raise no_winner_error(
                asked.result, retry="`autotune sweep`, or `ask` with another out=,"
            )
    else:
        observer.status(
            f"There is no trial to hand out until {trials_named(asked.waiting)} told: "
            f"{tell} {asked.waiting[0]} LOG\n"
            "Each one's command is kept in the sweep's folder, as command.txt."
        )
    return 0


def print_ending(result: SweepResult, *, as_json: bool) -> None:
    """Print the sweep's summary, on standard error if standard output has the JSON."""
    from autotune.display.terminal.sweep import print_summary

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        print_summary(result)


def trials_named(numbers: Sequence[int]) -> str:
    """Return the trials as the subject of a sentence, such as "trials 1, 2 are"."""
    listed = ", ".join(map(str, numbers))
    return f"trial {listed} is" if len(numbers) == 1 else f"trials {listed} are"
