"""Read what a log says of a run that ran out of memory."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from autotune.inputs.logs.allocator_message import (
    AllocatorMessage,
    DeviceMemory,
    allocator_messages,
)
from autotune.inputs.logs.crash_text import read_crash_text, text_by_rank
from autotune.inputs.logs.output import ProcessOutput, shortened
from autotune.schema import signs
from autotune.schema.environment import ALLOCATOR_VARIABLES
from autotune.schema.errors import BadInput

Kind = Literal["allocator", "library", "host", "killed"]
Phase = Literal["evaluation", "saving", "loading", "optimizer", "backward", "loss", "forward"]

# The first that a traceback matches is its phase, since evaluation and backward call forward too.
PHASE_SIGNS: dict[Phase, str] = {
    "evaluation": r"in (?:_?evaluate|evaluation_loop|prediction_step|validat(?:e|ion_step))\b",
    "saving": r"in (?:_?save_checkpoint|save_model|save_pretrained)\b",
    "optimizer": (
        r"torch[/\\]optim[/\\]|optimizers?\.step\(|in (?:_?clip_grad_norm_?|_take_model_step)\b"
        r"|in (?:_configure_optimizer|initialize_optimizer_states)\b"
    ),
    "loading": (
        r"in (?:from_pretrained|_move_model_to_device|prepare_model\w*|_?load_\w*state_dict\w*"
        r"|_?load_(?:from_)?checkpoint|to_empty|get_model|_configure_distributed_model|convert)\b"
    ),
    "backward": r"in (?:backward|_engine_run_backward|backward_step)\b",
    "loss": r"cross_entropy|ForCausalLMLoss|log_softmax|logits\b.*\.(?:float|contiguous)\(\)",
    "forward": r"in forward\b",
}
TRACEBACK = "Traceback (most recent call last)"
MAX_TRACEBACK_CHARS = 50_000
MESSAGES_PER_RANK = 64
GATHERS_PREDICTIONS = re.compile(r"nested_concat|torch_pad_and_concatenate")
# The kernel kills a process without a word, so only its launcher or its shell tells of it.
KILLED = re.compile(
    r"Signal 9 \(SIGKILL\)|SIGKILL: 9|(?i:exit ?code|return code)\W{1,6}(?<=-)9\b"
    r"|(?i:exit ?code)\W{1,4}137\b|(?:^|\d |\])Killed\b",
    re.MULTILINE,
)
KILLED_FOR_MEMORY = re.compile(
    r"OOMKilled|Out of memory: Kill|task \d+: Out Of Memory|node running low on memory"
)
# Accelerate swallows each error as `auto_find_batch_size` lowers the batch, and then raises this.
NO_BATCH_FITS = "No executable batch size found"
IMPOSSIBLE_REQUEST = "Tried to allocate more than 1EB memory"
# The Trainer logs these after a step, and at its end. The last is Megatron's and torchtitan's.
TRAINING_STEP = re.compile(r"'(?:loss|train_runtime)': |\b(?:lm loss|step: +\d+ +loss): ")
RANK = re.compile(r"\[rank(\d{1,5})\]|\brank +: (\d{1,5}) \(local_rank")


@dataclass(frozen=True, kw_only=True)
class Crash:
    """A crash is the failure that a log tells of."""

    kind: Kind
    """What failed: torch's allocator, a library on the GPU, the host's memory, or a process that
    was killed for no stated reason."""
    line: str = ""
    """The line that tells of it, unless that is the allocator's."""
    requested_bytes: float | None = None
    memory: DeviceMemory | None = None
    phase: Phase | None = None
    messages: int = 0
    """The number of the allocator's messages that were read."""
    gathers_predictions: bool = False
    """Whether it came as the Trainer joined the logits of an evaluation's batches."""
    has_later_steps: bool = False
    """Whether the log goes on to show training steps, as it does if the error was caught."""
    text: str = field(default="", repr=False)
    """The part of the log that was read."""

    @property
    def is_on_the_host(self) -> bool:
        """Whether it is the host's memory, and not a GPU's, that ran out."""
        return self.kind in ("host", "killed")

    @property
    def is_outside_training(self) -> bool:
        """Whether it came where no setting of the training steps reaches."""
        return self.phase in ("evaluation", "saving")

    @property
    def fails_at_any_batch(self) -> bool:
        """Whether the run lowered its batch to one example, and still ran out."""
        return NO_BATCH_FITS in self.text

    @property
    def is_refused_by_a_cap(self) -> bool:
        """Whether torch refused the request outright, for the process's share of the GPU."""
        return "exceed per_process_memory_fraction" in self.line

    @property
    def least_need_bytes(self) -> float | None:
        """What the tensors would have taken with the failed one. The peak is no lower."""
        if self.memory is None:
            return None
        return self.memory.allocated_bytes + (self.requested_bytes or 0)

    @property
    def least_ranks(self) -> int:
        """The fewest ranks that the run can have had."""
        return 1 + max((int("".join(found)) for found in RANK.findall(self.text)), default=0)

    @property
    def is_rocm(self) -> bool:
        """Whether the GPU is AMD's."""
        return "HIP out of memory" in self.text

    @property
    def allocator_variable(self) -> str:
        """The variable that configures the allocator in the release of torch that crashed."""
        named = (name for name in ALLOCATOR_VARIABLES if name in self.text)
        return next(named, "PYTORCH_HIP_ALLOC_CONF" if self.is_rocm else "PYTORCH_CUDA_ALLOC_CONF")

    @property
    def shows_expandable_segments(self) -> bool:
        """Whether the allocator's own warning shows that expandable segments were on."""
        return "expandable_segments: memory mapping failed" in self.text


