"""Make a trial of the user's command: its edits, its isolation, its port and its hook."""

from dataclasses import replace
from pathlib import Path

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import use_port
from autotune.inputs.commands.outputs import output_folders
from autotune.inputs.commands.stack import Stack
from autotune.inputs.commands.stacks import edited, stack_for
from autotune.inputs.commands.words import command_of
from autotune.inputs.source_files import source_files
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.sweep_files import HOOK, SCRATCH
from autotune.schema.template import Command
from autotune.tuning.runners.hook.files import hooked


def stack_of(request: Request) -> Stack:
    """Return the stack of the request's command."""
    return stack_for(command_of(request.trainer), request.setup, request.trainer)


def draft_for(request: Request, stack: Stack, recipe: Recipe, folder: Path) -> Draft:
    """Return the command, changed from the user's own recipe to this one."""
    assert request.baseline is not None, "the command is the baseline"
    return edited(stack, folder.absolute(), request.problem, request.baseline, recipe)


def runnable(draft: Draft) -> Command:
    """Return the draft's command, with its leading NAME=value words as its environment."""
    return Command(replace(draft.command, variables=()).words, draft.command.environment)


def trial_command(
    request: Request,
    stack: Stack,
    recipe: Recipe,
    folder: Path,
    port: int | None = None,
    *,
    ends_itself: bool = False,
) -> tuple[Command, dict[str, str]]:
    """Return a trial's command, and the files that it expects in the folder. Nothing is written.

    A trial that runs beside others needs a `port` of its own. With `ends_itself`, Megatron-LM and
    torchtitan stop after the trial's steps, with no driver to stop them.
    """
    draft = draft_for(request, stack, recipe, folder)
    if draft.in_code:
        accumulation_steps = request.problem.accumulation_steps(recipe)
        draft.tuned_training["edited_rows_per_rank"] = recipe.micro_batch * accumulation_steps
    stack.isolate(draft, folder.absolute() / SCRATCH)
    if ends_itself:
        stack.end_after(draft, request.trainer.steps)
    if port:
        use_port(draft, port)
    if request.setup is None:
        return runnable(draft), draft.files
    command, files = hooked(
        runnable(draft),
        folder.absolute().parent.parent / HOOK,
        folder,
        steps=request.trainer.steps,
        times_any_loop=request.setup.settings is None,
        output_folders=output_folders(stack.command.words, source_files(request)),
        longest_rows=request.setup.longest_rows,
        sets_arguments=bool(draft.in_code),
    )
    return command, draft.files | files
