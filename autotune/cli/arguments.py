"""Declare the arguments that several commands share."""

import argparse
from pathlib import Path


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    """Add `--config-dir`."""
    parser.add_argument(
        "--config-dir",
        type=Path,
        metavar="DIR",
        help="your own presets, as DIR/GROUP/NAME.yaml, and plug-ins, as DIR/NAME.py",
    )


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Add the settings, and `--config-dir` for the presets that they may name."""
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="Hydra overrides; the first may instead be a sweep's folder or a saved config",
    )
    add_config_dir(parser)


def add_run_table(parser: argparse.ArgumentParser) -> None:
    """Add the path of a run table."""
    parser.add_argument(
        "table", type=Path, metavar="RUNS.csv", help="a run table, or - for standard input"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON document")
