"""Megatron's own pattern of layers, which pretrain_hybrid.py takes. Each block is a layer there."""

from collections.abc import Sequence

from autotune.frameworks.megatron.keys import Arguments, Flags
from autotune.schema.layer_pattern import ATTENTION, DELTANET, EXPERTS, MAMBA, MLP
from autotune.schema.model import Model
from autotune.schema.model_blocks import mtp_pattern

PATTERN = "hybrid-layer-pattern"
OLDER_PATTERN = "hybrid-override-pattern"
LETTERS = {MAMBA: "M", DELTANET: "G", ATTENTION: "*", MLP: "-", EXPERTS: "E"}
"""Megatron's letter for each of ours. Its own D and C are kinds of attention."""
CHUNK_SEPARATOR, MTP_SEPARATOR = "|", "/"
SCAN_FLAGS = {
    MAMBA: {
        "mamba_heads": "mamba-num-heads",
        "mamba_head_dim": "mamba-head-dim",
        "mamba_state": "mamba-state-dim",
        "mamba_groups": "mamba-num-groups",
    },
    DELTANET: {
        "delta_key_heads": "linear-num-key-heads",
        "delta_value_heads": "linear-num-value-heads",
        "delta_key_dim": "linear-key-head-dim",
        "delta_value_dim": "linear-value-head-dim",
        "conv_kernel": "linear-conv-kernel-dim",
    },
}
"""The flag of each of the model's keys, by the kind of block that has it."""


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
    return {flag: getattr(model, key) for key, flag in _scan_keys(model.pattern).items()}


def scan_sizes(pattern: str, arguments: Arguments) -> dict[str, int]:
    """Return the model's keys for the blocks in this pattern. An unstated size is 0."""
    return {
        key: arguments[flag.replace("-", "_")] or 0 for key, flag in _scan_keys(pattern).items()
    }


def _scan_keys(pattern: str) -> dict[str, str]:
    tables = (flags for letter, flags in SCAN_FLAGS.items() if letter in pattern)
    return {key: flag for flags in tables for key, flag in flags.items()}
