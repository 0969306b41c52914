"""Check the built-in trainer on one GPU in ten minutes, from a bare checkout.

It needs torch, NumPy, SciPy, psutil and PyYAML, and uses torchao and transformers if they are
there. It writes a run table and a log, and exits with 0 if every case went as expected, 1 if not,
and 2 if it could not start.

examples:
  python scripts/check_gpu.py
  python scripts/check_gpu.py --only plain,oom,after-oom
  python scripts/check_gpu.py --cpu      rehearse on a tiny model
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIRED_PACKAGES = {
    "torch": "torch",
    "numpy": "numpy",
    "scipy": "scipy",
    "psutil": "psutil",
    "yaml": "PyYAML",
}


def parse_arguments() -> argparse.Namespace:
    """Return the command line's options."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_out = Path(time.strftime("sweeps/gpu-check-%Y%m%d-%H%M%S"))
    parser.add_argument(
        "--out", type=Path, default=default_out, help="the folder for the run table and the log"
    )
    parser.add_argument(
        "--only", type=lambda text: text.split(","), metavar="CASE,CASE", help="run only these"
    )
    parser.add_argument(
        "--minutes", type=float, default=10, help="for all cases together (default: 10)"
    )
    parser.add_argument(
        "--timeout-s", type=float, default=120, help="for one case; twice that if it compiles"
    )
    parser.add_argument(
        "--memory-gib",
        type=float,
        help="use only so much of a GPU that is shared or drives a display",
    )
    rehearsal = parser.add_argument_group("rehearsal")
    rehearsal.add_argument("--cpu", action="store_true", help="use the CPU and a tiny model")
    rehearsal.add_argument("--hang", metavar="CASE", help="make this case hang")
    rehearsal.add_argument("--kill", metavar="CASE", help="make this case kill its process")
    parser.add_argument("--worker-fd", type=int, help=argparse.SUPPRESS)
    return parser.parse_args()


def use_this_checkout() -> None:
    """Make the checkout importable as an install would: trainers/ and conf/ go in autotune."""
    sys.path.insert(0, str(ROOT))
    for folder in ("trainers", "conf"):
        spec = importlib.util.spec_from_file_location(
            f"autotune.{folder}", ROOT / folder / "__init__.py"
        )
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def main() -> int:
    """Run the check, or serve it as its worker, and return the exit status."""
    arguments = parse_arguments()
    missing = [
        package
        for module, package in REQUIRED_PACKAGES.items()
        if not importlib.util.find_spec(module)
    ]
    if missing:
        command = f"pip install {' '.join(missing)}"
        print(f"error: {sys.executable} lacks packages. Run: {command}", file=sys.stderr)
        return 2
    use_this_checkout()
    if arguments.worker_fd is not None:
        from gpu_check.worker import serve

        serve(arguments.worker_fd)
        return 0

    from autotune.schema.errors import AutotuneError
    from gpu_check.check import check

    try:
        return 0 if check(arguments) else 1
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
