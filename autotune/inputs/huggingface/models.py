"""Import a model's shape from a Hugging Face config.json.

Only that file is read: no weights, and no remote code.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.huggingface.architectures import ARCHITECTURES, MODEL_TYPE_ALIASES
from autotune.inputs.huggingface.common_fields import Fields
from autotune.inputs.huggingface.hub_config import HubConfig
from autotune.schema.errors import BadInput

# The keys of dropout rates, with their defaults.
DROPOUTS = {"attention_dropout": 0.0}
GPT2_DROPOUTS = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1}
# The architecture to suggest for an unknown model type that has this word in it.
ARCHITECTURE_BY_FAMILY = {"gemma": "gemma3_text", "qwen": "qwen3", "olmo": "olmo2", "phi": "phi3"}


def import_model(source: str) -> tuple[dict[str, Any], list[str]]:
    """Return the `model` section, and notes on what it leaves out.

    `source` is a config.json, its folder or a hub id.
    """
    return section_of(*read_model_config(source))


def read_model_config(source: str) -> tuple[HubConfig, str]:
    """Return the config.json that `source` stands for, and a name for the model."""
    path, name = _locate(source)
    return HubConfig(source, read_mapping(path)), name


def section_of(whole_config: HubConfig, name: str) -> tuple[dict[str, Any], list[str]]:
    """Return the `model` section for a config, and notes on what it leaves out."""
    text_config = _text_config(whole_config)
    config = text_config or whole_config
    fields = model_fields(config)

    notes = []
    if text_config:
        notes.append(f"{name} has more than a language model, which is all that is counted.")
    notes += _notes_on_features_left_out(name, config)
    if whole_config.get("quantization_config", dict, None):
        notes.append(f"{name} is a quantised checkpoint. Its architecture is trained unquantised.")
    return {"name": name, **fields}, notes


def model_fields(config: HubConfig) -> Fields:
    """Return the keys of the `model` section, or raise BadInput for an unknown architecture."""
    model_type = config.get("model_type", str)
    read_fields = ARCHITECTURES.get(MODEL_TYPE_ALIASES.get(model_type, model_type))
    if read_fields is None:
        raise BadInput(
            f"model={config.source} is a {model_type}, which cannot be estimated. "
            f"The nearest architecture that can is {_nearest_architecture(config, model_type)}. "
            "To estimate it as that, start from a preset and set its sizes, such as model.layers=. "
            f"Supported: {', '.join(ARCHITECTURES)}."
        )
    return read_fields(config)


def _text_config(config: HubConfig) -> HubConfig | None:
    """Return the language model's part of a multimodal config, or None for any other config."""
    values = config.get("text_config", dict, None)
    if not values:
        return None
    if "tie_word_embeddings" in config.values:  # it may be stated only for the whole model
        values = {"tie_word_embeddings": config.values["tie_word_embeddings"], **values}
    return HubConfig(f"{config.source} (text_config)", values)


def _notes_on_features_left_out(name: str, config: HubConfig) -> Iterator[str]:
    dropouts = GPT2_DROPOUTS if config.values["model_type"] == "gpt2" else DROPOUTS
    if any(config.get(key, float, default) for key, default in dropouts.items()):
        yield f"{name} is configured with dropout, which is left out."
    rope = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    scaling = rope.get("rope_type") or rope.get("type")
    if scaling not in (None, "default"):
        yield (
            f"{name} is configured with {scaling} RoPE scaling, "
            "which costs nothing and is left out."
        )
    if config.get("num_nextn_predict_layers", int, 0):
        yield f"{name} has a multi-token prediction layer, which is left out."


def _nearest_architecture(config: HubConfig, model_type: str) -> str:
    stated = {key for key, value in config.values.items() if value}
    if "kv_lora_rank" in stated:
        return "deepseek_v3"
    if stated & {"num_experts", "num_local_experts", "n_routed_experts"}:
        return "qwen3_moe" if "moe_intermediate_size" in stated else "mixtral"
    for family, architecture in ARCHITECTURE_BY_FAMILY.items():
        if family in model_type:
            return architecture
    return "llama" if "rms_norm_eps" in stated else "gpt2"


def _locate(source: str) -> tuple[Path, str]:
    """Return the config.json's path, downloading it if need be, and a name for the model."""
    path = user_path(source)
    if exists(path):
        if path.is_dir():
            return path / "config.json", path.resolve().name
        if path.name == "config.json":
            return path, path.absolute().parent.name
        return path, path.stem
    looks_like_a_path = source.startswith((".", "/", "~")) or path.suffix == ".json"
    if looks_like_a_path or source.count("/") != 1:
        raise BadInput(
            f"model={source} does not exist. Name a config.json, its folder, a preset or a hub id."
        )
    return _download_config(source), path.name


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the client lets its transport's own errors through
        raise BadInput(
            f"model={hub_id} is not a folder here, and its config.json cannot be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}). Check the id and the network, run "
            "`hf auth login` for a gated model, or name a downloaded config.json."
        ) from error
