"""Measure this cluster's kernels and links, and write a cluster config.

It prints each figure beside the catalogue's, and flags a device or link that is slower than its peers.

examples:
  autotune calibrate                                   this machine
  autotune calibrate cluster=h100 cluster.devices=16 ray.address=auto out=ours.yaml
  autotune plan model=llama3-70b cluster=ours.yaml cluster.devices=512
"""

import argparse
import json
import shlex
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_json, add_overrides
from autotune.schema.units import rounded

if TYPE_CHECKING:
    from autotune.tuning.calibrate import Calibrated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--quick", action="store_true", help="fewer rounds and formats, and no disk or single links"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.inputs.config.request import load_request
    from autotune.tuning.runners.ray.discovery import ray_gpu_node

    words = arguments.overrides
    if all("=" in word and not word.startswith("cluster=") for word in words):
        words = ["cluster=local", *words]  # and not the demo's
    request = load_request(
        words, config_dir=arguments.config_dir, cached_rates=False, find_ray_node=ray_gpu_node
    )

    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.tuning.calibrate import calibrate

    result = calibrate(request, ConsoleObserver(every_step=False), quick=arguments.quick)
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        _print(result)
    return 0


def _print(result: "Calibrated") -> None:
    from autotune.display.terminal.console import (
        autotune_command,
        new_table,
        plain_console,
        print_table,
    )
    from autotune.display.terminal.estimates import print_line

    console, last = plain_console(stderr=False), None
    table = new_table("work", "size", "measured", "catalogue", "", "ratio", text=["work", ""])
    for each in result.comparisons:
        figures = (
            rounded(each.measured),
            rounded(each.catalogue),
            each.unit,
            f"{each.measured / each.catalogue:.2f}",
        )
        table.add_row(each.work * (each.work != last), each.case, *figures)
        last = each.work
    print_table(console, table)
    print_line(
        console,
        "Measured",
        f"on each of {result.catalogue.devices} x {result.device_name}, all at work at once",
    )
    print_line(
        console,
        "Catalogue",
        f"what the prior expected of the same work on {result.catalogue.device}",
    )
    print_line(console, "Fitted", " ".join(f"{key}={rate:g}" for key, rate in result.rates.items()))
    for index, part in enumerate(result.slow):
        print_line(console, "" if index else "Slow", part, style="red")
    if not result.slow and result.catalogue.devices > 1:
        print_line(console, "Slow", "no device or link lags behind its peers")
    for index, line in enumerate(result.failed):
        print_line(console, "" if index else "Not timed", line, style="red")
    if result.failed:
        print_line(
            console,
            "",
            "Such work keeps the catalogue's rate. To rule a format out, take it off `formats`.",
        )
    nodes = f", with cluster.devices_per_node={result.catalogue.devices_per_node}" * (
        result.catalogue.devices > 1
    )
    print_line(console, "Wrote", f"{result.out}{nodes}")
    console.print("\nNext:", style="bold")
    console.print(f"  {autotune_command()} plan model=tiny {shlex.quote(f'cluster={result.out}')}")
