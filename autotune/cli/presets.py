"""List the presets of each config group.

examples:
  autotune presets
  autotune presets model --config-dir my-conf
"""

import argparse

from autotune.cli.arguments import add_config_dir, add_json
from autotune.cli.output import print_json
from autotune.inputs.config.presets import find_presets
from autotune.inputs.machine.catalogue import is_instance
from autotune.schema.errors import BadInput, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", nargs="?", help="list this group alone")
    add_config_dir(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    presets = find_presets(arguments.config_dir)
    if arguments.group and arguments.group not in presets:
        raise BadInput(
            f"{arguments.group} is not a config group. {suggest(arguments.group, presets)}"
        )
    groups = [arguments.group] if arguments.group else list(presets)
    listing = {}
    for group in groups:
        listing[group] = {name: preset.description for name, preset in presets[group].items()}
    if arguments.json:
        print_json(listing)
        return 0
    for group, descriptions in listing.items():
        print(f"{group}=")
        instances = [name for name in descriptions if group == "cluster" and is_instance(name)]
        _print_lines({name: text for name, text in descriptions.items() if name not in instances})
        if instances and arguments.group:
            print("cloud instances:")
            by_cloud = sorted(instances, key=lambda name: descriptions[name].partition(":")[0])
            _print_lines({name: descriptions[name] for name in by_cloud})
        elif instances:
            print(
                f"  And {len(instances)} cloud instances, which `autotune presets cluster` lists."
            )
    return 0


def _print_lines(descriptions: dict[str, str]) -> None:
    width = max([16, *map(len, descriptions)])
    for name, description in descriptions.items():
        print(f"  {name:<{width}} {description}".rstrip())
