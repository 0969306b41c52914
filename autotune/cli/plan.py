"""Rank recipes by the prior alone. It needs no hardware, and takes about a second.

Lists of clusters or sizes compare them. With job.tokens and a price, it gives days, cost and
energy.

examples:
  autotune plan cluster=h100 -- axolotl train lora.yaml      from its config, without running it
  autotune plan model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 framework=megatron
  autotune plan model=llama3-8b cluster=h100,mi300x cluster.devices=8,16,32,64 job.tokens=1e12
  autotune plan model=qwen3-8b cluster=offer-a.yaml,offer-b.yaml job.tokens=2e10 job.adapter=lora
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.plan import print_plan
    from autotune.inputs.commands.request import load_plan_requests
    from autotune.planning.plan import plan

    result = plan(load_plan_requests(arguments.overrides, arguments.command, arguments.config_dir))
    print_notes(result.notes)
    if arguments.json:
        print_json(result.to_json())
    else:
        config_dir = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
        print_plan(result, [*arguments.overrides, *config_dir], arguments.command or ())
    return 0
