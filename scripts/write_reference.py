"""Write docs/reference.md from the code and from scripts/reference/template.md.

    .venv/bin/python scripts/write_reference.py

Commands come from their argument parsers, settings from the attribute docstrings of the schema's
dataclasses, and presets from the first comment of each file in conf/.
"""

import argparse

from reference.page import PAGE, render


def main() -> None:
    """Replace the page."""
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    PAGE.write_text(render(), encoding="utf-8")


if __name__ == "__main__":
    main()
