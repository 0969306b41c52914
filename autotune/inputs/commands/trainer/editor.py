"""Set a key of a Trainer's command where the user would: in a flag, a file, or their code."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.transformers.keys import AXOLOTL, TRANSFORMERS, TRL, Key
from autotune.inputs.commands.documents import Document
from autotune.inputs.commands.draft import Draft, as_word
from autotune.inputs.commands.trainer.stated import Stated
from autotune.schema.errors import BadInput
from autotune.schema.reports import Setup
from autotune.schema.tuned import IN_THE_COMMAND, Edit

ALWAYS_ARGUMENTS = (
    *("micro_batch", "accumulation_steps", "compile", "optim", "dataloader_num_workers"),
    "attn_implementation",
)


class Editor:
    """An editor changes one draft, and lists each change in it."""

    def __init__(self, draft: Draft, stated: Stated, setup: Setup, *, takes_keys: bool) -> None:
        """With `takes_keys`, the command's flags or config file reach the tool's parser."""
        self.draft = draft
        self.stated = stated
        self.setup = setup
        self._takes_keys = takes_keys

    def change(self, setting: str, old: Any, new: Any) -> None:
        """Change one of the settings in the tool's table, if the two values differ."""
        if old == new:
            return
        if key := self._parsed_key(setting):
            self.set(key.name, key.spelled(old), key.spelled(new))
            return
        argument = self._argument(setting)
        if argument is None:
            raise BadInput(f"This {self.stated.tool.name} command has no key for {setting}.")
        place = self._in_code(argument.name, argument.spelled(new))
        # The hook sets the Trainer's argument, but the user knows it by their tool's name.
        has_own_names = self.stated.tool not in (TRANSFORMERS, TRL)
        key = self.stated.tool.keys[setting] if has_own_names else argument
        self.draft.edits.append(
            Edit(
                key=key.name,
                old=key.spelled(old),
                new=key.spelled(new),
                place=place,
                is_in_code=True,
            )
        )

    def has_key_for(self, setting: str) -> bool:
        """Return whether `change` can change the setting."""
        return self.key_for(setting) is not None

    def key_for(self, setting: str) -> Key | None:
        """Return the key that `change` sets."""
        return self._parsed_key(setting) or self._argument(setting)

    def set(self, key: str, old: Any, new: Any) -> None:
        """Set one of the tool's keys, and list the edit. None removes the key."""
        place, is_in_code = self.point(key, new), not self.is_parsed(key)
        self.draft.edits.append(Edit(key=key, old=old, new=new, place=place, is_in_code=is_in_code))

    def point(self, key: str, value: Any) -> str:
        """Set a key without listing the edit, as when it must name a copy. Return its place."""
        stated = self.stated
        if not self.is_parsed(key):
            return self._in_code(key, value)
        is_flag = key in stated.on_command_line
        # Axolotl's switches are flags without values, and it has none for nested keys.
        needs_file = stated.tool is AXOLOTL and type(value) not in (int, float, str)
        if stated.config_path is None or (is_flag and not needs_file):
            self._set_on_command_line(key, value)
            if value is not None or key not in stated.in_file:
                return IN_THE_COMMAND
        elif is_flag:
            self._set_on_command_line(key, None)
        assert stated.config_path is not None, "only a file can have stated the key"
        self.draft.copy_of(stated.config_path).set(key, value)
        return stated.config_path

    def set_in(self, document: Document, key: str, new: Any) -> None:
        """Set a dotted key in the copy of any file, and list the edit, if it changes anything."""
        old = document.get(key)
        if old != new:
            document.set(key, new)
            self.draft.edits.append(Edit(key=key, old=old, new=new, place=str(document.path)))

    def accelerate_copy(self) -> Document:
        """Return the copy of Accelerate's config, which the command then names."""
        stated, draft = self.stated, self.draft
        assert stated.accelerate_path is not None
        copy = draft.path_of_copy(stated.accelerate_path)
        if draft.command.launcher == "accelerate":
            draft.set_launcher_flag("--config_file", copy)
        elif stated.tool.name == "trl":
            is_passed_on = "config_file" in stated.values
            self.point("config_file" if is_passed_on else "accelerate_config", copy)
        elif "config_file" not in stated.on_command_line:  # Axolotl passes on what follows --.
            separator = () if "--" in draft.command.arguments else ("--",)
            arguments = (*draft.command.arguments, *separator, "--config_file", copy)
            draft.command = replace(draft.command, arguments=arguments)
        return draft.copy_of(stated.accelerate_path)

    def is_parsed(self, key: str) -> bool:
        """Return whether a flag or the config file can carry the key."""
        is_a_tool = Path(self.draft.command.program).name in self.stated.tool.programs
        return self._takes_keys and (
            is_a_tool or not self.setup.argv or key in self.setup.origin.keys
        )

    def set_by_hook(self, key: str, value: Any) -> None:
        """Have the hook set one of the Trainer's arguments, without listing the edit."""
        settings = self.setup.settings
        assert settings is not None, "only for the Trainer"
        self.draft.in_code[key] = value
        self.draft.tuned_training = {
            "kind": self.setup.origin.kind,
            "rows_per_rank": settings.micro_batch * settings.accumulation_steps,
        }

    def _parsed_key(self, setting: str) -> Key | None:
        """Return the tool's key for the setting, if a flag or the config file can carry it."""
        keys = self.stated.tool.keys
        if setting not in keys:
            return None
        # An older key for the attention back end can name only one of them.
        stated = None if setting == "attn_implementation" else self.stated.key_for(setting)
        key = stated or self._in_this_release(keys[setting]) or keys[setting].best_known
        return key if self.is_parsed(key.name) else None

    def _argument(self, setting: str) -> Key | None:
        """Return the Trainer's argument for the setting, if the hook can set it."""
        key = TRL.keys.get(setting)
        if key is None or setting in ALWAYS_ARGUMENTS:
            return key
        # These tools act on any other setting before they make the Trainer's arguments.
        is_too_late = self.stated.tool not in (TRANSFORMERS, TRL) and setting != "checkpointing"
        return None if is_too_late else self._in_this_release(key)

    def _in_this_release(self, key: Key) -> Key | None:
        """Return the key or its older name. If the release has both, the user's script decides."""
        known = [
            candidate for candidate in key.with_older if candidate.name in self.setup.arguments
        ]
        script = Path((self.setup.origin.line or "").rpartition(":")[0])
        text = script.read_text(errors="replace") if len(known) > 1 and script.is_file() else ""
        named = [candidate for candidate in known if candidate.name in text] or known
        return key.best_known if key.best_known in named else next(iter(named), None)

    def _in_code(self, key: str, value: Any) -> str:
        self.set_by_hook(key, value)
        line = self.setup.origin.line
        if line is None:
            return f"the arguments that {self.draft.command.title} passes on"
        where = line.removeprefix(f"{Path.cwd()}/")
        if key == "attn_implementation":
            return f"the call of from_pretrained in {where.rpartition(':')[0]}"
        return f"the training arguments at {where}"

    def _set_on_command_line(self, key: str, value: Any) -> None:
        tool, draft = self.stated.tool, self.draft
        if tool.overrides != "key=value" or self.stated.config_path is None:
            name = key.replace("_", "-") if tool.overrides == "--dashed-key value" else key
            draft.set_flag(f"--no_{key}", None)
            draft.set_flag(f"--{name}", value)
            return
        words = [
            f"{key}={as_word(value)}" if word.startswith(f"{key}=") else word
            for word in draft.command.arguments
        ]
        draft.command = replace(draft.command, arguments=tuple(words))
