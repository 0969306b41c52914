"""Collect all that a framework warns of: by Python's warnings, in a log, or in print."""

import io
import logging
import re
import sys
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout

# A line that shows a setting, as in a dump of the arguments, is not a warning.
PRINTED_WARNING = re.compile(r"\bwarning\b|deprecated\b(?! \.\.)|(De)?activating\.\.\.", re.I)


class Collector(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record):
        self.messages.append(record.getMessage())


@contextmanager
def collected_warnings():
    """Yield a list that has the warnings once the block ends."""
    messages, printed = [], io.StringIO()
    collector, root = Collector(messages), logging.getLogger()
    handlers, root.handlers = root.handlers, [collector]
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            redirect_stdout(printed),
            redirect_stderr(printed),
        ):
            warnings.simplefilter("always")
            yield messages
    finally:
        root.handlers = handlers
        sys.stdout.write(printed.getvalue())
    messages += [str(warning.message) for warning in caught]
    messages += filter(PRINTED_WARNING.search, printed.getvalue().splitlines())
