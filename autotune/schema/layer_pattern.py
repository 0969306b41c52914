"""The letters of `model.layer_pattern`, and the checks on a model that has one."""

from typing import TYPE_CHECKING

from autotune.schema.errors import BadInput, require_positive

if TYPE_CHECKING:
    from autotune.schema.model import Model

MAMBA, DELTANET, CONVOLUTION, ATTENTION, MLP, EXPERTS = "M", "D", "C", "*", "-", "E"
BLOCK_NAMES = {
    MAMBA: "Mamba-2",
    DELTANET: "gated DeltaNet",
    CONVOLUTION: "short convolution",
    ATTENTION: "attention",
    MLP: "MLP",
    EXPERTS: "experts",
}
MAMBA_KEYS = ("mamba_heads", "mamba_head_dim", "mamba_state", "mamba_groups")
DELTANET_KEYS = ("delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim")


def check_letters(pattern: str) -> None:
    """Raise BadInput unless the pattern has some letters, and each stands for a block."""
    if not pattern or not set(pattern) <= set(BLOCK_NAMES):
        letters = ", ".join(f"{letter} ({name})" for letter, name in BLOCK_NAMES.items())
        raise BadInput(
            f"model.layer_pattern={pattern} must have one letter for each block. "
            f"Choose from: {letters}."
        )


def check_pattern(model: "Model") -> None:
    """Raise BadInput unless the pattern fills the model's layers, and agrees with its experts."""
    pattern = model.layer_pattern
    if pattern is None:
        return
    check_letters(pattern)
    if len(pattern) not in (model.layers, 2 * model.layers):
        raise BadInput(
            f"model.layer_pattern has {len(pattern)} letters, and model.layers={model.layers} "
            "needs one or two for each layer. Change the pattern with the depth, or set "
            "model.layers=null to make each block a layer."
        )
    if (EXPERTS in pattern) != bool(model.experts):
        raise BadInput(
            f"model.layer_pattern has {pattern.count(EXPERTS)} blocks of experts (E), and "
            f"model.experts={model.experts}. Give both or neither."
        )
    if model.dense_layers not in (0, pattern.count(MLP)):
        raise BadInput(
            f"model.dense_layers={model.dense_layers} disagrees with model.layer_pattern, which "
            f"has {pattern.count(MLP)} MLPs (-). Set model.dense_layers=0."
        )
    if model.mtp_layers and ATTENTION not in pattern:
        raise BadInput(
            f"model.mtp_layers={model.mtp_layers} needs attention (*) in model.layer_pattern, "
            "since each depth has an attention block."
        )


def check_scans(model: "Model") -> None:
    """Raise BadInput unless the Mamba-2 and DeltaNet blocks that it has are fully sized."""
    for letter, keys, groups, heads in (
        (MAMBA, MAMBA_KEYS, "mamba_groups", "mamba_heads"),
        (DELTANET, DELTANET_KEYS, "delta_key_heads", "delta_value_heads"),
    ):
        if not model.has(letter):
            continue
        sizes = {key: getattr(model, key) for key in keys}
        if missing := [f"model.{key}" for key, size in sizes.items() if not size]:
            raise BadInput(
                f"{', '.join(missing)} must be set, because model.layer_pattern has "
                f"{BLOCK_NAMES[letter]} blocks ({letter})."
            )
        require_positive("model", **sizes)
        if sizes[heads] % sizes[groups]:
            raise BadInput(
                f"model.{groups}={sizes[groups]} must divide model.{heads}={sizes[heads]}."
            )
