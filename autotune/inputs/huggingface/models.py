"""A model's shape from a Hugging Face config.json. Only that file is read: no weights, and no remote code."""

from pathlib import Path
from typing import Any

from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.huggingface.architectures import model_fields
from autotune.inputs.huggingface.hub_config import HubConfig
from autotune.schema.errors import BadInput

GPT2_DROPOUTS = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1}


def import_model(source: str) -> tuple[dict[str, Any], list[str]]:
    """The `model` section for a config.json, its folder or a hub id, and notes on what is left out."""
    path, name = _locate(source)
    config = whole = HubConfig(source, read_mapping(path))
    notes = []
    if text := whole.get("text_config", dict, None):
        tying = {key: whole.values[key] for key in ["tie_word_embeddings"] if key in whole.values}
        config = HubConfig(f"{source} (text_config)", tying | text)
        notes.append(f"{name} has more than a language model, which is all that is counted.")
    fields = model_fields(config)
    dropouts = (
        GPT2_DROPOUTS if config.values["model_type"] == "gpt2" else {"attention_dropout": 0.0}
    )
    if any(config.get(key, float, default) for key, default in dropouts.items()):
        notes.append(f"{name} is configured with dropout, which is left out.")
    rope = config.get("rope_scaling", dict, None) or config.get("rope_parameters", dict, {})
    if (scaling := rope.get("rope_type") or rope.get("type")) not in (None, "default"):
        notes.append(
            f"{name} is configured with {scaling} RoPE scaling, which costs nothing and is left out."
        )
    if config.get("num_nextn_predict_layers", int, 0):
        notes.append(f"{name} has a multi-token prediction layer, which is left out.")
    if whole.get("quantization_config", dict, None):
        notes.append(f"{name} is a quantised checkpoint. Its architecture is trained unquantised.")
    return {"name": name, **fields}, notes


def _locate(source: str) -> tuple[Path, str]:
    path = user_path(source)
    if exists(path) and path.is_dir():
        return path / "config.json", path.resolve().name
    if exists(path):
        return path, path.absolute().parent.name if path.name == "config.json" else path.stem
    if source.count("/") != 1 or source.startswith((".", "/", "~")) or path.suffix == ".json":
        raise BadInput(
            f"model={source} does not exist. Name a config.json, its folder, a preset or a hub id."
        )
    return _download_config(source), path.name


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the client lets its transport's own errors through
        raise BadInput(
            f"model={hub_id} is not a folder here, and its config.json cannot be fetched from the Hugging Face Hub "
            f"({type(error).__name__}). Check the id and the network, run `hf auth login` for a gated model, "
            "or name a downloaded config.json."
        ) from error
