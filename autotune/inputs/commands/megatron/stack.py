"""This is the stack of a Megatron-LM command, in which every setting is a flag."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.megatron.arguments import recipe_fields
from autotune.frameworks.megatron.hybrid import CHUNK_SEPARATOR, MTP_SEPARATOR
from autotune.frameworks.megatron.kept import kept_settings, with_kept_settings
from autotune.frameworks.megatron.keys import LAYOUT, MUON_LAYOUT, OFF_SWITCHES, flag_of
from autotune.frameworks.megatron.log import EVERY_STEP_FLAGS
from autotune.frameworks.megatron.stages import uneven_text
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import launched_ranks, show_every_rank
from autotune.inputs.commands.megatron.arguments import (
    MODEL_DEFAULTS,
    RECIPE_DEFAULTS,
    final_arguments,
    stated_arguments,
)
from autotune.inputs.commands.megatron.axes import forbidden_choices, search_axes
from autotune.inputs.commands.megatron.edits import EDITABLE, edit_flags
from autotune.inputs.commands.megatron.flags import MegatronFlags
from autotune.inputs.commands.megatron.model import model_section
from autotune.inputs.commands.megatron.notes import unknown_flag_notes
from autotune.inputs.commands.shell_script import trainer_call
from autotune.inputs.commands.stack import Reading, Stack
from autotune.inputs.commands.words import UserCommand, flag_values, typed_value
from autotune.schema.errors import BadInput
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe

# ms-swift has the same names with underscores, so these are matched as they are spelt.
TELLING_FLAGS = re.compile(r"--(tensor|pipeline|expert)-model-parallel-size(=.*)?")
PROGRAMS = re.compile(r"pretrain_(gpt|bert|t5|mamba|hybrid|vlm)\w*\.py")
# A trial runs without these. Megatron takes an empty value for no value in the first few.
EMPTIED_IN_TRIALS = ("save", "tensorboard-dir", "wandb-project")
REMOVED_IN_TRIALS = re.compile(
    r"""
    non_persistent_.* | save_(params|activations|tokens_per_expert|wgrads|dgrads)_interval
    | logits_save_dir | log_progress | config_logger_dir | moe_routing_trace_path | ckpt_step
    | exit_on_missing_checkpoint | moe_use_upcycling | full_validation | rampup_batch_size
    | step_batch_size_schedule | profile | use_pytorch_profiler | record_memory_history
    | otel_enabled | enable_ft_package | adlr_autoresume | result_rejected_tracker_filename
    """,
    re.VERBOSE,
)


def is_megatron(command: UserCommand) -> bool:
    """Return whether the command itself, and not a script that it names, runs Megatron-LM."""
    names = {word.partition("=")[0] for word in command.arguments}
    return bool(
        PROGRAMS.fullmatch(command.name)
        or any(map(TELLING_FLAGS.fullmatch, command.arguments))
        or names >= {"--num-layers", "--num-attention-heads", "--micro-batch-size", "--seq-length"}
    )


class MegatronStack(Stack):
    """This reads and edits a Megatron-LM command, or a shell script that runs one."""

    def __init__(self, command: UserCommand) -> None:
        call = trainer_call(command, is_megatron)
        if call is None:
            raise BadInput(f"`{' '.join(command.words)}` runs no Megatron-LM command.")
        self.command = command
        self._call, self._words = call, flag_values(call.command.arguments)
        if "deepspeed" in self._words:
            raise BadInput(
                "This is Megatron-DeepSpeed, whose JSON has the ZeRO stage and the offload. Name "
                "that file as baseline=, with the layout, and tune it with trainer.command."
            )
        stated, self._unresolved = stated_arguments(self._words)
        self._require_resolved_recipe()
        self._ranks = launched_ranks(call.command)
        self._arguments = final_arguments(stated, self._ranks.total)
        self._flags = MegatronFlags(call, stated)
        if not self._flags.exists(MUON_LAYOUT):
            self._arguments["layer_wise_param_layout"] = None
        self._fields = self._recipe_fields()

    @staticmethod
    def recognises(command: UserCommand) -> bool:
        """Return whether the command runs Megatron-LM."""
        with suppress(BadInput):
            return trainer_call(command, is_megatron) is not None
        return False

    def read(self) -> Reading:
        """Return what the command trains, and what is worth searching."""
        reading = self.read_baseline()
        axes, notes = search_axes(self._fields, self._arguments, self._flags)
        forbidden, reasons = forbidden_choices(self._fields, self._arguments, self._flags)
        return replace(
            reading,
            framework={**reading.framework, **forbidden},
            axes=axes,
            editable=EDITABLE,
            notes=(*reading.notes, *notes, *reasons),
        )

    def read_baseline(self) -> Reading:
        """Return what the flags say, with Megatron's defaults for the rest."""
        baseline = with_kept_settings(self._fields, self._arguments)
        job = self._job()
        if "global_batch" not in job and "global_batch_size" not in self._unresolved:
            baseline = baseline | {"accumulation_steps": 1}
        is_told = self._unresolved.keys().isdisjoint(MODEL_DEFAULTS)
        framework: dict[str, Any] = {"extends": "megatron"}
        layers, pp = self._arguments["num_layers"] or 0, self._fields["pp"]
        if not self._flags.exists(LAYOUT) and layers % (pp * self._fields["vpp"]) == 0:
            framework["stage_split"] = "even"
        if not self._flags.exists(MUON_LAYOUT):  # Such a release deals out matrices in turn.
            framework["usual"] = {"balanced_muon": False}
        model = model_section(self._arguments, self._call.command.name) if is_told else None
        if model and not model["dropout"]:
            job["stated"] = [STATED_DROPOUT]  # or an export would leave Megatron's own
        return Reading(
            framework=framework,
            model=model,
            job=job,
            devices=self._ranks.total,
            devices_per_node=self._ranks.per_node,
            baseline=baseline,
            notes=(*self._call.notes, *unknown_flag_notes(self._words)),
        )

    def edit(self, draft: Draft, problem: Problem, baseline: Recipe, recipe: Recipe) -> None:
        """Change the flags of the fields that differ, and those that must follow."""
        kept = kept_settings(self._fields, self._arguments)
        with self._call.editing(draft) as edited:
            edit_flags(edited, self._flags, kept, problem, baseline, recipe)

    def isolate(self, draft: Draft, scratch: Path) -> None:
        """Make the draft a trial's. It starts from random weights, at the full global batch."""
        self._call.require_editable()
        flags = self._flags
        if flags.has("use-checkpoint-args"):
            raise BadInput(
                "A trial loads no checkpoint, so it cannot run with --use-checkpoint-args. "
                "Give the model's flags in its place."
            )
        for flag in EMPTIED_IN_TRIALS:
            flags.set(draft, flag, "" if flags.is_fixed(flag) else None)
        for flag in ("load", "pretrained-checkpoint"):
            nowhere = str(scratch / "no-checkpoint")
            flags.set(draft, flag, nowhere if flags.is_fixed(flag) else None)
        for name in filter(REMOVED_IN_TRIALS.fullmatch, self._words):
            flags.set(draft, name.replace("_", "-"), None)
        if flags.has("step-batch-size-schedule"):
            flags.set(draft, "global-batch-size", self._job().get("global_batch"))
        for flag, value in {**EVERY_STEP_FLAGS, "eval-iters": 0, "no-one-logger": True}.items():
            if flags.exists(flag):
                flags.set(draft, flag, value)
        show_every_rank(draft)

    def end_after(self, draft: Draft, steps: int) -> None:
        """Have Megatron exit at that step. Its schedules stay as they are."""
        self._flags.set(draft, "exit-interval", steps)

    def switch_value(self, name: str, listed: Sequence[Choice] = ()) -> Choice:
        """Return the value of a flag, also if a script gives it or Megatron's default holds."""
        is_on_or_off = bool(listed) and all(isinstance(value, bool) for value in listed)
        value = self._arguments.get(name, self._flags.has(name) if is_on_or_off else None)
        value = typed_value(value) if isinstance(value, str) else value
        return value if isinstance(value, int | float | str) else None

    def set_switch(self, draft: Draft, name: str, old: Choice, new: Choice) -> None:
        """Change the flag that `recipe.extra.NAME` stands for, and list the edit."""
        with self._call.editing(draft) as edited:
            self._flags.change(edited, flag_of(name), not new if name in OFF_SWITCHES else new)

    def _require_resolved_recipe(self) -> None:
        for name, source in self._unresolved.items():
            if name in RECIPE_DEFAULTS:
                raise BadInput(
                    f"In {self._call.script}, --{flag_of(name)} is {source}, which cannot be "
                    "resolved without a run. Set its variable in the environment, or give the "
                    "command that the script runs."
                )

    def _recipe_fields(self) -> dict[str, Any]:
        try:
            fields = recipe_fields(self._arguments)
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise BadInput(
                "Megatron's flags do not give a whole recipe. --recompute-method block needs "
                "--num-layers and --recompute-num-layers, a sharding strategy must be one of "
                "Megatron's, and --num-distributed-optimizer-instances needs a number of ranks."
            ) from error
        # A hybrid's pattern has its stages in it.
        blocks = str(self._arguments["hybrid_layer_pattern"]).partition(MTP_SEPARATOR)[0]
        if CHUNK_SEPARATOR in blocks:
            fields["stage_layers"] = uneven_text(list(map(len, blocks.split(CHUNK_SEPARATOR))))
        return fields | {"micro_batch": fields["micro_batch"] or "auto"}

    def _job(self) -> dict[str, Any]:
        arguments = self._arguments
        seq_len, batch = arguments["seq_length"], arguments["global_batch_size"]
        schedule = str(arguments.get("step_batch_size_schedule"))
        if last_batch := re.search(r":(\d+)\s*$", schedule):  # as in "0:768 250B:1536"
            batch = int(last_batch[1])
        sequences = arguments["train_samples"] or (arguments["train_iters"] or 0) * (batch or 0)
        job = {
            "seq_len": seq_len,
            "packing": "auto",  # It packs documents into rows, if a job.dataset is given.
            "global_batch": batch,
            "learning_rate": arguments["lr"],
            "adam_eps": arguments["adam_eps"],
            "seed": arguments["seed"],
            "tokens": sequences * (seq_len or 0),
        }
        stated = {name: value for name, value in job.items() if value}
        return stated | {"grad_clip": arguments["clip_grad"] or None}
