"""A config holds the values of a torchtitan command by dotted keys, and sets them in drafts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from autotune.frameworks.torchtitan import keys
from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.shell_script import TrainerCall
from autotune.inputs.commands.torchtitan.probe import CHANGED, TYPE
from autotune.inputs.commands.words import flag_values
from autotune.inputs.files import user_path
from autotune.inputs.shell.unresolved import is_unresolved, shown
from autotune.schema.errors import BadInput
from autotune.schema.tuned import IN_THE_COMMAND

CONFIG_FILE = "job.config_file"
SUBCOMMANDS = ("activation-checkpoint:", "activation_checkpoint:")
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((keys.KEYS[field] for field in ("tp", "cp", "pp", "ep")), 1),
    **dict.fromkeys((keys.REPLICAS, keys.PIPELINE_MICRO_BATCH, *keys.LAYERS_AT_THE_ENDS), 1),
    **dict.fromkeys((keys.KEYS["compile"], keys.KEYS["tp_overlap"], keys.OFFLOAD), False),
    keys.KEYS["sequence_parallel"]: True,
    keys.SHARDS: -1,
    keys.RESHARD: "default",
    keys.SCHEDULE: "1F1B",
    keys.LAYERS_PER_CHUNK: None,
    keys.LOCAL_BATCH: 8,
    keys.GLOBAL_BATCH: -1,
    keys.RECOMPUTE_MODE: "selective",
    keys.SELECTIVE_OPTION: "2",
    "training.seq_len": 2048,
    "training.steps": 10_000,
    "training.max_norm": 1.0,
    "training.dtype": "float32",
    "training.mixed_precision_param": "bfloat16",
    "optimizer.name": "AdamW",
    "optimizer.lr": 8e-4,
    "optimizer.eps": 1e-8,
    "debug.seed": None,
    "model.name": "llama3",
    "model.flavor": "debugmodel",
    "model.converters": [],
}
"""The keys that are read, with the defaults of the releases that take a TOML file."""

OLDER_KEYS = {
    keys.LOCAL_BATCH: ("training.batch_size",),
    keys.REPLICAS: ("training.data_parallel_replicate_degree",),
    keys.SHARDS: ("training.data_parallel_shard_degree", "training.data_parallel_degree"),
    keys.RESHARD: ("training.fsdp_reshard_after_forward",),
    keys.SCHEDULE: ("experimental.pipeline_parallel_schedule",),
    keys.KEYS["tp"]: ("training.tensor_parallel_degree",),
    keys.KEYS["cp"]: ("experimental.context_parallel_degree",),
    keys.KEYS["pp"]: ("experimental.pipeline_parallel_degree",),
    keys.KEYS["compile"]: ("training.compile",),
    keys.KEYS["tp_overlap"]: (
        "parallelism.enable_async_tensor_parallel",
        "experimental.enable_async_tensor_parallel",
    ),
    "debug.seed": ("training.seed",),
    "checkpoint.enable": ("checkpoint.enable_checkpoint",),
}
"""The earlier names of some keys, the latest first."""

TYPES_BY_DEFAULT: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    type(None): ((int, type(None)), "a whole number"),
}
# A file with one of these is for 0.1 or earlier.
MARKS_OF_0_1 = ("training.compile", "checkpoint.enable_checkpoint", "training.batch_size")


class TitanConfig:
    """This is the config of `--module M --config F`, of which only flags can change a copy."""

    def __init__(self, values: dict[str, Any], stated: dict[str, Any]) -> None:
        self.values = values
        """The value of each key that the config is known to have, in the release's spelling."""
        self.stated = stated
        """Those of them that the user chose."""

    def spelling(self, key: str) -> str:
        """Return the name that the user's release has for a key of torchtitan 0.3."""
        return key

    def get(self, key: str) -> Any:
        """Return the value that is in force for a key of torchtitan 0.3."""
        return self.values.get(self.spelling(key), DEFAULTS.get(key))

    def set(self, draft: Draft, key: str, value: object) -> str:
        """Give a key this value in the draft, and return where the user would change it."""
        with _before_subcommands(draft) as subcommands:
            if key == keys.RECOMPUTE_MODE:
                # The flags that follow another mode would be refused.
                subcommands[:] = [f"{SUBCOMMANDS[0]}{value}"]
            else:
                _set_flag(draft, key, value)
        return IN_THE_COMMAND


