"""What several commands share."""

import argparse
from pathlib import Path

INTERRUPTED = 130


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", type=Path, metavar="DIR", help="your own presets, as DIR/GROUP/NAME.yaml"
    )


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides; the first may instead be a sweep's folder or a saved config",
    )
    add_config_dir(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")
