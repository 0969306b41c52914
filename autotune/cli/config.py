"""Print the composed config, with every setting's final value.

examples:
  autotune config
  autotune config model=llama3-8b cluster=h100 > mine.yaml     then: autotune sweep mine.yaml
"""

import argparse
import sys

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from omegaconf import OmegaConf

    from autotune.inputs.config.request import load_request
    from autotune.inputs.config.saved_config import to_config

    request = load_request(arguments.overrides, config_dir=arguments.config_dir, for_sweep=True)
    for note in request.notes:
        print(f"note: {note}", file=sys.stderr)
    config = to_config(request)
    if arguments.json:
        print_json(config)
    else:
        print(f"# {request.problem.model.parameters:,} parameters")
        print(OmegaConf.to_yaml(config), end="")
    return 0
