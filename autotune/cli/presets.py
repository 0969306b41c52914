"""List the presets of each config group.

examples:
  autotune presets
  autotune presets model --config-dir my-conf
  autotune presets technique --config-dir my-conf
"""

import argparse

from autotune.cli.arguments import add_config_dir, add_json
from autotune.cli.output import print_json
from autotune.inputs.config.preset_listing import list_presets
from autotune.inputs.machine.catalogue import is_instance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("group", nargs="?", help="list this group alone")
    add_config_dir(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    listing = list_presets(arguments.group, arguments.config_dir)
    if arguments.json:
        print_json(listing.to_json())
        return 0
    for group, descriptions in listing.groups.items():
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
