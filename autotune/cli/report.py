"""Write one HTML page that needs no network, for a sweep or for a plan.

Each sweep writes its own as report.html. Nothing is run, and out= names another file.

examples:
  autotune report                                  the latest sweep under sweeps/
  autotune report sweeps/mine out=mine.html
  autotune report model=llama3-70b cluster=h100 cluster.devices=64 framework=megatron
"""

import argparse
import json

from autotune.cli.arguments import add_json, add_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.report.write import report

    path = report(arguments.overrides, config_dir=arguments.config_dir)
    print(json.dumps({"out": str(path)}, indent=2) if arguments.json else path)
    return 0
