"""Write one HTML page that needs no network, for a sweep or for a plan.

Each sweep writes its own as report.html. Nothing is run, and out= names another file.

examples:
  autotune report                                  the latest sweep under sweeps/
  autotune report sweeps/mine out=mine.html
  autotune report model=llama3-70b cluster=h100 cluster.devices=64 framework=megatron
  autotune report cluster=h100 -- trl sft --config sft.yaml
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.report.write import write_report

    path = write_report(
        arguments.overrides, command=arguments.command, config_dir=arguments.config_dir
    )
    if arguments.json:
        print_json({"out": str(path)})
    else:
        print(path)
    return 0
