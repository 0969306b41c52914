"""A model's shape from a Hugging Face config.json. Only that file is read: no weights, and no remote code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.inputs.files import read_mapping
from autotune.inputs.typed import convert
from autotune.schema.errors import BadInput

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
GPT2_DROPOUTS = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1}
REQUIRED: Any = object()


class HubConfig:
    """A config.json whose errors name the file and the key."""

    def __init__(self, path: Path, source: str) -> None:
        self.source = source
        self.values = read_mapping(path)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """A null counts as absent."""
        if self.values.get(key) is not None:
            return convert(f"{self.source}: {key}", self.values[key], kind)
        if default is REQUIRED:
            raise BadInput(f"{self.source} does not state {key}.")
        return default

    def nullable(self, key: str, absent: int) -> int | None:
        """For the keys where transformers gives null and absence different meanings."""
        size: int | None = self.get(key, int, None) if key in self.values else absent
        return size

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, str, default)
        if name not in ACTIVATIONS:
            raise BadInput(f"{self.source}: {key}={name} is not supported. Supported: {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[name]


# Each default below is that of the architecture's config class in transformers.


def _llama_family(config: HubConfig) -> dict[str, Any]:
    rope = config.get("rope_parameters", dict, {})
    return {
        "layers": config.get("num_hidden_layers", int),
        "hidden": config.get("hidden_size", int),
        "heads": config.get("num_attention_heads", int),
        "kv_heads": config.get("num_key_value_heads", int, None),
        "head_dim": config.get("head_dim", int, None),
        "ffn_hidden": config.get("intermediate_size", int),
        "vocab": config.get("vocab_size", int),
        "activation": config.activation("hidden_act", "silu"),
        "norm_eps": config.get("rms_norm_eps", float, 1e-6),
        "tied_embeddings": config.get("tie_word_embeddings", bool, False),
        "rope_theta": rope.get("rope_theta") or config.get("rope_theta", float, 10_000.0),
    }


def _attention_bias(config: HubConfig) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias", bool, False))


def _llama(config: HubConfig) -> dict[str, Any]:
    return _llama_family(config) | _attention_bias(config) | {"mlp_bias": config.get("mlp_bias", bool, False)}


def _mistral(config: HubConfig) -> dict[str, Any]:
    return _llama_family(config) | {
        "kv_heads": config.nullable("num_key_value_heads", 8),
        "sliding_window": config.nullable("sliding_window", 4096),
    }


def _qwen_family(config: HubConfig) -> dict[str, Any]:
    windowed = config.get("use_sliding_window", bool, False)
    return _llama_family(config) | {
        "kv_heads": config.nullable("num_key_value_heads", 32),
        "sliding_window": config.nullable("sliding_window", 4096) if windowed else None,
    }


def _qwen2(config: HubConfig) -> dict[str, Any]:
    return _qwen_family(config) | {"qkv_bias": True}


def _qwen3(config: HubConfig) -> dict[str, Any]:
    own = {"head_dim": config.get("head_dim", int, 128), "qk_norm": "per_head"}
    return _qwen_family(config) | _attention_bias(config) | own


def _gpt2(config: HubConfig) -> dict[str, Any]:
    if config.get("add_cross_attention", bool, False):
        raise BadInput(f"{config.source}: add_cross_attention=true is not supported, only a plain decoder.")

    def size(key: str, alias: str) -> Any:
        return config.get(alias if config.values.get(alias) is not None else key, int)

    hidden = size("n_embd", "hidden_size")
    return {
        "layers": size("n_layer", "num_hidden_layers"),
        "hidden": hidden,
        "heads": size("n_head", "num_attention_heads"),
        "ffn_hidden": config.get("n_inner", int, 4 * hidden),
        "vocab": config.get("vocab_size", int),
        "gated_mlp": False,
        "activation": config.activation("activation_function", "gelu_new"),
        "norm": "layernorm",
        "norm_eps": config.get("layer_norm_epsilon", float, 1e-5),
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "tied_embeddings": config.get("tie_word_embeddings", bool, True),
        "learned_positions": config.get("max_position_embeddings", int, config.get("n_positions", int, 1024)),
    }


ARCHITECTURES: dict[str, Callable[[HubConfig], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gpt2": _gpt2,
}


def import_model(source: str) -> tuple[dict[str, Any], list[str]]:
    """The `model` section for a config.json, its folder or a hub id, and notes on what the trainer leaves out."""
    path, name = _locate(source)
    config = HubConfig(path, source)
    model_type = config.get("model_type", str)
    if model_type not in ARCHITECTURES:
        raise BadInput(
            f"model={source} is a {model_type}, which is not supported. Supported: {', '.join(ARCHITECTURES)}."
        )
    notes = []
    dropouts = GPT2_DROPOUTS if model_type == "gpt2" else {"attention_dropout": 0.0}
    if any(config.get(key, float, default) for key, default in dropouts.items()):
        notes.append(f"{name} is configured with dropout. Trials run without it.")
    if config.get("quantization_config", dict, None):
        notes.append(f"{name} is a quantised checkpoint. Trials train its architecture unquantised.")
    return {"name": name, **ARCHITECTURES[model_type](config)}, notes


def _locate(source: str) -> tuple[Path, str]:
    path = Path(source).expanduser()
    if path.is_dir():
        return path / "config.json", path.resolve().name
    if path.exists():
        return path, path.absolute().parent.name if path.name == "config.json" else path.stem
    if source.count("/") != 1 or source.startswith((".", "/", "~")) or path.suffix == ".json":
        raise BadInput(f"model={source} does not exist. Name a config.json, its folder, a preset or a hub id.")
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
