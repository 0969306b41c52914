"""Answer the driver: read a request as JSON from stdin, and print the answer as the last line."""

import json
import sys

from .answers import answer

if __name__ == "__main__":
    print("\n" + json.dumps(answer(**json.load(sys.stdin))))
