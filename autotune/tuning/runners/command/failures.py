"""Explain why a command gave too few steps, from its exit status and its last output."""

import signal

from autotune.inputs.logs.output import ProcessOutput
from autotune.schema.run import Failure

# A program does not send itself these. A shell reports them as 128 plus the signal's number.
OUTSIDE_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
OUTSIDE_STATUSES = {status for number in OUTSIDE_SIGNALS for status in (-number, 128 + number)}
NO_STEP_READ = (
    "No line of its log gives a step's time: print the JSON line, or set trainer.pattern. "
    "The Hugging Face Trainer needs only logging_steps=1 and its progress bar."
)


def oom_failure(output: ProcessOutput, *, on_a_cpu: bool) -> Failure | None:
    """Return the OOM that the output shows, if any. On a CPU, the host's memory is the device's."""
    message = output.device_oom or output.host_oom
    if not message:
        return None
    of_host = not output.device_oom and not on_a_cpu
    return Failure(status="oom", message=message, traceback=output.tail, of_host=of_host)


def timeout_failure(
    output: ProcessOutput, timeout_s: float, steps: int, advice: str, *, stalled: bool
) -> Failure:
    """Return the failure of a command that had logged this many steps at its deadline."""
    message = f"Not finished after {timeout_s:.0f} s (trainer.timeout_s)."
    if advice and not steps:
        message += f" {advice}"
    return Failure(
        status="timeout",
        message=message,
        traceback=output.tail,
        of_machine=(stalled and steps > 0) or output.shows_infrastructure_failure,
    )


def exit_failure(output: ProcessOutput, exit_status: int, steps: int) -> Failure:
    """Return the failure of a command that ended too early, after logging this many steps."""
    if exit_status == 0:
        advice = "Let it run trainer.steps steps." if steps else NO_STEP_READ
        message = f"It ended before a step was timed. {advice}"
    else:
        message = f"{_describe_exit(exit_status)} {output.cause}".strip()
    return Failure(
        status="failed",
        message=message,
        traceback=output.tail,
        of_machine=exit_status in OUTSIDE_STATUSES or output.shows_infrastructure_failure,
    )


def _describe_exit(exit_status: int) -> str:
    if exit_status > 0:
        return f"It exited with status {exit_status}."
    text = f"It was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    if exit_status == -signal.SIGKILL:
        text += ", as happens when a host runs out of memory"
    return f"{text}."
