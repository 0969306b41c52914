"""This module has the dense MLP, and the activation that experts share with it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from autotune.schema.model import Model

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}
# The constants of gpt-oss's clamped SwiGLU.
CLAMP = 7.0
SIGMOID_GAIN = 1.702


class Activation(nn.Module):
    """This is the model's nonlinearity, gated or not."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        is_clamped = model.activation == "clamped_swiglu"
        self.function = None if is_clamped else ACTIVATIONS[model.activation]()

    def forward(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """Return the activated gate times `up`, or without a gate the activated `up`."""
        if self.function is None:
            assert gate is not None
            gate = gate.clamp(max=CLAMP)
            return gate * torch.sigmoid(SIGMOID_GAIN * gate) * (up.clamp(-CLAMP, CLAMP) + 1)
        wide: Tensor = self.function(up) if gate is None else self.function(gate) * up
        return wide


class MLP(nn.Module):
    """This is a dense feed-forward block, by default of the model's `ffn_hidden` width."""

    def __init__(self, model: Model, width: int | None = None) -> None:
        super().__init__()
        width = width or model.ffn_hidden
        self.gate = nn.Linear(model.hidden, width, model.mlp_bias) if model.gated_mlp else None
        self.up = nn.Linear(model.hidden, width, model.mlp_bias)
        self.down = nn.Linear(width, model.hidden, model.mlp_bias)
        self.activation = Activation(model)

    def forward(self, x_BSD: Tensor) -> Tensor:
        """Return the MLP's output, of the input's shape."""
        gate_BSF = None if self.gate is None else self.gate(x_BSD)
        wide_BSF = self.activation(gate_BSF, self.up(x_BSD))
        del gate_BSF  # under recompute nothing else keeps it
        out_BSD: Tensor = self.down(wide_BSF)
        return out_BSD