class EarlierConfig(TitanConfig):
    """This is the config of a release up to 0.2, in which some keys have other names."""

    def __init__(self, sections: Mapping[str, Any]) -> None:
        values = dict(flattened(sections))
        super().__init__(values, values)
        for key, default in DEFAULTS.items():
            _check_type(self.spelling(key), self.get(key), default)

    def spelling(self, key: str) -> str:
        older = OLDER_KEYS.get(key, ())
        if stated := [name for name in (key, *older) if name in self.values]:
            return stated[0]
        is_0_1 = any(mark in self.values for mark in MARKS_OF_0_1)
        if key == keys.KEYS["tp_overlap"] or (key == keys.KEYS["compile"] and is_0_1):
            return older[0]
        return key


class TomlConfig(EarlierConfig):
    """This is the TOML file of a release up to 0.2, with the command's flags on top."""

    def __init__(self, call: TrainerCall) -> None:
        self._flags = _typed_flags(call.command.arguments)
        self._path = self._flags.pop(CONFIG_FILE, None)
        # A script names its file itself, and torchtitan takes the first that is named.
        self._has_copy = self._path is not None and CONFIG_FILE not in call.fixed
        in_file = {}
        if self._path is not None:
            _require_resolved(CONFIG_FILE, self._path)
            in_file = dict(flattened(read_config(user_path(str(self._path)))))
        super().__init__(in_file | self._flags)

    def set(self, draft: Draft, key: str, value: object) -> str:
        key = self.spelling(key)
        if key in self._flags or not self._has_copy:
            _set_flag(draft, key, value)
            return IN_THE_COMMAND
        draft.copy_of(str(self._path)).set(key, value)
        return str(self._path)


def python_config(tree: Mapping[str, Any]) -> TitanConfig:
    """Return the config in the tree of one that is Python code, in release 0.3."""
    sections = {name: section for name, section in tree.items() if name != "model_spec"}
    values = dict(flattened(sections))
    classes = {f"{name}.Config": mode for mode, name in keys.RECOMPUTE_CLASSES.items()}
    recompute = tree.get("activation_checkpoint")
    mode = classes.get(recompute[TYPE], recompute[TYPE]) if recompute else "none"
    group: dict[str, Any] = next(iter(values.get("optimizer.param_groups") or ()), {})
    values |= {keys.RECOMPUTE_MODE: mode, "optimizer.name": group.get("optimizer_name", "AdamW")}
    values |= dict(flattened({"optimizer": group.get("optimizer_kwargs", {})}))
    return TitanConfig(values, dict(flattened(sections, only_changed=True)))


def is_subcommand(word: str) -> bool:
    """Return whether a word chooses the activation checkpointing. Other flags must precede it."""
    return word.startswith(SUBCOMMANDS)


@contextmanager
def _before_subcommands(draft: Draft) -> Iterator[list[str]]:
    """Take the subcommands and their flags off the draft for a while, and yield them."""
    words = draft.command.arguments
    end = next((index for index, word in enumerate(words) if is_subcommand(word)), len(words))
    draft.command = replace(draft.command, arguments=words[:end])
    subcommands = list(words[end:])
    yield subcommands
    draft.command = replace(draft.command, arguments=(*draft.command.arguments, *subcommands))


def _set_flag(draft: Draft, key: str, value: object) -> None:
    flag = f"--{key.replace('_', '-')}"
    if not isinstance(value, bool):
        draft.set_flag(flag, "None" if value is None else value)
        return
    section, _, name = flag.rpartition(".")
    flags = {True: flag, False: f"{section}.no-{name}"}
    draft.set_flag(flags[not value], None)
    draft.set_flag(flags[value], [])


def flattened(
    tree: Mapping[str, Any], prefix: str = "", *, only_changed: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield each value of a tree with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.", only_changed=only_changed)
        elif not only_changed or name in tree.get(CHANGED, ()):
            yield f"{prefix}{name}", value


def _typed_flags(arguments: tuple[str, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for flag, words in flag_values(arguments).items():
        key = flag.replace(".no_", ".")
        default = DEFAULTS.get(key)
        if not words or isinstance(default, bool) or key != flag:
            values[key] = key == flag
        elif isinstance(default, list):
            values[key] = words[0].split(",")
        else:
            values[key] = words[0] if isinstance(default, str) else _number_or_word(words[0])
    return values


def _number_or_word(word: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return None if word == "None" else word


def _check_type(key: str, value: object, default: object) -> None:
    _require_resolved(key, value)
    kinds, wanted = TYPES_BY_DEFAULT.get(type(default), ((type(value),), ""))
    if type(value) not in kinds:
        raise BadInput(f"torchtitan's {key} is {value!r}, and must be {wanted}.")


def _require_resolved(key: str, value: object) -> None:
    if isinstance(value, str) and is_unresolved(value):
        raise BadInput(
            f"--{key} is {shown(value)}, which cannot be resolved without running the script. Set "
            "its variable in the environment, or give the command that the script runs."
        )
