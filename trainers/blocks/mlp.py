"""The dense MLP, and the activation that experts share with it."""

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
CLAMP, SIGMOID_GAIN = 7.0, 1.702  # gpt-oss's


class Activation(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.function = (
            None if model.activation == "clamped_swiglu" else ACTIVATIONS[model.activation]()
        )

    def forward(self, gate: Tensor | None, up: Tensor) -> Tensor:
        if self.function is None:
            assert gate is not None
            gate = gate.clamp(max=CLAMP)
            return gate * torch.sigmoid(SIGMOID_GAIN * gate) * (up.clamp(-CLAMP, CLAMP) + 1)
        wide: Tensor = self.function(up) if gate is None else self.function(gate) * up
        return wide


class MLP(nn.Module):
    def __init__(self, model: Model, width: int | None = None) -> None:
        super().__init__()
        width = width or model.ffn_hidden
        self.gate = nn.Linear(model.hidden, width, model.mlp_bias) if model.gated_mlp else None
        self.up = nn.Linear(model.hidden, width, model.mlp_bias)
        self.down = nn.Linear(width, model.hidden, model.mlp_bias)
        self.activation = Activation(model)

    def forward(self, x_BSD: Tensor) -> Tensor:
        out_BSD: Tensor = self.down(
            self.activation(None if self.gate is None else self.gate(x_BSD), self.up(x_BSD))
        )
        return out_BSD
