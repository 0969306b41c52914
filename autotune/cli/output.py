"""A command gives other programs its result as JSON, and its exit status."""

import json

# A shell reports this status for a process that Ctrl-C ended: 128 + SIGINT.
INTERRUPTED = 130


def print_json(document: object) -> None:
    """Print the one JSON document that `--json` asks for."""
    print(json.dumps(document, indent=2))
