"""Megatron's own pattern of layers, which pretrain_hybrid.py takes. Each block is a layer there."""

from collections.abc import Sequence

from autotune.frameworks.megatron.keys import Flags
from autotune.schema.layer_pattern import ATTENTION, DELTANET, EXPERTS, MAMBA, MLP
from autotune.schema.model import Model
from autotune.schema.model_blocks import mtp_pattern

PATTERN = "hybrid-layer-pattern"
OLDER_PATTERN = "hybrid-override-pattern"
LETTERS = {MAMBA: "M", DELTANET: "G", ATTENTION: "*", MLP: "-", EXPERTS: "E"}
"""Megatron's letter for each of ours. Its own D and C are kinds of attention."""
CHUNK_SEPARATOR, MTP_SEPARATOR = "|", "/"


def layers_in_megatron(model: Model, layers: int) -> int:
    """Return how many of Megatron's layers so many of the model's come to."""
    return layers * len(model.layer_pattern) // model.layers if model.layer_pattern else layers


def written_pattern(model: Model, chunks: Sequence[range]) -> str:
    """Return the pattern of a hybrid whose pipeline has these chunks of layers."""
    pattern, size = model.pattern, layers_in_megatron(model, 1)
    segments = [pattern[size * chunk.start : size * chunk.stop] for chunk in chunks]
    parts = [CHUNK_SEPARATOR.join(segments), *[mtp_pattern(model)] * model.mtp_layers]
    return "".join(LETTERS.get(letter, letter) for letter in MTP_SEPARATOR.join(parts))


def read_pattern(written: str) -> tuple[str, int] | None:
    """Return our pattern and the depth of multi-token prediction, or None for other blocks."""
    ours = {theirs: letter for letter, theirs in LETTERS.items()}
    main, *depths = written.replace(CHUNK_SEPARATOR, "").split(MTP_SEPARATOR)
    if not main or not set(main) <= set(ours):
        return None
    return "".join(ours[letter] for letter in main), len(depths)


def scan_flags(model: Model) -> Flags:
    """Return the sizes of the model's Mamba-2 and DeltaNet blocks."""
    values: Flags = {}
    if model.has(MAMBA):
        values |= {
            "mamba-num-heads": model.mamba_heads,
            "mamba-head-dim": model.mamba_head_dim,
            "mamba-state-dim": model.mamba_state,
            "mamba-num-groups": model.mamba_groups,
        }
    if model.has(DELTANET):
        values |= {
            "linear-num-key-heads": model.delta_key_heads,
            "linear-num-value-heads": model.delta_value_heads,
            "linear-key-head-dim": model.delta_key_dim,
            "linear-value-head-dim": model.delta_value_dim,
            "linear-conv-kernel-dim": model.conv_kernel,
        }
    return values
