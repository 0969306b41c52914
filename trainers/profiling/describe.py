"""Build a model on the meta device, run its layers on fake tensors, and return its profile."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import torch

from autotune.schema.profile import HeadRecord, LayerRecord, Modes, Profile

from .building import build
from .classifiers import classifier_of
from .figures import as_modes
from .flat_keys import main_sizes, shared_keys, whole_description
from .layers import count_parameters
from .parts import Parts
from .recognition import Keys
from .runs import BF16, MODES, ModelRun
from .sampling import Sample, main_samples
from .towers import DescribedTower, describe_tower


def describe(
    config: Mapping[str, Any], remote_source: str | None = None, *, is_resized: bool = False
) -> dict[str, Any]:
    """Return the `model` section for a config.json, with its profile and without a name."""
    with torch.device("meta"):
        model = build(config, remote_source=remote_source)
    parts = Parts(model)
    samples, failure = _run_main_stack(parts)
    lengths = [sample.seq_len for sample in samples if sample.seq_len]
    lengths = lengths or parts.main.input_lengths(samples)

    shared = shared_keys(parts.decoder, parts.layers[0], parts.config, parts.hidden)
    has_formulas = parts.kind == "decoder"
    layers = parts.main.records(samples, lengths, shared_keys=shared if has_formulas else None)
    towers = [describe_tower(parts, tower, samples) for tower in parts.towers]
    head = _head_record(parts, samples, lengths)
    keys, is_flat = _flat_keys(parts, layers, towers, head, shared)

    failures = filter(None, (failure, *(tower.failure for tower in towers)))
    library = "diffusers" if parts.kind == "diffusion" else "transformers"
    is_remote = not type(model).__module__.startswith(f"{library}.")
    kinds: list[LayerRecord] = []
    profile = Profile(
        library=f"{library} {version(library)}",
        config=dict(config),
        architecture=type(model).__name__,
        remote_source=remote_source if is_remote else None,
        kind=parts.kind,
        keys={key: value for key, value in keys.items() if key != "approximate"},
        parameters=count_parameters(model),
        seq_len=lengths[0] if parts.embedding is None and lengths else None,
        embedding_elements=getattr(parts.embedding, "weight", torch.empty(0)).numel(),
        head=head,
        layers=_numbered(layers, kinds),
        towers=[tower.record | {"layers": _numbered(tower.layers, kinds)} for tower in towers],
        layer_kinds=kinds,
        failure=next(map(one_line, failures), ""),
        classifier=classifier_of(model, config, parts.kind),
        can_checkpoint=getattr(model, "supports_gradient_checkpointing", True),
        is_resized=is_resized,
    )
    architecture = None if is_flat else profile.architecture
    return keys | {"architecture": architecture, "profile": profile.to_json()}


def one_line(error: BaseException) -> str:
    """Return the start of an error's message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(".: ")


def _run_main_stack(parts: Parts) -> tuple[list[Sample], Exception | None]:
    try:
        return main_samples(parts.model, parts.kind, parts.kinds, parts.head.weight.shape[0]), None
    except Exception as error:  # Its layers are then estimated from their matrices.
        return [], error


def _flat_keys(
    parts: Parts,
    layers: Sequence[LayerRecord],
    towers: Sequence[DescribedTower],
    head: HeadRecord,
    shared: Keys,
) -> tuple[Keys, bool]:
    """Return the model's flat keys, and whether they describe the whole of its main stack."""
    keys = shared | {
        "layers": len(layers),
        "vocab": getattr(parts.embedding, "num_embeddings", head["vocab"]),
        "tied_embeddings": head["tied"],
    }
    if parts.kind == "decoder":
        parameters = count_parameters(parts.model) - sum(tower.parameters for tower in towers)
        if whole := whole_description(layers, parts.config, keys, parameters):
            return whole, True
    return main_sizes(layers, parts.config, keys), False


def _head_record(parts: Parts, samples: Sequence[Sample], lengths: Sequence[int]) -> HeadRecord:
    vocab, width = parts.head.weight.shape
    record: HeadRecord = {
        "vocab": vocab,
        "width": width,
        "tied": parts.head.weight is getattr(parts.embedding, "weight", None),
        "saved_bytes": None,
        "input_bytes": None,
        "bytes_per_logit": None,
    }
    if not (lengths and samples[0].runs[BF16].logits_bytes):
        return record
    sample = samples[0]
    tokens = sample.rows * lengths[0]

    def with_the_batch(saved_bytes: Callable[[ModelRun], int]) -> Modes:
        elements = sample.batch_elements
        sizes = [saved_bytes(sample.runs[mode]) + elements * mode.dtype.itemsize for mode in MODES]
        return as_modes([size / tokens for size in sizes])

    record["saved_bytes"] = with_the_batch(lambda run: run.saved_outside_bytes)
    record["input_bytes"] = with_the_batch(lambda run: run.saved_before_head_bytes)
    logits_bytes = [sample.runs[mode].logits_bytes for mode in MODES]
    record["bytes_per_logit"] = as_modes([size / tokens / vocab for size in logits_bytes])
    return record


def _numbered(layers: Sequence[LayerRecord], kinds: list[LayerRecord]) -> list[int]:
    """Return each layer's place among the kinds, to which those that are new are added."""
    for layer in layers:
        if layer not in kinds:
            kinds.append(layer)
    return [kinds.index(layer) for layer in layers]
