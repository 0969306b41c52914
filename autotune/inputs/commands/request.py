"""Load a `Request` from what the user's command says, and from the settings typed before it."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.transformers.keys import TOOLS
from autotune.frameworks.transformers.settings import SWITCH_BY_FIELD, SWITCHES_THAT_ARE_FIELDS
from autotune.inputs.commands.job_size import sized_for
from autotune.inputs.commands.named_field_notes import named_field_notes
from autotune.inputs.commands.stack import WHERE_LEGAL, Reading, Stack
from autotune.inputs.commands.stacks import logging_stack, unrun_stack
from autotune.inputs.commands.traced import traced_reading
from autotune.inputs.commands.unproven import without_unproven_knobs
from autotune.inputs.commands.words import UserCommand, parse_command
from autotune.inputs.commands.workload import UNREADABLE_MODEL
from autotune.inputs.config.axes import as_list
from autotune.inputs.config.compose import compose_config
from autotune.inputs.config.keys import check_override
from autotune.inputs.config.maximum import refuse_max
from autotune.inputs.config.overrides import Overrides, parse_overrides
from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.config.request import load_requests, request_from, requests_from
from autotune.inputs.config.values import escaped
from autotune.inputs.machine import host
from autotune.inputs.machine.catalogue import device_names, entry_of
from autotune.inputs.machine.gpus import Gpu
from autotune.inputs.machine.local import NodeFinder
from autotune.schema.environment import EXPANDABLE_SEGMENTS_KEY, states_expandable_segments
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, as_typed
from autotune.schema.reports import Setup
from autotune.schema.request import Request
from autotune.schema.stages import STAGE_FIELDS
from autotune.schema.template import FIELD, OF_THE_EXPORT, OF_THE_JOB, OF_THE_TRIAL

AXIS_GROUPS = ("parallelism", "memory", "precision")
# No preset names these knobs. So a preset that closes an axis also closes those that go with it.
KNOBS_BY_AXIS = {
    "pp": ("pp_schedule", "stage_layers"),
    "ep": ("expert_tp", "moe_dispatcher", "moe_overlap"),
    "zero": ("dp_overlap", "fp8_param_gather"),
    "compile": ("cuda_graphs",),
    "offload": ("offload_share", "precision_aware_optimizer"),
}
SWITCH_PREFIX = "recipe.extra."
# A sweep takes these from the command, and cannot be told otherwise.
FROM_THE_COMMAND = ("baseline", "trainer.command", "trainer.kind", "job.global_batch")
RUN_SETTINGS: tuple[str, ...] = ("trainer.", "ray.", "launcher.", "search.", "out")
LEAST_FIT_PROBABILITY = 0.001


class CommandSettings:
    """These are the settings before `--`, checked, and ready to be laid over the command's own."""

    def __init__(self, words: Sequence[str], command: UserCommand, config_dir: Path | None) -> None:
        self._command = command
        self._config_dir = config_dir
        self._presets: Presets = find_presets(config_dir)
        self.typed = parse_overrides(words, self._presets)
        for key, value in self.typed.values.items():
            if not key.startswith((SWITCH_PREFIX, "cluster.devices")):
                check_override(key, value, self._presets)
        self._is_traced = self.typed.groups.get("trainer") == "trace"
        if self._is_traced and not logging_stack(command):
            raise BadInput(
                "trainer=trace follows a Megatron-LM or torchtitan command, and "
                f"{command.title} is neither. Leave it out to run real trials, or estimate with "
                "`autotune plan`."
            )
        for group in self.typed.groups.keys() & {"trainer", "experiment"}:
            if group == "trainer" and self._is_traced:
                continue
            raise BadInput(f"{group}= cannot stand beside a command after --. Leave it out.")
        self._notes: list[str] = []
        self._is_queued = self._names_a_queue()
        if self._is_queued:
            self._size_the_command()

    @property
    def command(self) -> UserCommand:
        """The command. For a job in a queue, its torchrun has the sizes of the cluster."""
        return self._command

    def first_run_request(self) -> Request:
        """Return a request that says how to run the command. Its problem is a placeholder.

        Only a job in a queue has its real cluster, since it must ask for its nodes.
        """
        for key, value in self.typed.values.items():
            refuse_max(key, value)
            if key.startswith(FROM_THE_COMMAND):
                raise BadInput(f"{key} comes from the command after --. Change it there.")
        sizes = {}
        if self._is_queued:
            with suppress(BadInput):  # Its first run may show what its files do not.
                sizes = self._cluster_sizes(unrun_stack(self._command).read())
        return self._placeholder_request(sizes)

    def sweep_request(self, stack: Stack, setup: Setup | None, out: Path) -> Request:
        """Return the request to tune the command. `setup` is what its first run showed."""
        reading = traced_reading(stack, self.typed.values) if self._is_traced else stack.read()
        typed_devices = self.typed.values.get("cluster.devices", reading.devices)
        if reading.devices and typed_devices != reading.devices and not self._is_traced:
            raise BadInput(
                f"cluster.devices={typed_devices}, but the command trains on {reading.devices}. "
                "Change its launcher, or leave that setting out."
            )
        if self._is_traced:
            reading = without_unproven_knobs(reading, self.typed.values)
        overrides = self._overrides(stack, reading)
        overrides.values["out"] = str(out)
        if setup and setup.ran_out_of_memory:  # Whatever has any chance to fit is worth a trial.
            overrides.values.setdefault("search.min_fit_probability", LEAST_FIT_PROBABILITY)
        node = _node_of(setup)
        if node:
            # The command ran in its precision, even if the device only emulates it.
            own = node.gpus[0].formats if node.gpus else ["fp32", "bf16"]
            if reading.baseline["precision"] not in own:
                overrides.values.setdefault(
                    "cluster.formats", [*own, reading.baseline["precision"]]
                )
        request = self._request(overrides, NodeFinder(known=node))
        notes = (*self._notes, *reading.notes, *named_field_notes(reading, request), *request.notes)
        return replace(request, setup=setup, notes=notes)

    def plan_requests(self, stack: Stack) -> list[Request]:
        """Return a request for each cluster that is asked about."""
        reading = without_unproven_knobs(stack.read(), self.typed.values)
        requests = requests_from(self._overrides(stack, reading), self._presets, self._config_dir)
        requests[0] = replace(requests[0], notes=(*_notes_of(reading), *requests[0].notes))
        return [
            replace(request, notes=(*request.notes, *named_field_notes(reading, request)))
            for request in requests
        ]

    def explained_request(self, stack: Stack, default_devices: int | None) -> Request:
        """Return the request whose baseline is the command, on the one cluster that is named."""
        reading = stack.read()
        reading = replace(reading, devices=reading.devices or default_devices)
        overrides = self._overrides(stack, reading)
        notes = _notes_of(reading)
        device = overrides.groups.get("cluster")
        if reading.baseline["precision"] == "bf16" and device in device_names():
            formats = entry_of(device).get("formats", ["bf16"])
            if "bf16" not in formats:  # Torch emulates it, so such a run does start.
                overrides.values.setdefault("cluster.formats", [*formats, "bf16"])
                notes.append(f"{device} only emulates bf16, which is slower than estimated here.")
        request = self._request(overrides)
        return replace(
            request, notes=(*notes, *named_field_notes(reading, request), *request.notes)
        )

    def _names_a_queue(self) -> bool:
        groups = {name: choice for name, choice in self.typed.groups.items() if name == "launcher"}
        kind = self.typed.values.get("launcher.kind")
        if groups and not kind:
            composed = compose_config(Overrides(groups=groups), self._presets, self._config_dir)
            kind = composed.config["launcher"].get("kind")
        return kind == "slurm"

    def _size_the_command(self) -> None:
        cluster = self._placeholder_request({}).problem.cluster
        has_devices = "cluster.devices" in self.typed.values
        sized = sized_for(self._command, cluster, has_devices=has_devices)
        if sized.launcher_options != self._command.launcher_options:
            options = shlex.join(sized.launcher_options)
            self._notes.append(f"To span the cluster, the command runs as torchrun {options}.")
        self._command = sized

    def _placeholder_request(self, sizes: dict[str, int]) -> Request:
        groups, prefixes = {"model": "tiny", "cluster": "cpu"}, RUN_SETTINGS
        if self._is_queued:
            groups["cluster"] = self.typed.groups.get("cluster", "local")
            prefixes = (*prefixes, "cluster.")
        if "launcher" in self.typed.groups:
            groups["launcher"] = self.typed.groups["launcher"]
        typed = {key: value for key, value in self.typed.values.items() if key.startswith(prefixes)}
        typed.pop("search.objective", None)  # A cost needs the real cluster's price.
        return self._request(self._with_command(Overrides(groups=groups, values=sizes | typed)))

    def _cluster_sizes(self, reading: Reading) -> dict[str, int]:
        """Return the sizes that the command gives the cluster, by their keys."""
        # A job must ask for the very nodes that its command expects.
        if "cluster.devices" in self.typed.values and not self._is_queued:
            return {}
        sizes = {"devices": reading.devices, "devices_per_node": reading.devices_per_node}
        return {f"cluster.{key}": size for key, size in sizes.items() if size}

    def _request(self, overrides: Overrides, node_finder: NodeFinder | None = None) -> Request:
        return request_from(overrides, self._presets, self._config_dir, node_finder or NodeFinder())

    def _with_command(self, overrides: Overrides) -> Overrides:
        overrides.values["trainer.kind"] = "attached_trace" if self._is_traced else "attached"
        overrides.values["trainer.command"] = shlex.join(self._command.words)
        return overrides

    def _overrides(self, stack: Stack, reading: Reading) -> Overrides:
        groups, values = dict(self.typed.groups), dict(self.typed.values)
        if reading.model is None and "model" not in groups:
            reasons = "".join(f" {note}" for note in reading.notes if "model" in note)
            raise BadInput(
                "The command's flags and config files do not give its model."
                f"{reasons} Add model=, with a preset, a config.json or a hub id."
            )
        values = self._cluster_sizes(reading) | values
        expandable = states_expandable_segments(self._command.program_environment)
        if expandable is not None:
            values.setdefault(EXPANDABLE_SEGMENTS_KEY, expandable)

        for field in reading.editable.intersection(SWITCHES_THAT_ARE_FIELDS):
            if SWITCH_PREFIX + field in values:
                values[f"recipe.{field}"] = values.pop(SWITCH_PREFIX + field)
        recipe = self._recipe_section(reading)
        switches = recipe.pop("extra", {})
        if _asks_for_kernels(recipe, values, reading):
            # Padding-free batches were promising only with the kernel that would have been tried.
            switches.pop("attn_implementation", None)
            switches.pop("padding_free", None)
        for key in [key for key in values if key.startswith(SWITCH_PREFIX)]:
            switches[key.removeprefix(SWITCH_PREFIX)] = as_list(values.pop(key))
        own = {name: stack.switch_value(name, listed) for name, listed in switches.items()}
        # The baseline's value of a switch comes first.
        recipe["extra"] = {
            name: sorted(listed, key=lambda value: value != own[name])
            for name, listed in switches.items()
        }
        found = {
            "job": reading.job,
            "recipe": recipe,
            "baseline": reading.baseline | {"extra": own},
            "framework": reading.framework,
            "model": reading.model,
        }
        found = {name: escaped(section) for name, section in found.items() if name not in groups}
        return self._with_command(Overrides(groups=groups, values=values, found=found))

    def _recipe_section(self, reading: Reading) -> dict[str, Any]:
        """Return the axes. A field that is not searched is pinned to the command's own value."""
        pinned = {field: reading.baseline.get(field) for field in RECIPE_FIELDS}
        section = pinned | reading.axes | {"extra": dict(reading.axes.get("extra", {}))}
        for field, axis in self._chosen_by_groups().items():
            if field in reading.editable:
                section[field] = pinned[field] if axis is None else axis
        for field in STAGE_FIELDS:
            if section[field] is None:  # A null that is stated would be part of a sweep's identity.
                del section[field]
        for key, value in self.typed.values.items():
            field = key.removeprefix("recipe.")
            if field not in RECIPE_FIELDS or value == pinned[field]:
                continue
            for refused, reason in reading.refusals.get(field, {}).items():
                if refused in as_list(value):
                    raise BadInput(f"{key}={refused} cannot be set in this command: {reason}.")
            if field not in reading.editable:
                raise BadInput(_why_not_editable(field, value, reading))
        return section

    def _chosen_by_groups(self) -> dict[str, Any]:
        """Return the axes that presets such as memory=none change. None closes an axis."""
        groups = {
            name: self.typed.groups[name] for name in AXIS_GROUPS if name in self.typed.groups
        }
        if not groups:
            return {}
        default, chosen = (
            compose_config(Overrides(groups=choice), self._presets, self._config_dir).config[
                "recipe"
            ]
            for choice in ({}, groups)
        )
        fields = default.keys() | chosen.keys()
        changed = {
            field: chosen.get(field) for field in fields if chosen.get(field) != default.get(field)
        }
        closed = [field for field, axis in changed.items() if axis is None]
        return {knob: None for field in closed for knob in KNOBS_BY_AXIS.get(field, ())} | changed


