"""The `trainer` section says how trials are run."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_positive
from autotune.schema.logs import compiled
from autotune.schema.run import check_entry, check_steps

FULL_ENTRY = "autotune.trainers.full.train"
TRANSFORMERS_ENTRIES = {
    "entry": "autotune.trainers.huggingface.full.train",
    "slice_entry": "autotune.trainers.huggingface.slice.time_slice",
    "trace_entry": "autotune.trainers.huggingface.trace.trace",
}
"""The defaults of those settings under `framework=transformers`."""

TrainerKind = Literal["auto", "attached", "attached_trace", "command", "trace", "slice", "full"]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What one kind of trainer's trials do. Code outside the runners asks this, not the kind."""

    runs_own_command: bool = False
    """A trial runs the user's command, and not the built-in trainer."""
    edits_command: bool = False
    """That command is no template. Its own flags and config files are read, and edited."""
    runs_whole_job: bool = True
    """A trial may train the whole job on all its devices."""
    times_steps: bool = True
    """A trial's step time rests on a measurement."""
    falls_back_to_proxies: bool = False
    """Slices stand in for the whole job where it cannot run here, or would cost much more."""

    @property
    def runs_quality_gate(self) -> bool:
        """Whether the built-in trainer has a real device on which to run the quality gate."""
        return self.times_steps and not self.runs_own_command


CAPABILITIES: dict[TrainerKind, Capabilities] = {
    "auto": Capabilities(falls_back_to_proxies=True),
    "full": Capabilities(),
    "slice": Capabilities(runs_whole_job=False),
    "trace": Capabilities(runs_whole_job=False, times_steps=False),
    "attached": Capabilities(runs_own_command=True, edits_command=True),
    "attached_trace": Capabilities(
        runs_own_command=True, edits_command=True, runs_whole_job=False, times_steps=False
    ),
    "command": Capabilities(runs_own_command=True),
}


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The `trainer.*` settings say what runs a trial, for how many steps and for how long."""

    kind: TrainerKind = "full"
    """What runs a trial, as `trainer=` sets it: the whole job (`full`), a few layers on one device
    (`slice`), one rank on fake tensors (`trace`), a template of your launcher (`command`), or
    what the devices at hand allow (`auto`). A command after `--` makes it `attached`, or with
    `trainer=trace` `attached_trace`. It can also be given beside a saved config."""
    screen: bool | None = None
    """Whether traces and slices screen the recipes when `trainer=auto` finds the whole cluster.
    By default they do if that saves much."""
    entry: str = FULL_ENTRY
    """The dotted name of the trainer function. It is imported inside the workers only. By default
    it is the built-in trainer, or with `framework=transformers` the Hugging Face Trainer."""
    slice_entry: str = "autotune.trainers.proxies.slice.time_slice"
    """The dotted name of the function that times a slice."""
    trace_entry: str = "autotune.trainers.proxies.trace.trace"
    """The dotted name of the function that takes a trace."""
    steps: int
    """The optimizer steps of a trial, warm-up included."""
    warmup_steps: int
    """The first steps of a trial, which are not timed. There must be at least 2."""
    timeout_s: float | None = None
    """A trial's deadline, in seconds. By default it is 300 s (1,200 s for a command) plus 20 times
    the predicted duration, with 300 s more for an 8-bit optimizer and for each compiled stage."""
    hang_s: float = 30
    """A trial has hung once it is silent for ten of its own step times, and for at least this many
    seconds. Raise it if your script pauses between steps."""
    emulate: bool = False
    """Whether to also try formats that the device lacks, for the sake of their numerics."""
    command: str | None = None
    """The template of your own launcher, which `trainer=command` runs once for each trial."""
    pattern: str | None = None
    """A regular expression that finds the steps in your launcher's log. By default the known log
    formats are read."""
    batch_flags: tuple[str, ...] = ()
    """Your script's flags for its micro-batch and its accumulation steps, such as
    `batch_size,grad_accum`, so that a command after `--` is searched over both at the same global
    batch. The Hugging Face Trainer, Megatron-LM and torchtitan need none."""

    def __post_init__(self) -> None:
        require_positive("trainer", timeout_s=self.timeout_s, hang_s=self.hang_s)
        check_steps(self.steps, self.warmup_steps)
        for key in ("entry", "slice_entry", "trace_entry"):
            check_entry("trainer", getattr(self, key), key)
        if self.screen is not None and not self.capabilities.falls_back_to_proxies:
            raise BadInput(
                f"trainer.screen means nothing to trainer={self.kind}. "
                "Leave it out, or use trainer=auto."
            )
        self._check_command()
        needs_proxies = self.screen or not self.capabilities.runs_whole_job
        if needs_proxies and not self.has_built_in_entry:
            raise BadInput(
                "Traces and slices are of autotune's own trainers, so they say nothing of "
                f"trainer.entry={self.entry}. Use trainer=full."
            )

    def _check_command(self) -> None:
        if self.capabilities.runs_own_command:
            if not (self.command or "").strip():
                raise BadInput(
                    f"trainer={self.kind} needs trainer.command, "
                    "such as 'bash train.sh {micro_batch} {accumulation_steps}'."
                )
        elif self.command or self.pattern:
            raise BadInput(
                "trainer.command and trainer.pattern need trainer=command, "
                f"not trainer={self.kind}."
            )
        if self.batch_flags and not (
            self.capabilities.edits_command and len(self.batch_flags) == 2
        ):
            raise BadInput(
                f"trainer.batch_flags={','.join(self.batch_flags)} must name two flags of a "
                "command after --: the micro-batch's, and then the accumulation's."
            )
        if self.pattern is not None:
            compiled(self.pattern)

    @property
    def capabilities(self) -> Capabilities:
        """What this kind of trainer's trials do."""
        return CAPABILITIES[self.kind]

    @property
    def has_built_in_entry(self) -> bool:
        """Whether `entry` names one of our own trainers, the only ones with traces and slices."""
        return self.entry in (FULL_ENTRY, TRANSFORMERS_ENTRIES["entry"])
