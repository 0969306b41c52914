"""This is the stack of any command that is built on the Hugging Face Trainer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.deepspeed.quantisation import half_quantised_notes
from autotune.frameworks.transformers.keys import ACCELERATE_KEYS, TOOLS, TRANSFORMERS, Tool
from autotune.frameworks.transformers.settings import (
    SWITCHES,
    library_fields,
    named_fields,
    recipe_fields,
    switches_of,
)
from autotune.inputs.commands.documents import value_at
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.stack import WHERE_LEGAL, Reading, Stack
from autotune.inputs.commands.trainer.axes import default_axes, editable_choices, refused_values
from autotune.inputs.commands.trainer.editor import Editor
from autotune.inputs.commands.trainer.from_files import (
    ATTENTION_IN_KEYWORDS,
    DTYPE_IN_KEYWORDS,
    setup_from_files,
)
from autotune.inputs.commands.trainer.kernels import implementation_for
from autotune.inputs.commands.trainer.profile import (
    command_profile,
    fp32_notes,
    gains_master_weights,
    job_keys,
)
from autotune.inputs.commands.trainer.sharding import (
    edit_sharding,
    is_sharded_by_accelerate,
    library_to_edit,
    quantisation_changes,
    stop_fsdp_checkpointing,
)
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.commands.trainer.tasks import task_keys, task_notes
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.commands.workload import job_section, model_section
from autotune.schema.errors import BadInput
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe, as_typed
from autotune.schema.reports import Settings, Setup
from autotune.schema.tuned import Edit

AXOLOTL_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
AXOLOTL_OLDER_ATTENTION_KEYS = (
    *("flash_attention", "flex_attention", "sdp_attention", "eager_attention"),
    *("xformers_attention", "sage_attention"),
)
AXOLOTL_LIGER_KERNELS = ("liger_rms_norm", "liger_glu_activation", "liger_rope")
IN_THE_MODEL = "the call of gradient_checkpointing_enable or prepare_model_for_kbit_training"


def tool_named_by(command: UserCommand) -> Tool | None:
    """Return the fine-tuning tool that the command itself starts, if it starts one."""
    return next((tool for tool in TOOLS.values() if command.name in tool.programs), None)


class TrainerStack(Stack):
    """This stack knows the command from a run of it if there was one, or else from its files."""

    def __init__(
        self,
        command: UserCommand,
        setup: Setup | None,
        tool: Tool | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.command = command
        named = tool or tool_named_by(command)
        self._takes_keys = (
            named is not None or setup is None or not setup.argv or _parses_keys(command, setup)
        )
        if self._takes_keys:
            tool = named or (TOOLS[setup.tool] if setup else TRANSFORMERS)
            self._stated = Stated(command, tool, setup.origin if setup else None)
        else:  # The script's own flags and files mean whatever it makes of them.
            assert setup is not None
            self._stated = Stated(replace(command, arguments=()), TOOLS[setup.tool])
        self._notes = list(notes)
        if setup is None:
            setup, unknown_keys = setup_from_files(self._stated, command)
            self._notes += unknown_keys
        assert setup.settings is not None
        self.setup, self._settings = setup, setup.settings
        self._library = self._settings.library
        if self._library == "none":
            self._library = library_to_edit(self._stated, setup, self._settings)

    def read(self) -> Reading:
        setup, settings = self.setup, self._settings
        editor = self._editor(Draft(self.command, Path()))
        choices = editable_choices(editor, settings)
        model, model_notes = model_section(setup)
        job = job_section(setup, model, self._max_length(), task_keys(setup)) | job_keys(setup)
        of_the_libraries = self._library_fields(model)
        baseline: dict[str, Any] = recipe_fields(setup) | of_the_libraries
        choices = {field: choices[field] for field in choices if field in baseline}
        axes = default_axes(editor, settings, choices)
        if gains_master_weights(setup, baseline, self._library):
            axes["master_weights"] = None
        framework = command_profile(setup, model, baseline, choices, self._library)
        framework |= {"tool": self._stated.tool.name, "command_keys": self._command_keys(editor)}
        if "global_batch" not in job:
            baseline["accumulation_steps"] = settings.accumulation_steps
        # These are the profile's usual values, so a recipe has them wherever they are legal.
        if named := named_fields(settings):
            baseline = {field: baseline[field] for field in baseline if field not in named}
            baseline[WHERE_LEGAL] = named
        return Reading(
            framework=framework,
            model=model,
            job=job,
            devices=setup.devices,
            devices_per_node=setup.ranks_per_node
            and setup.ranks_per_node * setup.replicas_per_rank,
            baseline=baseline,
            trainer_fields=frozenset({*of_the_libraries, WHERE_LEGAL}.intersection(baseline)),
            axes=axes,
            editable=frozenset(choices),
            refusals=refused_values(editor, settings),
            notes=(
                *self._notes,
                *half_quantised_notes(settings.zero, settings.deepspeed_sizes),
                *task_notes(setup),
                *fp32_notes(setup),
                *model_notes,
            ),
        )

    def edit(self, draft: Draft, problem: Problem, baseline: Recipe, recipe: Recipe) -> None:
        editor = self._editor(draft)
        if self._stated.config_path:
            draft.copy_of(self._stated.config_path)
        old, new = self._settings, self._settings_for(problem, recipe)
        editor.change("micro_batch", old.micro_batch, new.micro_batch)
        if "batch_size" not in self._stated.values or self.setup.tool != "axolotl":
            editor.change("accumulation_steps", old.accumulation_steps, new.accumulation_steps)
        if self.setup.tool == "axolotl" and new.micro_batch > old.micro_batch:
            self._keep_axolotl_eval_batch(editor)
        if new.checkpointing != old.checkpointing:
            self._edit_checkpointing(editor, new.checkpointing)
        for name in ("compile", "chunked_loss", "offloads_activations"):
            editor.change(name, getattr(old, name), getattr(new, name))
        for name in ("bf16", "fp16"):
            editor.change(name, old.precision == name, new.precision == name)
        changes = recipe.changes_from(baseline)
        if "expert_kernel" in changes:
            editor.change("expert_kernel", baseline.expert_kernel, recipe.expert_kernel)
        if "sync_each_batch" in changes:
            self._edit_sync_each_batch(editor, recipe.sync_each_batch)
        if "dp_overlap" in changes:
            new = replace(new, dp_overlap=recipe.dp_overlap)
        # Where the switch is searched, it decides the kernel and makes the edit.
        if "attention_kernel" in changes and "attn_implementation" not in dict(recipe.extra):
            implementation = implementation_for(recipe.attention_kernel, old)
            if implementation != old.attn_implementation:
                self.set_switch(
                    draft, "attn_implementation", old.attn_implementation, implementation
                )
        edit_sharding(editor, old, new, quantisation_changes(problem, old, baseline, recipe))

    def switch_value(self, name: str, listed: Sequence[Choice] = ()) -> Choice:
        if name in SWITCHES:
            return switches_of(self._settings)[name]
        value = self._stated.values.get(name, self.setup.arguments.get(name))
        return value if isinstance(value, int | float | str) else None

    def set_switch(self, draft: Draft, name: str, old: Choice, new: Choice) -> None:
        editor = self._editor(draft)
        package = _package_for(name, new)
        if package and self.setup.argv and package not in self.setup.installed:
            raise BadInput(
                f"recipe.extra.{name}={as_typed(new)} needs {package}, which the command's Python "
                "does not have. Install it there, or leave that value out."
            )
        if name == "sync_each_batch":
            self._edit_sync_each_batch(editor, bool(new))
        elif name == "attn_implementation" and value_at(self._stated.values, ATTENTION_IN_KEYWORDS):
            keywords = self._stated.values["model_init_kwargs"]  # They overrule TRL's own key.
            editor.set("model_init_kwargs", keywords, keywords | {name: new})
        elif name in SWITCHES:
            editor.change(name, old, new)
        else:
            editor.set(name, old, new)
        if self.setup.tool == "axolotl":
            self._follow_axolotl_switch(editor, name, new)

    def change_setting(self, draft: Draft, setting: str, new: Any) -> None:
        """Change a setting of the tool's table that is no recipe field, and list the edit."""
        if setting == "dtype" and value_at(self._stated.values, DTYPE_IN_KEYWORDS):
            raise BadInput(f"{DTYPE_IN_KEYWORDS} overrules dtype. Change it there.")
        self._editor(draft).change(setting, self._stated.setting(setting), new)

    def isolate(self, draft: Draft, scratch: Path) -> None:
        """Leave the draft as it is. The hook isolates a Trainer, however it was started."""

    def _editor(self, draft: Draft) -> Editor:
        return Editor(draft, self._stated, self.setup, takes_keys=self._takes_keys)

    def _command_keys(self, editor: Editor) -> list[str]:
        """Return the keys that the user wrote or an edit would, for settings that have several."""
        stated = self._stated
        keys = [
            stated.key_for(setting) or editor.key_for(setting)
            for setting, key in stated.tool.keys.items()
            if key.older
        ]
        if is_sharded_by_accelerate(editor, self._settings):
            keys += ACCELERATE_KEYS.values()
        return [key.name for key in keys if key]

    def _library_fields(self, model: dict[str, Any] | None) -> dict[str, Choice]:
        """Return the baseline's fields that say how the Trainer's libraries work."""
        if self.setup.is_of_earlier_release:
            return {}
        fields = library_fields(self._settings)
        if self._library.startswith("fsdp"):  # even if only an edit would bring it in
            fields["sync_each_batch"] = self._settings.sync_each_batch
        if model is not None and not model.get("experts"):
            del fields["expert_kernel"]
        if self._settings.library == "deepspeed":
            fields["collective_dtype"] = None
        return fields

    def _max_length(self) -> Any:
        return self.setup.arguments.get("max_length") or self._stated.setting("max_length")

    def _settings_for(self, problem: Problem, recipe: Recipe) -> Settings:
        """Return the settings of the recipe's fields. Its switches are edited one by one."""
        parts = offloaded(recipe.offload)
        has_liger = switches_of(self._settings, recipe)["use_liger_kernel"]
        settings = replace(
            self._settings,
            micro_batch=recipe.micro_batch,
            accumulation_steps=problem.accumulation_steps(recipe),
            checkpointing=recipe.recompute != "none",
            compile=recipe.compile,
            chunked_loss=self._settings.chunked_loss if has_liger else recipe.fused_loss,
            zero=recipe.zero,
            sharded_loading=recipe.sharded_loading,
            precision=recipe.precision,
        )
        if recipe.offload == recipe_fields(self.setup)["offload"]:
            return settings
        return replace(
            settings,
            offloads_optimizer="optimizer" in parts,
            offloads_parameters="parameters" in parts,
            offloads_activations="activations" in parts,
        )

    def _edit_checkpointing(self, editor: Editor, is_on: bool) -> None:
        if not is_on and stop_fsdp_checkpointing(editor):
            return
        is_argument_on = self.setup.arguments.get("gradient_checkpointing", True)
        if is_on or is_argument_on or self.setup.tool not in ("transformers", "trl"):
            editor.change("checkpointing", not is_on, is_on)
            return
        # The script turns it on in the model, where no key reaches.
        edit = Edit(
            key="gradient_checkpointing", old=True, new=False, place=IN_THE_MODEL, is_in_code=True
        )
        editor.set_by_hook(edit.key, edit.new)
        editor.draft.edits.append(edit)

    def _edit_sync_each_batch(self, editor: Editor, is_on: bool) -> None:
        stated, key = self._stated, "gradient_accumulation_kwargs"
        written = stated.values.get("accelerator_config")
        if isinstance(written, str):
            editor.set_in(editor.draft.copy_of(written), f"{key}.sync_each_batch", is_on)
            editor.point("accelerator_config", editor.draft.path_of_copy(written))
        elif stated.config_path and "accelerator_config" not in stated.on_command_line:
            document = editor.draft.copy_of(stated.config_path)
            editor.set_in(document, f"accelerator_config.{key}.sync_each_batch", is_on)
        else:
            old = written or self.setup.arguments.get("accelerator_config", {})
            editor.set("accelerator_config", old or None, old | {key: {"sync_each_batch": is_on}})

    def _keep_axolotl_eval_batch(self, editor: Editor) -> None:
        """Axolotl evaluates at the micro-batch's size unless told, and no trial has tested that."""
        values = self._stated.values
        evaluates = values.get("val_set_size") or values.get("test_datasets")
        if evaluates and "eval_batch_size" not in values:
            editor.set("eval_batch_size", None, self._settings.micro_batch)

    def _follow_axolotl_switch(self, editor: Editor, name: str, value: Choice) -> None:
        values = self._stated.values
        if name == "use_liger_kernel" and value:
            plugins = values.get("plugins", [])
            if AXOLOTL_LIGER_PLUGIN not in plugins:
                editor.set("plugins", plugins or None, [*plugins, AXOLOTL_LIGER_PLUGIN])
            for key in AXOLOTL_LIGER_KERNELS:
                editor.set(key, values.get(key), True)
        if name == "attn_implementation":  # It refuses the older keys beside the new one.
            for key in sorted(values.keys() & AXOLOTL_OLDER_ATTENTION_KEYS):
                editor.set(key, values[key], None)


def _package_for(name: str, value: Choice) -> str | None:
    """Return the optional package that this value of a switch needs, if any."""
    if name == "use_liger_kernel" and value:
        return "liger_kernel"
    if (name, value) == ("attn_implementation", "flash_attention_2"):
        return "flash_attn"
    is_low_bit = name == "optim" and ("8bit" in str(value) or "paged" in str(value))
    return "bitsandbytes" if is_low_bit and "torch" not in str(value) else None


def _parses_keys(command: UserCommand, setup: Setup) -> bool:
    """Return whether the script that the command names hands its flags or a file to a parser."""
    names_the_script = bool(command.start) or command.name == Path(setup.argv[0]).name
    count = len(command.arguments)
    has_the_arguments = setup.argv[len(setup.argv) - count :] == command.arguments
    if not (setup.origin.keys and has_the_arguments and (names_the_script or count)):
        return False
    if setup.origin.file is None:
        return True
    return any(
        Path(word).resolve() == Path(setup.origin.file).resolve() for word in command.arguments
    )
