"""LoRA, QLoRA and DoRA."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.adapters import LORA_SCALE, adaptable, adapted
from autotune.schema.job import Job

from ..model import Decoder, Layer
from .nf4 import NF4Linear, pack, packed_bytes, pair_table


class Adapted(nn.Module):
    """A frozen linear layer. With a rank of 0 it has no adapter, and is here only to be kept in 4 bits."""

    def __init__(
        self, linear: nn.Linear, kind: str, rank: int, trained: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        outputs, inputs = self.shape = linear.out_features, linear.in_features
        self.weight, self.bias, self.stored = linear.weight, linear.bias, linear.weight.dtype
        self.table = pair_table(device, self.stored) if kind == "qlora" else None
        if kind == "qlora":
            packed = linear.weight.new_empty(packed_bytes(outputs * inputs), dtype=torch.uint8)
            self.weight = nn.Parameter(packed, requires_grad=False)

        def new(*shape: int, present: bool = True) -> nn.Parameter | None:
            return (
                nn.Parameter(linear.weight.new_empty(shape, dtype=trained))
                if rank and present
                else None
            )

        self.lora_a, self.lora_b = new(rank, inputs), new(outputs, rank)
        self.magnitude = new(outputs, present=kind == "dora")

    def initial(self, name: str, drawn: Callable[..., Tensor]) -> Tensor | None:
        """The first value of a parameter that needs a special one. At first the adapter changes nothing."""
        if name == "weight" and self.table is not None:
            return pack(drawn("weight", *self.shape))
        if name == "magnitude":
            return drawn("weight", *self.shape).to(self.stored).norm(dim=1, dtype=torch.float32)  # type: ignore[no-any-return]
        return drawn(name, *self.get_parameter(name).shape).zero_() if name == "lora_b" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.table is None:
            out: Tensor = F.linear(x, self.weight)
        else:
            out = NF4Linear.apply(x, self.weight, self.shape, self.table)  # type: ignore[no-untyped-call]
        if self.lora_a is not None and self.lora_b is not None:
            out = out + F.linear(LORA_SCALE * F.linear(x, self.lora_a), self.lora_b)
            if self.magnitude is not None:
                out = out * (self.magnitude / row_norms(self.weight, self.lora_a, self.lora_b)).to(
                    out.dtype
                )
        return out if self.bias is None else out + self.bias


@torch.no_grad()
def row_norms(weight_oi: Tensor, a_ri: Tensor, b_or: Tensor) -> Tensor:
    """Of W + sBA, which is never formed: |W|^2 + 2s B.(WA') + s^2 B.(BAA') (arXiv 2603.22276).

    As in DoRA's section 4.3, no gradient flows through them.
    """
    across_or, a_ri, b_or = (weight_oi @ a_ri.T).float(), a_ri.float(), LORA_SCALE * b_or.float()
    base_o: Tensor = torch.linalg.vector_norm(weight_oi, dim=1, dtype=torch.float32)
    return (base_o.square() + (b_or * (2 * across_or + b_or @ (a_ri @ a_ri.T))).sum(1)).sqrt()


def apply_adapters(decoder: Decoder, job: Job, trained: torch.dtype, device: torch.device) -> None:
    """`trained` is the dtype that the adapters are stored in."""
    if job.adapter == "none":
        return
    decoder.requires_grad_(False)
    targets = adapted(decoder.model, job)
    replaced = adaptable(decoder.model) if job.adapter == "qlora" else targets
    for layer in decoder.each(Layer):
        for path, module in list(layer.named_modules()):
            name = path.removesuffix(".0")  # a latent's comes first in it
            if isinstance(module, nn.Linear) and name in replaced:
                rank = job.lora_rank * (name in targets)
                layer.set_submodule(path, Adapted(module, job.adapter, rank, trained, device))
