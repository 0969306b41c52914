"""Rank recipes by the prior alone. It needs no hardware, and takes about a second.

Lists of clusters or sizes compare them. With job.tokens and a price, it gives days, cost and
energy. cluster.devices=min finds the fewest devices that fit, or that finish within job.days.
A list on a job key compares jobs, and one on a figure of the cluster shows what more of it buys.

examples:
  autotune plan cluster=h100 -- axolotl train lora.yaml      from its config, without running it
  autotune plan model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=8192 framework=megatron
  autotune plan model=llama3-8b cluster=h100,mi300x cluster.devices=8,16,32,64 job.tokens=1e12
  autotune plan model=qwen3-8b cluster=g5.12xlarge job.adapter=lora,qlora,full
  autotune plan model=llama3-8b cluster=h100 cluster.memory=40GiB,80GiB,160GiB
  autotune plan model=llama3-70b cluster=h100 cluster.devices=min job.tokens=2T job.days=30
  autotune plan model=qwen3-8b job.adapter=lora job.tokens=200M plan.prices=offers.csv
  autotune plan model=llama3-8b cluster=rtx4090 job.adapter=qlora job.seq_len=max
  autotune plan model=Qwen/Qwen3-8B cluster=h100 job.adapter=lora job.dataset=chats.jsonl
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
    from autotune.display.text.lines import under_heading
    from autotune.display.text.row_names import fewest_sentences
    from autotune.inputs.commands.request import load_plan_requests
    from autotune.planning.fewest_devices import with_the_number
    from autotune.planning.largest import with_the_size
    from autotune.planning.plan import plan

    requests = load_plan_requests(arguments.overrides, arguments.command, arguments.config_dir)
    result = plan(requests)
    sentences = fewest_sentences(result)
    print_notes(result.notes)
    if arguments.json:
        print_notes(f"{sentence}." for sentence in sentences)
        print_json(result.to_json())
    else:
        config_dir = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
        words = arguments.overrides
        if not result.compared_keys:  # One job's number would not hold for the others.
            words = with_the_size(with_the_number(words, result.fewest), result.largest)
        if sentences:
            console = new_console()
            print_lines(console, under_heading("Fewest", sentences), "bold green")
            console.print()
        print_plan(result, [*words, *config_dir], arguments.command or ())
    return 0