def read_crash(log: Path) -> Crash:
    """Return the crash in a log, or in standard input for `-`. Raise BadInput if it has none."""
    text = read_crash_text(log)
    if IMPOSSIBLE_REQUEST in text:
        raise BadInput(
            f"--log {log} shows a request for more than an exabyte. That is a corrupt or negative "
            "size, which no setting mends. Look at the shapes in its traceback."
        )
    ranks = text_by_rank(text)
    messages = [found for rank in ranks for found in allocator_messages(rank, MESSAGES_PER_RANK)]
    if messages:
        message = _most_telling(messages)
        traceback = _last_traceback(message.preceding_text)
        return Crash(
            kind="allocator",
            requested_bytes=message.requested_bytes,
            memory=message.memory,
            phase=_phase(traceback),
            messages=len(messages),
            gathers_predictions=bool(GATHERS_PREDICTIONS.search(traceback)),
            has_later_steps=_trains_on(text),
            text=text,
        )
    if crash := _other_failure(ranks, text):
        return crash
    raise _no_crash_error(log, text)


def _trains_on(text: str) -> bool:
    """Return whether a training step follows the last error."""
    _, error, rest = text.rpartition("out of memory")
    return bool(error and TRAINING_STEP.search(rest))


def _most_telling(messages: list[AllocatorMessage]) -> AllocatorMessage:
    """Return the one that needed the most, of each GPU's last. A run may survive an earlier one."""
    last_by_gpu = {
        message.memory.gpu: (message.memory.allocated_bytes, message)
        for message in messages
        if message.memory
    }
    if not last_by_gpu:
        return messages[-1]
    return max(last_by_gpu.values(), key=lambda pair: pair[0] + (pair[1].requested_bytes or 0))[1]


def _other_failure(ranks: list[str], text: str) -> Crash | None:
    patterns: list[tuple[Kind, re.Pattern[str]]] = [
        ("host", KILLED_FOR_MEMORY),
        ("library", signs.DEVICE_OUT_OF_MEMORY),
        ("library", re.compile(NO_BATCH_FITS)),
        ("host", signs.HOST_OUT_OF_MEMORY),
        ("killed", KILLED),
    ]
    for kind, pattern in patterns:
        for rank in ranks:
            for found in pattern.finditer(rank):
                start = rank.rfind("\n", 0, found.start()) + 1
                line = shortened(rank[start : found.end() + 200].partition("\n")[0])
                if not signs.HARMLESS_ERROR.search(line):
                    phase = _phase(_last_traceback(rank[:start])) if kind != "killed" else None
                    return Crash(kind=kind, line=line, phase=phase, text=text)
    return None


def _no_crash_error(log: Path, text: str) -> BadInput:
    output = ProcessOutput()
    output.read(text)
    if not output.cause:
        return BadInput(f"--log {log} is empty. Errors go to standard error, so save it with 2>&1.")
    return BadInput(
        f"--log {log} shows no sign of running out of memory. Its first error, or else its last "
        f"line, is {output.cause!r}. If it lacks the run's standard error, save that with 2>&1."
    )


def _last_traceback(text: str) -> str:
    return text[-MAX_TRACEBACK_CHARS:].rpartition(TRACEBACK)[2]


def _phase(traceback: str) -> Phase | None:
    return next((phase for phase, sign in PHASE_SIGNS.items() if re.search(sign, traceback)), None)
