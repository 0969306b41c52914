"""Build a model on the meta device, run its layers on fake tensors, and return its profile."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from autotune.schema.profile import HeadRecord, LayerRecord, Profile, TowerRecord

from .building import build, kind_of
from .classifiers import classifier_of
from .figures import as_modes
from .flat_keys import main_sizes, shared_keys, whole_description
from .layers import FoundTower, count_parameters, find_layers, linears_of
from .recognition import first_stated
from .records import LayerGroup
from .runs import BF16, MODES
from .sampling import Sample, image_sample, main_samples

BATCHES_HELD = 2  # Accelerate fetches the next one ahead


def describe(
    config: Mapping[str, Any], remote_source: str | None = None, *, is_resized: bool = False
) -> dict[str, Any]:
    """Return the `model` section for a config.json, with its profile and without a name."""
    with torch.device("meta"):
        model = build(config, remote_source=remote_source)
    return _Reader(model).section(config, remote_source, is_resized)


class _Reader:
    """This reads one model that was built on the meta device."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._kind = kind_of(model)
        is_text = self._kind not in ("vision", "diffusion")
        self._config = model.config
        if is_text:  # The runs change the model's own config.
            self._config = deepcopy(model.config.get_text_config(decoder=True))
        self._embedding = model.get_input_embeddings() if is_text else None
        self._layers, self._towers = find_layers(model, self._kind)
        self._head = self._find_head()
        self._failures: list[str] = []

        ends = (getattr(end, "weight", None) for end in (self._embedding, self._head))
        self._counted: set[nn.Parameter] = {weight for weight in ends if weight is not None}
        self._main = LayerGroup(self._layers, self._config, self._counted)
        self._groups = {
            tower.name: LayerGroup(tower.layers, self._config_of(tower), self._counted)
            for tower in self._towers
        }
        self._kinds = dict(self._main.kinds)
        for group in self._groups.values():
            self._kinds |= group.kinds
        self._samples = self._run_main_stack()

    def section(
        self, config: Mapping[str, Any], remote_source: str | None, is_resized: bool
    ) -> dict[str, Any]:
        """Return the `model` section."""
        model, lengths = self._model, self._lengths(self._main, self._samples)
        keys = shared_keys(self._decoder(), self._layers[0], self._config, self._hidden())
        layers = self._main.records(
            self._samples, lengths, shared_keys=keys if self._kind == "decoder" else None
        )
        towers = [self._tower(tower) for tower in self._towers]
        head = self._head_record(lengths)
        keys |= {
            "layers": len(layers),
            "vocab": getattr(self._embedding, "num_embeddings", head["vocab"]),
            "tied_embeddings": head["tied"],
        }
        in_towers = sum(_tower_parameters(*tower) for tower in towers)
        whole = None
        if self._kind == "decoder":
            whole = whole_description(
                layers, self._config, keys, count_parameters(model) - in_towers
            )
        keys = whole or main_sizes(layers, self._config, keys)

        kinds: list[LayerRecord] = []
        library = "diffusers" if self._kind == "diffusion" else "transformers"
        profile = Profile(
            library=f"{library} {version(library)}",
            config=dict(config),
            architecture=type(model).__name__,
            remote_source=None
            if type(model).__module__.startswith(f"{library}.")
            else remote_source,
            kind=self._kind,
            keys={key: value for key, value in keys.items() if key != "approximate"},
            parameters=count_parameters(model),
            seq_len=lengths[0] if self._embedding is None and lengths else None,
            embedding_elements=getattr(self._embedding, "weight", torch.empty(0)).numel(),
            head=head,
            layers=_numbered(layers, kinds),
            towers=[tower | {"layers": _numbered(own, kinds)} for tower, own in towers],
            layer_kinds=kinds,
            failure=next(iter(self._failures), ""),
            classifier=classifier_of(model, config, self._kind),
            is_resized=is_resized,
        )
        architecture = None if whole else profile.architecture
        return keys | {"architecture": architecture, "profile": profile.to_json()}

    def _run_main_stack(self) -> list[Sample]:
        try:
            return main_samples(self._model, self._kind, self._kinds, self._head.weight.shape[0])
        except Exception as error:  # Its layers are then estimated from their matrices.
            self._failures.append(one_line(error))
            return []

    def _tower(self, tower: FoundTower) -> tuple[TowerRecord, list[LayerRecord]]:
        group, config = self._groups[tower.name], self._config_of(tower)
        samples: list[Sample] = self._samples if tower.reads == "source" else []
        patches_per_token = first_stated(config, "spatial_merge_size", default=1) ** 2
        feature_tokens = None
        if tower.reads == "images":
            try:
                sample, feature_tokens = image_sample(self._model, tower, self._kinds)
                samples = [sample]
            except Exception as error:
                self._failures.append(one_line(error))
        lengths = self._lengths(group, samples, from_input=True)
        if not lengths:
            samples = []
        elif len(set(lengths)) == 1:
            samples, lengths = samples[:1], lengths[:1]
        if lengths and feature_tokens:
            patches_per_token = lengths[0] / feature_tokens
        has_one_length = tower.reads == "source" and len(lengths) == 1
        of_any_length = tower.reads == "source" or not getattr(config, "image_size", None)
        record: TowerRecord = {
            "name": tower.name.removeprefix("model."),
            "reads": tower.reads,
            "hidden": _width_of(tower.layers[0]),
            "patches_per_token": patches_per_token,
            "fixed_len": lengths[0] if has_one_length else None,
            "layers": [],
            "other_parameters": self._take_other_parameters(tower),
        }
        return record, group.records(samples, lengths, of_any_length=of_any_length)

    def _take_other_parameters(self, tower: FoundTower) -> int:
        """Count a tower's weights outside its layers. The first vision tower has the projectors."""
        weights = set(tower.module.parameters())
        first = next((other for other in self._towers if other.reads == "images"), None)
        if tower is first:
            others = [other.module for other in self._towers if other is not tower]
            elsewhere = nn.ModuleList([self._decoder(), self._head, *others]).parameters()
            weights |= set(self._model.parameters()) - set(elsewhere)
        weights -= self._counted
        self._counted |= weights
        return sum(weight.numel() for weight in weights)

    def _lengths(
        self, group: LayerGroup, samples: Sequence[Sample], *, from_input: bool = False
    ) -> list[int]:
        """Return the length of a sequence in each sample, or none if these layers did not run."""
        lengths = []
        for sample in samples:
            runs = sample.runs[BF16].layers
            shapes = [runs[kind].input_shape for kind in group.kinds.values() if kind in runs]
            if shapes and sample.seq_len and not from_input:
                lengths.append(sample.seq_len)
            elif shapes:
                lengths.append(_positions_in(shapes[0]) // sample.rows)
        return lengths

    def _head_record(self, lengths: Sequence[int]) -> HeadRecord:
        vocab, width = self._head.weight.shape
        record: HeadRecord = {
            "vocab": vocab,
            "width": width,
            "tied": self._head.weight is getattr(self._embedding, "weight", None),
            "saved_bytes": None,
            "bytes_per_logit": None,
        }
        if lengths and self._samples[0].runs[BF16].logits_bytes:
            sample = self._samples[0]
            tokens = sample.rows * lengths[0]
            batches = BATCHES_HELD * sample.batch_elements
            saved_bytes = [
                sample.runs[mode].saved_outside_bytes + batches * mode.dtype.itemsize
                for mode in MODES
            ]
            logits_bytes = [sample.runs[mode].logits_bytes for mode in MODES]
            record["saved_bytes"] = as_modes([size / tokens for size in saved_bytes])
            record["bytes_per_logit"] = as_modes([size / tokens / vocab for size in logits_bytes])
        return record

    def _find_head(self) -> Any:
        """Return the linear layer that makes the logits: the last one, unless the model says."""
        head = self._model.get_output_embeddings() if self._embedding is not None else None
        if isinstance(head, nn.Linear):
            return head
        return self._model.get_submodule(list(linears_of(self._model))[-1])

    def _decoder(self) -> nn.Module:
        """Return the smallest module that holds the main stack's layers and its embedding."""
        needed = {*self._layers, self._embedding} - {None}
        holders = [module for module in self._model.modules() if _holds(module, needed)]
        decoder: nn.Module = holders[-1] if self._towers else self._model
        return decoder

    def _hidden(self) -> int:
        stated = first_stated(self._config, "hidden_size", "d_model")
        return stated if isinstance(stated, int) else _width_of(self._layers[0])

    def _config_of(self, tower: FoundTower) -> Any:
        return getattr(tower.module, "config", self._config)


def one_line(error: BaseException) -> str:
    """Return the start of an error's message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(".: ")


def _holds(module: nn.Module, needed: set[Any]) -> bool:
    return module not in needed and needed <= set(module.modules())


def _width_of(layer: nn.Module) -> int:
    """Return the width of a layer's input, which its first matrix reads."""
    sides = list(linears_of(layer).values())
    return sides[0][0] if sides else next(layer.parameters()).shape[0]


def _positions_in(shape: torch.Size) -> int:
    """Return the tokens or pixels in a layer's input. A convolution's has its channels first."""
    channels_first = len(shape) == 4 and shape[1] != shape[2]
    return math.prod(shape) // shape[1 if channels_first else -1]


def _tower_parameters(record: TowerRecord, layers: Sequence[LayerRecord]) -> int:
    in_layers = sum(block["parameters"] for layer in layers for block in layer["blocks"])
    return record["other_parameters"] + in_layers


def _numbered(layers: Sequence[LayerRecord], kinds: list[LayerRecord]) -> list[int]:
    """Return each layer's place among the kinds, to which those that are new are added."""
    for layer in layers:
        if layer not in kinds:
            kinds.append(layer)
    return [kinds.index(layer) for layer in layers]
