"""The `trainer` section: how trials are run."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.logs import compiled
from autotune.schema.outcome import Fidelity
from autotune.schema.run import check_entry, check_steps

FULL_ENTRY = "autotune.trainers.full.train"


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What the trials of one kind of trainer do. Code outside the runners asks this, not the kind."""

    runs_own_command: bool = False
    """A trial runs the user's command, and not the built-in trainer."""
    runs_whole_job: bool = True
    """A trial may train the whole job on all its devices."""
    times_steps: bool = True
    """A trial's step time rests on a measurement."""


CAPABILITIES = {
    "auto": Capabilities(),
    "full": Capabilities(),
    "slice": Capabilities(runs_whole_job=False),
    "trace": Capabilities(runs_whole_job=False, times_steps=False),
    "command": Capabilities(runs_own_command=True),
}


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    kind: Literal["auto", "command", Fidelity] = "full"
    screen: bool | None = None  # with the whole cluster at hand. None means wherever it saves much
    entry: str  # the dotted name of a Trainer, imported inside workers only
    slice_entry: str = "autotune.trainers.proxies.slice.time_slice"
    trace_entry: str = "autotune.trainers.proxies.trace.trace"
    steps: int
    warmup_steps: int
    timeout_s: float | None = None  # None derives a deadline from the predicted time
    hang_s: float = 30  # the least silence between two steps that counts as a hang
    emulate: bool = False
    command: str | None = None  # the template of the user's launcher
    pattern: str | None = None  # finds the steps in its log; None reads the formats that are known

    def __post_init__(self) -> None:
        require_positive("trainer", timeout_s=self.timeout_s, hang_s=self.hang_s)
        check_steps(self.steps, self.warmup_steps)
        for key in ("entry", "slice_entry", "trace_entry"):
            check_entry("trainer", getattr(self, key), key)
        if self.screen is not None and self.kind != "auto":
            raise BadInput(
                f"trainer.screen means nothing to trainer={self.kind}. Leave it out, or use trainer=auto."
            )
        if self.is_command and not (self.command or "").strip():
            raise BadInput(
                "trainer=command needs trainer.command, such as 'bash train.sh {micro_batch} {accumulation_steps}'."
            )
        if not self.is_command and (self.command or self.pattern):
            raise BadInput(
                f"trainer.command and trainer.pattern need trainer=command, not trainer={self.kind}."
            )
        if self.pattern is not None:
            compiled(self.pattern)
        if not self.has_proxies and (self.is_proxy or self.screen):
            raise BadInput(
                f"Traces and slices are of the built-in trainer, so they say nothing of trainer.entry={self.entry}. "
                "Use trainer=full."
            )

    @property
    def capabilities(self) -> Capabilities:
        """What this kind of trainer's trials do."""
        return CAPABILITIES[self.kind]

    @property
    def is_command(self) -> bool:
        return self.kind == "command"

    @property
    def is_proxy(self) -> bool:
        """The whole job is never run."""
        return self.kind in ("slice", "trace")

    @property
    def has_proxies(self) -> bool:
        return self.entry == FULL_ENTRY
