"""Rank recipes by the prior alone. It needs no hardware, and takes about a second.

Lists of clusters or sizes compare them. With job.tokens and a price, it gives days, cost and
energy. cluster.devices=min finds the fewest devices that fit, or that finish within job.days.

examples:
  autotune plan cluster=h100 -- axolotl train lora.yaml      from its config, without running it
  autotune plan model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 framework=megatron
  autotune plan model=llama3-8b cluster=h100,mi300x cluster.devices=8,16,32,64 job.tokens=1e12
  autotune plan model=llama3-70b cluster=h100 cluster.devices=min job.tokens=2T job.days=30
  autotune plan model=qwen3-8b cluster=offer-a.yaml,offer-b.yaml job.tokens=2e10 job.adapter=lora
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.console import new_console, print_lines, print_notes
    from autotune.display.terminal.plan import print_plan
    from autotune.display.text.duration import fewest_sentence
    from autotune.display.text.lines import under_heading
    from autotune.inputs.commands.request import load_plan_requests
    from autotune.planning.fewest_devices import with_the_number
    from autotune.planning.largest import with_the_size
    from autotune.planning.plan import plan

    requests = load_plan_requests(arguments.overrides, arguments.command, arguments.config_dir)
    result = plan(requests)
    sentences = [fewest_sentence(answer) for answer in result.fewest]
    print_notes(result.notes)
    if arguments.json:
        print_notes(f"{sentence}." for sentence in sentences)
        print_json(result.to_json())
    else:
        config_dir = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
        words = with_the_number(arguments.overrides, result.fewest)
        words = with_the_size(words, result.largest)
        if sentences:
            console = new_console()
            print_lines(console, under_heading("Fewest", sentences), "bold green")
            console.print()
        print_plan(result, [*words, *config_dir], arguments.command or ())
    return 0
