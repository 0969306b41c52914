"""Measure this cluster's kernels and links, and write a cluster config.

It prints each figure beside the catalogue's, and flags a device or link that is slower than
its peers.

examples:
  autotune calibrate                                   this machine
  autotune calibrate cluster=h100 cluster.devices=16 ray.address=auto out=ours.yaml
  autotune plan model=llama3-70b cluster=ours.yaml cluster.devices=512
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--quick", action="store_true", help="fewer rounds and formats, and no disk or single links"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.api import calibrate
    from autotune.display.terminal.progress import ConsoleObserver

    result = calibrate(
        *arguments.overrides,
        config_dir=arguments.config_dir,
        observer=ConsoleObserver(every_step=False),
        quick=arguments.quick,
    )

    from autotune.display.terminal.calibrate import print_calibration

    if arguments.json:
        print_json(result.to_json())
    else:
        print_calibration(result)
    return 0
