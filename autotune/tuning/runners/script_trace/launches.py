"""Turn the user's command and a recipe into the ranks to trace. No launcher or shell is run."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from autotune.inputs.commands.stacks import edited, logging_call, logging_stack
from autotune.inputs.commands.torchtitan.resolve import known_variables, python_of
from autotune.inputs.commands.torchtitan.stack import is_torchtitan
from autotune.inputs.commands.words import UserCommand, command_of, flag_values
from autotune.inputs.shell.unresolved import as_the_shell_sees, shown
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.sweep_files import SCRATCH
from autotune.tuning.runners.script_trace.process import RankLaunch, Script, rank_variables

MODULE_FLAGS = ("-m", "--module")
# A trace opens none of these, so a script's variable for one need not be set.
NAMES_A_FILE = re.compile(r"--[\w.-]*(path|dir|file|folder|model|name|project|entity)")


def trainer_command(request: Request) -> UserCommand:
    """Return the command that trains, which may be inside the user's shell script."""
    call = logging_call(command_of(request.trainer))
    assert call is not None, "no other command is accepted with trainer=trace"
    return call.command


def script_of(command: UserCommand) -> Script:
    """Return the command's program, with the Python that its ranks would run in."""
    variables = known_variables(command)
    before_program = (*command.start, *command.launcher_options)
    return Script(
        framework="torchtitan" if is_torchtitan(command) else "megatron",
        python=python_of(command, {**os.environ, **variables}.get("PATH")),
        program=shown(command.program),
        is_module=any(word in MODULE_FLAGS for word in before_program[-1:]),
        environment=variables,
    )


def trial_command(
    request: Request, recipe: Recipe, folder: Path
) -> tuple[UserCommand, dict[str, str]]:
    """Return the command with the recipe in it, and the files that it expects in the folder."""
    stack = logging_stack(trainer_command(request))
    assert stack is not None and request.baseline is not None, "the command is the baseline"
    draft = edited(stack, folder.absolute(), request.problem, request.baseline, recipe)
    stack.isolate(draft, folder.absolute() / SCRATCH)
    return draft.command, draft.files


def stage_launch(request: Request, recipe: Recipe, command: UserCommand, stage: int) -> RankLaunch:
    """Return the launch of the first rank of a pipeline stage."""
    cluster = request.problem.cluster
    ranks_between_stages = cluster.devices // recipe.pp
    if "use_tp_pp_dp_mapping" in flag_values(command.arguments):
        ranks_between_stages = recipe.tp * recipe.cp
    variables = known_variables(command)
    return RankLaunch(
        arguments=list(_arguments(command)),
        environment=variables | rank_variables(stage * ranks_between_stages, cluster),
        vocab=request.problem.model.vocab,
        import_paths=list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))),
    )


def _arguments(command: UserCommand) -> Iterator[str]:
    """Yield the program's arguments. One that is an unset variable vanishes, as in a shell."""
    for before, word in zip(("", *command.arguments), command.arguments, strict=False):
        if not word or as_the_shell_sees(word) != "" or NAMES_A_FILE.fullmatch(before):
            yield shown(word)
