"""Complete a Ray rank's failure with what the rank printed."""

import re
from dataclasses import replace

from autotune.inputs.logs.output import ProcessOutput, shortened
from autotune.schema.run import Failure

# Ray and Python answer a fatal signal with pages of stack frames, which follow the reason and
# would hide it.
CRASH_DUMP = re.compile(r"^(?:\*\*\* SIG\w+ received|Fatal Python error)", re.MULTILINE)
QUOTED_LINES = 3


def with_rank_log(failure: Failure, printed: str, *, has_died: bool) -> Failure:
    """Return the failure with the end of the rank's log added to it.

    It may become an OOM, since a library can print that memory ran out and raise a vaguer error.
    """
    if failure.status != "failed" or not printed:
        return failure
    output = ProcessOutput()
    output.read(printed)
    log_end = f"The end of the rank's log:\n{output.tail}\n"
    traceback = f"{failure.traceback.rstrip()}\n\n{log_end}".lstrip()
    # An OOM that the rank printed and survived is not the cause of an unrelated exception.
    if output.device_oom and (has_died or "NCCL" in failure.message):
        return Failure(status="oom", message=output.device_oom, traceback=traceback)
    message = failure.message
    if has_died:
        message += f" It last printed: {_last_lines(printed)}"
    return replace(failure, message=message, traceback=traceback)


def _last_lines(printed: str) -> str:
    """Return the log's last few lines as one line. Of a crash dump, only the first line counts."""
    dump = CRASH_DUMP.search(printed)
    if dump:
        first_line_of_dump = printed[dump.start() :].partition("\n")[0]
        printed = printed[: dump.start()] + first_line_of_dump
    lines = [shortened(line) for line in printed.splitlines() if line.strip()]
    return " | ".join(lines[-QUOTED_LINES:])
