"""Start the MLflow UI on the sweeps here, and print the link to the latest one's trials.

It reads sweeps/mlflow.db, or MLFLOW_TRACKING_URI, and listens on 127.0.0.1 only. Ctrl-C stops it.
"""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sweep", nargs="?", type=Path, metavar="FOLDER", help="open this sweep's trials instead"
    )
    parser.add_argument(
        "--port", type=int, help="by default 5000, or any free port if that one is taken"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune import api

    print("Opening MLflow. The link follows when it is ready.", file=sys.stderr)
    with api.ui(arguments.sweep, port=arguments.port) as ui:
        print(ui.link, flush=True)
        ui.wait()
    return 0
