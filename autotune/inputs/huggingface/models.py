"""Import a model from a Hugging Face config.json, as transformers or diffusers builds it.

No weights are read, and no remote code runs unless the user allows it.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.inputs.files import exists, read_mapping, user_path
from autotune.inputs.huggingface.notes import notes_on_config
from autotune.inputs.huggingface.reader import read_section
from autotune.schema.errors import BadInput

Section = dict[str, Any]

# These change nothing that is built, and some of them are long.
UNREAD_KEYS = ("quantization_config", "label2id", "transformers_version", "_name_or_path")
SIZE_ENDINGS = ("_size", "_layers", "_heads", "_dim", "_experts", "_window")
# Unless a config states one of these keys, the size follows from the others.
DERIVED_SIZES = {"head_dim": "head_dim", "kv_heads": "num_key_value_heads"}


def import_model(source: str, *, trust_remote_code: bool = False) -> tuple[Section, list[str]]:
    """Return the `model` section, and notes on what it leaves out.

    `source` is a config.json, its folder or a hub id.
    """
    remote_source = source if trust_remote_code else None
    if remote_source and exists(path := user_path(source)):
        remote_source = str((path if path.is_dir() else path.parent).resolve())
    return section_of(*read_model_config(source), source, remote_source)


def read_model_config(source: str) -> tuple[dict[str, Any], str]:
    """Return the contents of the config.json that `source` stands for, and the model's name."""
    path, name = _locate(source)
    return read_mapping(path), name


def section_of(
    config: Mapping[str, Any], name: str, source: str, remote_source: str | None = None
) -> tuple[Section, list[str]]:
    """Return the `model` section for the contents of a config.json, and notes."""
    read = {
        key: value for key, value in _with_whole_sizes(config).items() if key not in UNREAD_KEYS
    }
    if isinstance(read.get("id2label"), dict):
        read["num_labels"] = len(read.pop("id2label"))
    section = read_section(source, read, remote_source=remote_source)
    if section["architecture"] is None:
        section |= _derived_sizes(section, config.get("text_config") or config)
    return {"name": name, **section}, list(notes_on_config(name, dict(config), section))


def _with_whole_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with a size such as 2048.0 or "2048" as an integer, as it must be."""
    values = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            values[key] = _with_whole_sizes(value)
        elif key.endswith(SIZE_ENDINGS) and re.fullmatch(r"[0-9]{1,12}(\.0)?", str(value)):
            values[key] = int(float(value))
    return values


def _derived_sizes(section: Section, text_config: Mapping[str, Any]) -> Section:
    """Return null for the sizes that follow from others, so that they follow a change of those."""
    derived = {"head_dim": section["hidden"] / section["heads"], "kv_heads": section["heads"]}
    return {
        name: None
        for name, key in DERIVED_SIZES.items()
        if section[name] == derived[name] and not text_config.get(key)
    }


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