def template_setting(words: Sequence[str]) -> str | None:
    """Return the setting that a command stands for if it has fields, such as {micro_batch}."""
    names = {field["name"] for word in words for field in FIELD.finditer(word) if field["name"]}
    known = {*RECIPE_FIELDS, *OF_THE_JOB, *OF_THE_TRIAL, *OF_THE_EXPORT}
    # Braces around any other word are the command's own, as in --run_name {model}-{precision}.
    is_template = names and all(name in known or name.startswith("extra.") for name in names)
    return f"trainer.command={shlex.join(words)}" if is_template else None


def load_plan_requests(
    words: Sequence[str], command_words: Sequence[str] | None, config_dir: Path | None
) -> list[Request]:
    """Return a plan's requests. A command after `--` is read from its files, and is not run."""
    if command_words is None:
        return load_requests(words, config_dir=config_dir)
    settings = CommandSettings(words, parse_command(command_words), config_dir)
    return settings.plan_requests(unrun_stack(settings.command))


def _notes_of(reading: Reading) -> list[str]:
    """Return a reading's notes, for a request that has its model from there or from model=."""
    return [note for note in reading.notes if not note.startswith(UNREADABLE_MODEL)]


def _asks_for_kernels(section: dict[str, Any], values: dict[str, Any], reading: Reading) -> bool:
    """Return whether the user sets `recipe.attention_kernel`, in place of the Trainer's switch."""
    asked = values.get("recipe.attention_kernel", section["attention_kernel"])
    own = reading.baseline | reading.baseline.get(WHERE_LEGAL, {})
    if asked in (None, own.get("attention_kernel")):
        return False
    if f"{SWITCH_PREFIX}attn_implementation" in values:
        raise BadInput(
            f"recipe.attention_kernel and {SWITCH_PREFIX}attn_implementation set the same key. "
            "Give one of them."
        )
    return True


def _why_not_editable(field: str, value: Any, reading: Reading) -> str:
    refusal = f"recipe.{field}={as_typed(*as_list(value))} cannot be set in this command."
    if field == "technique":
        return f"{refusal} Only the built-in trainer runs plug-ins, so leave out one or the other."
    if field in SWITCH_BY_FIELD and reading.framework.get("extends") in TOOLS:
        return f"{refusal} Use {SWITCH_PREFIX}{SWITCH_BY_FIELD[field]}, with the Trainer's values."
    fields = ", ".join(sorted(reading.editable)) or "none without trainer.batch_flags"
    return f"{refusal} These fields can: {fields}. Name any other key as {SWITCH_PREFIX}KEY=a,b."


def _node_of(setup: Setup | None) -> host.Node | None:
    """Return the node that the first run trained on. It need not be this machine."""
    if setup is None or not setup.argv:
        return None
    gpus = tuple(Gpu(**fields) for fields in setup.gpus[:1]) * (setup.ranks_per_node or 1)
    return host.Node(gpus=gpus, host_memory_bytes=host.host_memory_bytes())
