"""Answer the driver: read a request as JSON from stdin, and print the answer as the last line."""

import gc
import json
import sys

if __name__ == "__main__":
    # The imports make millions of objects that all stay, and collecting among them takes a second.
    gc.disable()
    from .answers import answer

    gc.freeze()
    gc.enable()
    print("\n" + json.dumps(answer(**json.load(sys.stdin))))
