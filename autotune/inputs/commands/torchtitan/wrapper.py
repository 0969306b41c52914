"""What no flag of torchtitan can change is changed by a module that calls the user's config."""

import os

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.words import UserCommand, flag_values

START_IN_0_4 = '''"""Your torchtitan config, with the edits of autotune."""

from torchtitan.distributed import activation_remat as remat

import {module} as yours


def {function}():
    config = yours.{function}()
'''
# Release 0.3 has short names for its own modules, which only its manager resolves.
START_IN_0_3 = '''"""Your torchtitan config, with the edits of autotune."""

from torchtitan.config import ConfigManager


def {function}():
    config, _ = ConfigManager()._load_config(["--module", {module!r}, "--config", {function!r}])
'''
END = "    return config\n"


class Wrapper:
    """This writes the module that wraps one command's config function."""

    def __init__(self, command: UserCommand, start: str) -> None:
        flags = flag_values(command.arguments)
        self.module, self.function = flags["module"][0], flags["config"][0]
        self._start = start

    def add(self, draft: Draft, lines: str) -> str:
        """Add lines that change `config` to the draft, and return where the user would put them."""
        name = f"{self.module.rpartition('.')[2]}_edited"
        text = draft.files.get(f"{name}.py")
        if text is None:
            text = self._start.format(module=self.module, function=self.function)
            users_path = {**os.environ, **draft.command.environment}.get("PYTHONPATH")
            paths = filter(None, [str(draft.folder), users_path])
            draft.set_variable("PYTHONPATH", os.pathsep.join(paths))
            draft.set_flag("--module", name)
        draft.set_file(f"{name}.py", text.removesuffix(END) + lines + END)
        return f"{self.module}.{self.function}"
