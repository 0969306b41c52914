"""Why a command gave too few steps, by its exit status and what it printed after its last step."""

import signal

from autotune.schema.run import Failure
from autotune.tuning.runners.output import Output

# A program does not send itself these. A shell reports them as 128 plus the signal's number.
OUTSIDE_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
OUTSIDE_STATUSES = {status for number in OUTSIDE_SIGNALS for status in (-number, 128 + number)}
NO_STEP_READ = (
    "No line of its log gives a step's time: print the JSON line, or set trainer.pattern."
)


def out_of_memory(output: Output, *, on_a_cpu: bool) -> Failure | None:
    """Return the OOM that the output shows, if any. On a CPU, the host's memory is the device's."""
    message = output.device_oom or output.host_oom
    if not message:
        return None
    of_host = not output.device_oom and not on_a_cpu
    return Failure(status="oom", message=message, traceback=output.tail, of_host=of_host)


def past_the_deadline(output: Output, timeout_s: float, steps: int, *, stalled: bool) -> Failure:
    message = f"Not finished after {timeout_s:.0f} s (trainer.timeout_s)."
    if not steps:
        message += f" {NO_STEP_READ}"
    of_machine = (stalled and steps > 0) or output.blames_infrastructure
    return Failure(status="timeout", message=message, traceback=output.tail, of_machine=of_machine)


def exited(output: Output, exit_status: int, steps: int) -> Failure:
    if exit_status == 0:
        advice = "Let it run trainer.steps steps." if steps else NO_STEP_READ
        message = f"It ended before a step was timed. {advice}"
    else:
        message = f"{_ended(exit_status)} {output.cause}".strip()
    of_machine = exit_status in OUTSIDE_STATUSES or output.blames_infrastructure
    return Failure(status="failed", message=message, traceback=output.tail, of_machine=of_machine)


def _ended(exit_status: int) -> str:
    if exit_status > 0:
        return f"It exited with status {exit_status}."
    text = f"It was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    if exit_status == -signal.SIGKILL:
        text += ", as happens when a host runs out of memory"
    return f"{text}."
