"""What tensor and context parallelism must divide in the blocks of a hybrid."""

from autotune.schema.layer_pattern import CONVOLUTION, DELTANET, MAMBA
from autotune.schema.model import Model

# The heads are a multiple of each of these, so tp then divides them too.
SPLIT_BY_TP = {MAMBA: "mamba_groups", DELTANET: "delta_key_heads", CONVOLUTION: "hidden"}


def sizes_split_by_tp(model: Model) -> dict[str, int]:
    """Return the sizes that tp must divide in the model's linear-time blocks, by their keys."""
    return {key: getattr(model, key) for letter, key in SPLIT_BY_TP.items() if model.has(letter)}


def broken_cp_rule(model: Model, tp: int, cp: int) -> str | None:
    """Return why the model's linear-time blocks cannot be split so, or None if they can.

    A scan needs whole sequences, so cp shares out its heads as tp does.
    """
    ranks = tp * cp
    if model.has(CONVOLUTION) and cp > 1:
        return "no framework splits the sequence of a short convolution"
    if model.has(DELTANET) and model.delta_key_heads % ranks:
        return f"tp x cp must divide model.delta_key_heads={model.delta_key_heads}"
    if model.has(MAMBA):
        # Where ranks outnumber the groups, several hold a copy of one.
        nests = model.mamba_groups % ranks == 0 or ranks % model.mamba_groups == 0
        if model.mamba_heads % ranks or not nests:
            return (
                f"tp x cp must divide model.mamba_heads={model.mamba_heads}, and nest with "
                f"model.mamba_groups={model.mamba_groups}"
            )
    return None
