"""Load the request of a sweep. With a command after `--`, that takes a first run of the command."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.inputs.commands.request import CommandSettings, template_setting
from autotune.inputs.commands.stacks import logging_stack, stack_for
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.inputs.commands.words import UserCommand, parse_command
from autotune.inputs.config.frameworks import FORMER_PROFILES
from autotune.inputs.config.job_dataset import refuse_dataset_beside_command
from autotune.inputs.config.keys import check_nothing_to_compare
from autotune.inputs.config.request import load_request
from autotune.inputs.files import exists, read_mapping
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.observer import Observer
from autotune.schema.recipe import SIMPLEST
from autotune.schema.reports import Setup
from autotune.schema.request import Request
from autotune.schema.sweep_files import CONFIG, FIRST_RUN
from autotune.storage.command_folder import (
    command_folder,
    remember_command,
    start_afresh,
    stored_command,
    why_stale,
)
from autotune.storage.folder import locked, refuse_secrets
from autotune.storage.later_fields import is_of_first_release
from autotune.storage.location import resumed_manifest
from autotune.tuning.mixed_clusters import check_command_on_pools
from autotune.tuning.runners.attached.first_run import read_first_run, run_first, setup_of
from autotune.tuning.runners.ray.discovery import ray_gpu_node


def load_sweep_request(
    words: Sequence[str],
    command_words: Sequence[str] | None,
    config_dir: Path | None,
    observer: Observer,
    *,
    may_run: bool = True,
) -> Request:
    """Return the request for the settings, and for the command after `--` if there is one.

    The first word may be the folder of a sweep to resume. Without `may_run`, a command that has
    not had its first run is read from its config files.
    """
    words, command_words = settings_and_command(words, command_words)
    if command_words is None:
        return _request_of_settings(words, config_dir, observer)

    sweep = CommandSweep(words, command_words, config_dir)
    reasons = why_stale(sweep.folder, sweep.how_to_run)
    if not may_run:
        return sweep.request() if reasons is None else sweep.request_from_files()
    with locked(sweep.folder):
        if reasons is not None:
            finished = None
            if sweep.needs_first_run:
                finished = run_first(sweep.how_to_run, sweep.command, sweep.folder, observer)
            sweep.begin(finished, reasons, observer)
    return sweep.remembered_request()


def settings_and_command(
    words: Sequence[str], command_words: Sequence[str] | None
) -> tuple[Sequence[str], Sequence[str] | None]:
    """Return the settings and the command, once a folder or a template has been taken for them."""
    if command_words is None and words and (stored := stored_command(Path(words[0]))):
        return [*stored.settings, *words[1:], f"out={words[0]}"], stored.words
    if command_words and (template := template_setting(command_words)):
        return [*words, template], None
    return words, command_words


class CommandSweep:
    """This is the sweep of a command after `--`, before anything is known of what it trains.

    Attributes:
        command: The user's command.
        how_to_run: A request that says how to run it. Its problem is a placeholder.
        folder: The sweep's folder, which need not exist.
    """

    def __init__(
        self, words: Sequence[str], command_words: Sequence[str], config_dir: Path | None
    ) -> None:
        self._words = words
        self._settings = CommandSettings(words, parse_command(command_words), config_dir)
        check_nothing_to_compare(self._settings.typed.values)  # before the first run is spent
        refuse_dataset_beside_command(self._settings.typed.values)
        self.command = self._settings.command
        self.how_to_run = self._settings.first_run_request()
        refuse_secrets(self.how_to_run)
        check_command_on_pools(self._settings.typed, self.how_to_run, config_dir)
        self.folder = command_folder(self.how_to_run, self.command.title, self._settings.typed)

    @property
    def needs_first_run(self) -> bool:
        """Whether only a run shows what the command trains."""
        return not logging_stack(self.command)

    def begin(self, first_run: Path | None, reasons: list[str], observer: Observer) -> None:
        """Set aside whatever the folder held, for these reasons, and take a finished first run."""
        if note := start_afresh(self.folder, reasons):
            observer.note(note)
        if first_run:
            shutil.rmtree(self.folder / FIRST_RUN, ignore_errors=True)
            first_run.rename(self.folder / FIRST_RUN)

    def request(self) -> Request:
        """Return the request to tune the command, by its first run if it needs one."""
        setup = first_setup(self.how_to_run, self.command, self.folder)
        request = self._request_with(setup)
        if setup and setup.peak_bytes > request.problem.cluster.memory_bytes:
            # It fitted, but not in cluster.memory.
            return self._request_with(replace(setup, ran_out_of_memory=True))
        return request

    def remembered_request(self) -> Request:
        """Return that request, and store what was typed, so that the folder can resume it."""
        request = self.request()
        remember_command(self.folder, request, self.command.words, self._words)
        return request

    def request_from_files(self) -> Request:
        """Return the request as the command's config files alone give it."""
        return self._request_with(None)

    def _request_with(self, setup: Setup | None) -> Request:
        stack = stack_for(self.command, setup, self.how_to_run.trainer)
        return self._settings.sweep_request(stack, setup, self.folder)


def _request_of_settings(
    words: Sequence[str], config_dir: Path | None, observer: Observer
) -> Request:
    """Return the request, in the profile that its framework's name gave when its sweep began."""
    load = partial(
        load_request,
        words,
        config_dir=config_dir,
        for_sweep=True,
        trains=True,
        find_ray_node=ray_gpu_node,
    )
    request = load()
    name = request.problem.framework.name
    if name not in FORMER_PROFILES or resumed_manifest(request):
        return request
    try:
        former = load(former_profiles=True)
    except BadInput:  # The former profile refuses these settings, so it began no such sweep.
        return request
    stored = resumed_manifest(former)
    if stored is None or not is_of_first_release(stored):
        return request
    observer.note(
        f"This sweep began when {name} was another name for {FORMER_PROFILES[name]}, and goes on "
        f"in that profile. Another out= starts one in {name}'s own."
    )
    return former


def first_setup(request: Request, command: UserCommand, folder: Path) -> Setup | None:
    """Return what the first run showed, or None for a command that needs no such run."""
    if logging_stack(command):
        return None
    first_run = read_first_run(folder)
    if first_run is None:
        raise BadInput(f"{folder / FIRST_RUN} is missing or damaged. Choose another out=.")
    setup = setup_of(*first_run, request.run(SIMPLEST))
    if setup is not None:
        return setup
    # It ran out of memory as it loaded its model, so only its files can say what it trains.
    from_files = TrainerStack(command, None).setup
    if not from_files.model_name:
        raise NothingFits(
            f"`{shlex.join(command.words)}` ran out of memory before it began to train, where no "
            "speed setting helps. Load the model in 16 or 4 bits, or sharded. "
            f"Its log is in {folder / FIRST_RUN}."
        )
    if _is_of_earlier_release(folder):
        from_files = replace(from_files, tool_version=None)
    if from_files.settings and _was_stored_without_fp32_weights(folder):
        from_files = replace(from_files, settings=replace(from_files.settings, has_fp32_base=False))
    return replace(from_files, ran_out_of_memory=True)


def _was_stored_without_fp32_weights(folder: Path) -> bool:
    """Return whether the folder has a sweep whose identity lacks `job.fp32_frozen_weights`."""
    config = folder / CONFIG
    return exists(config) and not read_mapping(config).get("job", {}).get("fp32_frozen_weights")


def _is_of_earlier_release(folder: Path) -> bool:
    """Return whether the folder's sweep was stored before profiles named their versions."""
    config = folder / CONFIG
    return exists(config) and read_mapping(config).get("framework", {}).get("version") is None
