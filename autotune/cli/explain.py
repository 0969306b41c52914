"""Show where one recipe's memory and time go, or why it ran out of memory.

A recipe field that is not named has the framework's default value. With the log of a crash, it
names the cause and the smallest edit that fits.

examples:
  autotune explain --log crash.log -- trl sft --config sft.yaml      why it ran out of memory
  autotune explain lora.yaml cluster=h100          a fine-tuning tool's config, before it runs
  autotune explain model=llama3-8b cluster=h100 cluster.devices=8 recipe.zero=3 recipe.micro_batch=2
  autotune explain sweeps/mine                     that sweep's winner
  autotune explain sweeps/mine search.history=sweeps/mine     corrected by its trials
"""

import argparse
from pathlib import Path

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    parser.add_argument(
        "--log",
        type=Path,
        metavar="FILE",
        help="the output of a run that ran out of memory, or - for standard input",
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.explain import print_explanation
    from autotune.planning.explain import explain_settings

    explanation = explain_settings(
        arguments.overrides, arguments.command, arguments.config_dir, arguments.log
    )
    print_notes(explanation.notes)
    if arguments.json:
        print_json(explanation.to_json())
    else:
        print_explanation(explanation)
    return 0
