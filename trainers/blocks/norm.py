"""The model's kind of norm."""

from torch import nn

from autotune.schema.model import Model


def make_norm(model: Model, width: int, *, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    return nn.RMSNorm(width, model.norm_eps) if model.norm == "rmsnorm" else nn.LayerNorm(width, model.norm_eps)
