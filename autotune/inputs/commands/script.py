"""This is the stack of any other PyTorch script. It searches the flags that the user names."""

from pathlib import Path

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.stack import Reading, Stack
from autotune.inputs.commands.words import UserCommand, flag_name
from autotune.inputs.commands.workload import framework_section, job_section, model_section
from autotune.inputs.config.axes import AUTO
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.reports import Setup
from autotune.schema.trainer import TrainerSettings

TRUTH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")


class ScriptStack(Stack):
    """This stack knows only what a run of the script showed, and the flags in its command."""

    def __init__(self, command: UserCommand, setup: Setup, trainer: TrainerSettings) -> None:
        self.command = command
        self._setup = setup
        self._batch_flags = trainer.batch_flags

    def read(self) -> Reading:
        setup = self._setup
        model, notes = model_section(setup)
        job = job_section(setup, model, max_length=None)
        if self._batch_flags:
            micro_batch, accumulation_steps = map(self._size_in, self._batch_flags)
            job["global_batch"] = micro_batch * accumulation_steps * (setup.devices or 1)
        else:
            job.setdefault("global_batch", setup.devices)
            micro_batch = max(1, job["global_batch"] // (setup.devices or 1))
            job["global_batch"] = micro_batch * (setup.devices or 1)
        return Reading(
            framework=framework_section(model) | {"extends": "generic"},
            model=model,
            job=job,
            devices=setup.devices,
            devices_per_node=setup.ranks_per_node,
            baseline={"micro_batch": micro_batch, "precision": setup.script_precision},
            axes={"micro_batch": AUTO} if self._batch_flags else {},
            editable=frozenset(["micro_batch"] if self._batch_flags else []),
            notes=tuple(notes),
        )

    def edit(self, draft: Draft, problem: Problem, baseline: Recipe, recipe: Recipe) -> None:
        if recipe.micro_batch == baseline.micro_batch:
            return
        sizes = (recipe.micro_batch, problem.accumulation_steps(recipe))
        for flag, size in zip(self._batch_flags, sizes, strict=True):
            self.set_switch(draft, flag_name(flag), self._size_in(flag), size)

    def isolate(self, draft: Draft, scratch: Path) -> None:
        """Leave the draft as it is. The hook keeps a script out of its output folders."""

    def _value_words(self, name: str, is_on_or_off: bool) -> list[str] | None:
        """Return at most one word. Any after it are the script's positional arguments."""
        words = super()._value_words(name, is_on_or_off)
        if words and is_on_or_off and words[0].lower() not in TRUTH_WORDS:
            return []
        return words and words[:1]

    def _size_in(self, flag: str) -> int:
        size = self.switch_value(flag_name(flag))
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise BadInput(
                f"trainer.batch_flags names {flag}, and the command gives it no size. "
                f"Add the one that you train with, such as --{flag.lstrip('-')} 1."
            )
        return size
