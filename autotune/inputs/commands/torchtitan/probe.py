"""Print the config that torchtitan makes of its arguments, as JSON. No training is started.

The user's own Python runs this file's text, so it imports nothing of autotune.
"""

import dataclasses
import importlib
import importlib.util
import json
import sys
from contextlib import suppress
from unittest import mock

MARKER = "autotune-config:"
TYPE, CHANGED = "__type__", "__changed__"
LEFT_OUT = ("param_init", "sharding_config")


def as_data(value: object) -> object:
    """Return a config as plain data. Each dataclass names its type and the fields it changes."""
    if isinstance(value, (list, tuple)):
        return [as_data(item) for item in value]
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    data, changed = {}, []
    for field in dataclasses.fields(value):
        if field.name in LEFT_OUT:
            continue
        data[field.name] = as_data(getattr(value, field.name, None))
        default = field.default
        if callable(field.default_factory) and not dataclasses.is_dataclass(field.default_factory):
            default = field.default_factory()
        if data[field.name] != as_data(default):
            changed.append(field.name)
    return {TYPE: type(value).__qualname__, CHANGED: changed, **data}


def stand_in_for_missing_imports() -> None:
    """Provide the modules that torchtitan always imports, and that a laptop may lack."""
    if "torch" in sys.modules and importlib.util.find_spec("triton") is None:
        for name in ("torch._inductor.compile_fx", "torchao"):  # They must see that it is missing.
            with suppress(ImportError):
                importlib.import_module(name)
        for name in ("triton", "triton.language"):
            sys.modules[name] = mock.MagicMock(__version__="3.5.0")
    if importlib.util.find_spec("tensorboard") is None:
        sys.modules["torch.utils.tensorboard"] = mock.MagicMock()


def stand_in_for_newer_torch() -> None:
    """Provide what release 0.4 imports for its pipelines and chat templates. No config uses it."""
    for name in ("torch.distributed.pipelining", "torch.distributed.pipelining.schedules"):
        for missing in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
            vars(importlib.import_module(name)).setdefault(missing, type(missing, (), {}))
    if importlib.util.find_spec("renderers") is None:
        sys.modules["renderers"] = sys.modules["renderers.configs"] = mock.MagicMock()


def main() -> None:
    """Parse the process's arguments as torchtitan.train does, and print the result on one line."""
    configs = importlib.import_module("torchtitan.config")
    stand_in_for_missing_imports()
    if hasattr(configs, "ConfigLoader"):
        stand_in_for_newer_torch()
        config = configs.ConfigLoader().load(sys.argv[1:])
    else:
        config = configs.ConfigManager().parse_args(sys.argv[1:])
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    installed = (sys.prefix, sys.base_prefix)
    own_files = [file for file in files if isinstance(file, str) and not file.startswith(installed)]
    document = {"config": as_data(config), "files": own_files}
    sys.stdout.write(f"\n{MARKER}{json.dumps(document, default=str)}\n")


if __name__ == "__main__":
    main()
