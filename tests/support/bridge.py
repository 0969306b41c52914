"""Import Megatron Bridge on a CPU, and run a script up to the point where it would train.

Only what needs a GPU library is stood in for: Transformer Engine, the package's imports of all its
model families, and the loop itself. The config's classes, overrides and checks are Bridge's own.
"""

import importlib
import importlib.util
import runpy
import sys
from functools import cache
from unittest import mock

STAND_INS = (
    *("transformer_engine", "transformer_engine.pytorch"),
    *("megatron.bridge.training.pretrain", "megatron.bridge.training.gpt_step"),
)


def _without_its_imports(package):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return sys.modules[package]


@cache
def import_bridge():
    """Import the modules that an export uses. Megatron Core goes first, to see what is missing."""
    importlib.import_module("megatron.training")
    _without_its_imports("megatron.bridge")
    _without_its_imports("megatron.bridge.models")
    _without_its_imports("megatron.bridge.models.conversion")
    models = sys.modules["megatron.bridge.models"]
    for name, module in (("GPTModelProvider", "gpt_provider"), ("T5ModelProvider", "t5_provider")):
        setattr(models, name, getattr(importlib.import_module(f"{models.__name__}.{module}"), name))
    importlib.import_module(f"{models.__name__}.hybrid.hybrid_provider")
    importlib.import_module(f"{models.__name__}.mla_provider")
    for name in STAND_INS:
        sys.modules[name] = mock.MagicMock(__path__=[], __spec__=None, __version__="2.20.0")
    importlib.import_module("megatron.bridge.training.config")
    importlib.import_module("megatron.bridge.training.utils.omegaconf_utils")


def validated_config(script, words):
    """Return the ConfigContainer that the script gives `pretrain`, after that one's own checks."""
    from megatron.bridge.training.config import runtime_config_update

    pretrain = sys.modules["megatron.bridge.training.pretrain"].pretrain
    with mock.patch.object(sys, "argv", [script, *words]):
        runpy.run_path(script, run_name="__main__")
    config = pretrain.call_args.args[0]
    runtime_config_update(config)
    return config
