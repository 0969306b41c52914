"""Set and remove the flags of a Megatron command, which its shell script may partly hold."""

import os
from functools import cached_property

from autotune.frameworks.megatron.keys import Arguments
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.megatron.arguments import ARGUMENT_BY_FLAG, DEFAULTS
from autotune.inputs.commands.shell_script import TrainerCall
from autotune.inputs.commands.words import flag_name, flag_values
from autotune.inputs.files import user_path
from autotune.schema.errors import BadInput
from autotune.schema.tuned import IN_THE_COMMAND, Edit

# Megatron declares its flags in these files, beside the script that trains.
DECLARING_FILES = ("megatron/arguments.py", "megatron/training/**/*.py")
# It also makes a flag of each field that this file declares.
MODEL_CONFIG = "megatron/core/transformer/transformer_config.py"


class MegatronFlags:
    """These are the flags of one command. Its methods change drafts of that command."""

    def __init__(self, call: TrainerCall, stated: Arguments) -> None:
        self._call, self._stated = call, stated
        self._names = flag_values(call.command.arguments).keys()

    def has(self, flag: str) -> bool:
        """Return whether the command gives a flag, which is named without its leading dashes."""
        return flag_name(flag) in self._names

    def is_fixed(self, flag: str) -> bool:
        """Return whether the user's script gives a flag or a variable, which then has to stay."""
        return flag_name(flag) in self._call.fixed

    def exists(self, flag: str) -> bool:
        """Return whether the user's release has a flag, or True if its source is not found."""
        return not self._source or flag in self._source or flag_name(flag) in self._source

    def is_in_model_config(self, flag: str) -> bool:
        """Return whether the user's release has a flag's field, or True if that is not found."""
        source = self._text_of(MODEL_CONFIG)
        return not source or flag_name(flag) in source

    def value_of(self, flag: str) -> object:
        """Return the value that is in force for a flag. A switch's is whether it is given."""
        name = ARGUMENT_BY_FLAG.get(flag_name(flag), flag_name(flag))
        if isinstance(DEFAULTS.get(name), bool):
            return self.has(flag)
        return self._stated.get(name, DEFAULTS.get(name))

    def set(self, draft: Draft, flag: str, value: object) -> None:
        """Give the draft a flag. True is a bare switch, and None or False removes the flag."""
        if value is not None and value is not False:
            draft.set_flag(f"--{flag}", [] if value is True else value)
        elif self.is_fixed(flag):
            raise self._cannot_change(f"--{flag}")
        else:
            draft.set_flag(f"--{flag}", None)

    def change(self, draft: Draft, flag: str, value: object) -> None:
        """Do what `set` does and list the edit, unless that would change nothing."""
        old = self.value_of(flag)
        if value is None or value is False:
            if not self.has(flag):
                return
            value = False if old is True else None
        elif old in (value, [value]):
            return
        self.set(draft, flag, value)
        draft.edits.append(Edit(key=f"--{flag}", old=old, new=value, place=IN_THE_COMMAND))

    def variable(self, name: str) -> str | None:
        """Return the value of an environment variable as the command would get it."""
        return self._call.command.environment.get(name, os.environ.get(name))

    def change_variable(self, draft: Draft, name: str, value: str) -> None:
        """Have the draft set an environment variable, and list the edit."""
        if self._call.command.environment.get(name) == value:
            return
        if self.is_fixed(name):
            raise self._cannot_change(name)
        draft.set_variable(name, value)
        draft.edits.append(Edit(key=name, old=self.variable(name), new=value, place=IN_THE_COMMAND))

    def _cannot_change(self, name: str) -> BadInput:
        return BadInput(
            f"{self._call.script} sets {name}, which no added flag can undo. "
            "Take it out of the script, or give the command that the script runs after --."
        )

    @cached_property
    def _source(self) -> str:
        return self._text_of(*DECLARING_FILES)

    def _text_of(self, *patterns: str) -> str:
        folder = user_path(self._call.command.program).parent
        paths = [path for pattern in patterns for path in folder.glob(pattern)]
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())
