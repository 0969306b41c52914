"""Build the model that a config.json describes, with transformers' or diffusers' own code."""

import json
import math
from collections.abc import Mapping
from typing import Any

import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from autotune.schema.errors import BadInput, nearest
from autotune.schema.profile import ModelKind

# A config that names no class of transformers gets the first of these that its type has.
AUTO_CLASSES: dict[str, ModelKind] = {
    "IMAGE_TEXT_TO_TEXT": "decoder",
    "SEQ_TO_SEQ_CAUSAL_LM": "encoder_decoder",
    "SPEECH_SEQ_2_SEQ": "encoder_decoder",
    "MASKED_LM": "encoder",
    "CAUSAL_LM": "decoder",
    "IMAGE_CLASSIFICATION": "vision",
    "SEQUENCE_CLASSIFICATION": "encoder",
}
DEPTH_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
MOST_LAYERS = 4096
REMOTE_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForMaskedLM",
)


def is_of_diffusers(config: Mapping[str, Any]) -> bool:
    """Return whether diffusers wrote this config.json."""
    return "_class_name" in config and "model_type" not in config


def build(
    config: Mapping[str, Any],
    architecture: str | None = None,
    remote_source: str | None = None,
    **options: Any,
) -> Any:
    """Return the model with random weights, on torch's default device.

    Args:
        architecture: The name of its class. By default it follows from the config.
        remote_source: The folder or hub id whose own code may run. With None, no such code runs.
        options: Arguments of transformers' `from_config`, such as `dtype`.
    """
    if is_of_diffusers(config):
        return _diffusion_model(config)
    if remote_source and "auto_map" in config and not _is_known(config):
        config_class = _remote_class(config, ("AutoConfig",), remote_source)
        resolved = config_class.from_dict(_decoded(config))
        resolved.name_or_path = remote_source
        model_class = _remote_class(config, REMOTE_AUTO_CLASSES, remote_source)
        return model_class._from_config(resolved, **options)
    resolved = resolved_config(config)
    model_class = getattr(transformers, architecture or _architecture_of(resolved))
    text = resolved.get_text_config()
    if type(text) is model_class.config_class:  # The class may be a larger model's text alone.
        resolved = text
    # Where layers differ in a size, the config's own value is the main one.
    text.allow_global_per_layer_attribute_access = True
    # A default padding token may lie beyond a smaller vocabulary. It changes no weight's size.
    if (getattr(text, "pad_token_id", None) or 0) >= (
        getattr(text, "vocab_size", None) or math.inf
    ):
        text.pad_token_id = 0
    return model_class._from_config(resolved, **options)


def resolved_config(config: Mapping[str, Any]) -> Any:
    """Return transformers' config object, with its defaults for whatever is not stated."""
    if "model_type" not in config:
        raise BadInput("it does not state model_type")
    _check_depths(config)
    if _is_known(config):
        return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_decoded(config))
    # A model may reuse another's classes under a type of its own, as Kimi-K2 does DeepSeek-V3's.
    if named := _named_class(config.get("architectures")):
        own_type = {"model_type": named.config_class.model_type}
        return named.config_class.from_dict(_decoded({**config, **own_type}))

    model_type = str(config["model_type"])
    unknown = f"transformers {transformers.__version__} has no model type {model_type}"
    if "auto_map" in config:
        raise BadInput(
            f"{unknown}, so only its authors' own code can build it. "
            "If you trust that code, let it run with model.trust_remote_code=true"
        )
    similar = nearest(model_type, list(transformers.CONFIG_MAPPING.keys()))
    advice = f"The nearest is {similar}" if similar else "A later release may have it"
    raise BadInput(f"{unknown}. {advice}")


def kind_of(model: nn.Module) -> ModelKind:
    """Return whether the model is a decoder, an encoder, both, or a model of images."""
    config: Any = model.config
    if not isinstance(model, transformers.PreTrainedModel):
        return "diffusion"
    if config.is_encoder_decoder:
        return "encoder_decoder"
    if type(model).__name__ in class_names("CAUSAL_LM").values():
        return "decoder"
    kinds = [kind for auto, kind in AUTO_CLASSES.items() if config.model_type in class_names(auto)]
    if kinds:
        return "decoder" if kinds[0] == "encoder_decoder" else kinds[0]
    return "encoder" if type(model).__name__.endswith("ForMaskedLM") else "decoder"


def _decoded(config: Mapping[str, Any]) -> Any:
    """Return a copy of the config, with an infinity that transformers has tagged as a number."""

    def untagged(values: dict[str, Any]) -> Any:
        return float(values["__float__"]) if values.keys() == {"__float__"} else values

    return json.loads(json.dumps(config), object_hook=untagged)


def _check_depths(config: Mapping[str, Any]) -> None:
    """Raise BadInput for a depth that is no model's, before minutes are spent on building it."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depths(value)
        elif key in DEPTH_KEYS and isinstance(value, int) and not 0 < value <= MOST_LAYERS:
            raise BadInput(f"{key}={value} must be at least 1 and at most {MOST_LAYERS:,}")


def _is_known(config: Mapping[str, Any]) -> bool:
    model_type = config.get("model_type")
    return isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING


def class_names(auto: str) -> Mapping[str, str]:
    """Return the name of the class that one of the Auto classes builds for each model type."""
    names = getattr(modeling_auto, f"MODEL_FOR_{auto}_MAPPING_NAMES")
    return {key: name if isinstance(name, str) else name[0] for key, name in names.items()}


def _named_class(architectures: Any) -> Any:
    """Return the class that a config names, if transformers has it and a task can train it."""
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    if any(name in class_names(auto).values() for auto in AUTO_CLASSES):
        return getattr(transformers, str(name))
    return None


def _architecture_of(config: Any) -> str:
    named = _named_class(config.architectures)
    if named and named.config_class in (type(config), type(config.get_text_config())):
        return str(named.__name__)
    for auto, kind in AUTO_CLASSES.items():
        if kind == "encoder_decoder" and not config.is_encoder_decoder:
            continue
        if kind == "encoder" and getattr(config, "is_decoder", False):
            continue
        if name := class_names(auto).get(config.model_type):
            return name
    raise BadInput(
        f"transformers has no class that trains a {config.model_type} as a language model or as "
        "a classifier of text or images"
    )


def _remote_class(config: Mapping[str, Any], autos: tuple[str, ...], source: str) -> Any:
    references = [config["auto_map"][auto] for auto in autos if auto in config["auto_map"]]
    if not references:
        raise BadInput(f"its auto_map names no {' or '.join(autos)}")
    return get_class_from_dynamic_module(references[0], source)


def _diffusion_model(config: Mapping[str, Any]) -> nn.Module:
    _check_depths(config)
    try:
        import diffusers
    except ImportError as error:
        raise BadInput("it is a config of diffusers. Run `pip install diffusers`") from error
    name = str(config["_class_name"])
    if "Transformer" not in name or not hasattr(diffusers, name):
        raise BadInput(
            f"{name} is not a diffusion transformer of diffusers {diffusers.__version__}. "
            "Name the config.json in a pipeline's transformer folder"
        )
    model: nn.Module = getattr(diffusers, name).from_config(dict(config))
    return model
