"""Record what the product computes, and show that a refactoring has changed none of it.

PYTHONPATH=tests .venv/bin/python scripts/golden_master.py write /tmp/golden --tables runs/*.csv
PYTHONPATH=tests .venv/bin/python scripts/golden_master.py check /tmp/golden --only predictions

Numbers must agree to 1e-9, and single words exactly. Prose may change, but not the figures in it.
Exits 1 if anything else differs.
"""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from golden.sections import SECTIONS

TOLERANCE = 1e-9
FIGURE = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?")


class Difference(NamedTuple):
    place: str
    before: Any
    after: Any

    @property
    def is_wording(self) -> bool:
        """Whether both sides are prose with the same figures."""
        before, after = _as_prose(self.before), _as_prose(self.after)
        if before is None or after is None:
            return False
        return sorted(FIGURE.findall(before)) == sorted(FIGURE.findall(after))


def _as_prose(value: Any) -> str | None:
    lines = value if isinstance(value, list) else [value]
    if all(isinstance(line, str) for line in lines) and any(" " in line for line in lines):
        return "\n".join(lines)
    return None


def differences(before: Any, after: Any, place: str) -> Iterator[Difference]:
    """Yield the innermost places at which two JSON values differ."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(
                before.get(key, "(absent)"), after.get(key, "(absent)"), f"{place}/{key}"
            )
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif not _is_close(before, after):
        yield Difference(place, before, after)


def _is_close(before: Any, after: Any) -> bool:
    if not (isinstance(before, int | float) and isinstance(after, int | float)):
        return False
    if math.isnan(before):
        return math.isnan(after)
    return math.isclose(before, after, rel_tol=TOLERANCE, abs_tol=1e-12)


def check(section: str, before: Any, after: Any, arguments: argparse.Namespace) -> bool:
    """Print how a section differs from its record, and return whether only wording does."""
    found = list(differences(before, after, section))
    changed = [difference for difference in found if not difference.is_wording]
    print(
        f"{section}: {len(after):,} cases, {len(changed):,} changed, "
        f"{len(found) - len(changed):,} reworded"
    )
    for difference in (found if arguments.wording else changed)[: arguments.show]:
        print(f"  {difference.place}")
        print(f"    - {difference.before!s:.400}")
        print(f"    + {difference.after!s:.400}")
    return not changed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("folder", type=Path, help="where the records are kept")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--tables", nargs="+", type=Path, default=[], help="run tables to predict and replay"
    )
    parser.add_argument(
        "--wording", action="store_true", help="also list the prose that has changed"
    )
    parser.add_argument("--show", type=int, default=10, help="differences to list for each section")
    arguments = parser.parse_args()
    os.environ.update(AUTOTUNE_CACHE_DIR="", COLUMNS="400")  # no cached rates, and no wrapped lines

    agrees = True
    for section in arguments.only:
        text = json.dumps(dict(SECTIONS[section]([path.absolute() for path in arguments.tables])))
        record = arguments.folder / f"{section}.json"
        if arguments.action == "write":
            arguments.folder.mkdir(parents=True, exist_ok=True)
            record.write_text(text)
        else:
            agrees &= check(section, json.loads(record.read_text()), json.loads(text), arguments)
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
