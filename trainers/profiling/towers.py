"""Describe a tower: what it reads, how long its input is, and what its layers do."""

from collections.abc import Sequence
from typing import NamedTuple

from autotune.schema.profile import LayerRecord, TowerRecord

from .layers import FoundTower, width_of
from .parts import Parts
from .recognition import first_stated
from .sampling import Sample, image_sample


class DescribedTower(NamedTuple):
    """A tower's record still lacks the numbers of its layers' kinds."""

    record: TowerRecord
    layers: list[LayerRecord]
    failure: Exception | None
    """Why it did not run, if it should have."""

    @property
    def parameters(self) -> int:
        """All of its parameters."""
        in_layers = sum(block["parameters"] for layer in self.layers for block in layer["blocks"])
        return self.record["other_parameters"] + in_layers


def describe_tower(
    parts: Parts, tower: FoundTower, main_samples: Sequence[Sample]
) -> DescribedTower:
    """Return the tower. An encoder ran with the main stack, and a vision tower runs here."""
    group, config = parts.tower_groups[tower.name], parts.config_of(tower)
    samples = main_samples if tower.reads == "source" else []
    feature_tokens, failure = None, None
    if tower.reads == "images":
        try:
            sample, feature_tokens = image_sample(parts.model, tower, parts.kinds)
            samples = [sample]
        except Exception as error:  # Its layers are then estimated from their matrices.
            failure = error
    # Whisper's encoder has one length in both samples.
    lengths = list(dict.fromkeys(group.input_lengths(samples)))
    samples = samples[: len(lengths)]

    patches_per_token = first_stated(config, "spatial_merge_size", default=1) ** 2
    if lengths and feature_tokens:
        patches_per_token = lengths[0] / feature_tokens
    has_one_length = tower.reads == "source" and len(lengths) == 1
    record: TowerRecord = {
        "name": tower.name.removeprefix("model."),
        "reads": tower.reads,
        "hidden": width_of(tower.layers[0]),
        "patches_per_token": patches_per_token,
        "fixed_len": lengths[0] if has_one_length else None,
        "layers": [],
        "other_parameters": parts.other_tower_parameters[tower.name],
    }
    of_any_length = tower.reads == "source" or not getattr(config, "image_size", None)
    layers = group.records(samples, lengths, of_any_length=of_any_length)
    return DescribedTower(record, layers, failure)
