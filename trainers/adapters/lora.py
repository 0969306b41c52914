"""LoRA, QLoRA and DoRA replace linear layers by frozen ones with low-rank adapters.

In the shape suffixes, i counts a layer's inputs, o its outputs, and r is the adapter's rank.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.adapters import LORA_SCALE, adaptable, adapted
from autotune.schema.job import Job

from ..model import Decoder, Layer, matrix_name
from .nf4 import NF4Linear, pack, packed_bytes, pair_table


class AdaptedLinear(nn.Module):
    """This is a frozen linear layer with a trained adapter beside it.

    With a rank of 0 it has no adapter, and serves only to keep the weight in 4 bits.
    """

    def __init__(
        self,
        linear: nn.Linear,
        kind: str,
        rank: int,
        adapter_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        outputs, inputs = linear.out_features, linear.in_features
        self.shape = outputs, inputs
        self.weight = linear.weight
        self.bias = linear.bias
        self.frozen_dtype = linear.weight.dtype
        self.nf4_table: Tensor | None = None
        if kind == "qlora":
            self.nf4_table = pair_table(device, self.frozen_dtype)
            packed = linear.weight.new_empty(packed_bytes(outputs * inputs), dtype=torch.uint8)
            self.weight = nn.Parameter(packed, requires_grad=False)

        def trained(*shape: int) -> nn.Parameter:
            return nn.Parameter(linear.weight.new_empty(shape, dtype=adapter_dtype))

        self.lora_a = trained(rank, inputs) if rank else None
        self.lora_b = trained(outputs, rank) if rank else None
        self.magnitude = trained(outputs) if rank and kind == "dora" else None

    def initial_value(self, name: str, draw: Callable[..., Tensor]) -> Tensor | None:
        """Return a parameter's initial value, or None if the default one will do.

        The values are chosen so that the adapter changes nothing at first.
        """
        if name == "weight" and self.nf4_table is not None:
            return pack(draw("weight", *self.shape))
        if name == "magnitude":
            weight_oi = draw("weight", *self.shape).to(self.frozen_dtype)
            norms_o: Tensor = weight_oi.norm(dim=1, dtype=torch.float32)
            return norms_o
        if name == "lora_b":
            return draw(name, *self.get_parameter(name).shape).zero_()
        return None

    def forward(self, x: Tensor) -> Tensor:
        """Return the frozen layer's output plus the adapter's."""
        if self.nf4_table is None:
            out: Tensor = F.linear(x, self.weight)
        else:
            out = NF4Linear.apply(x, self.weight, self.shape, self.nf4_table)  # type: ignore[no-untyped-call]
        if self.lora_a is not None and self.lora_b is not None:
            out = out + F.linear(LORA_SCALE * F.linear(x, self.lora_a), self.lora_b)
            if self.magnitude is not None:
                gains_o = self.magnitude / row_norms(self.weight, self.lora_a, self.lora_b)
                gains_o = gains_o.to(out.dtype)
                out = out * gains_o
        return out if self.bias is None else out + self.bias


@torch.no_grad()
def row_norms(weight_oi: Tensor, a_ri: Tensor, b_or: Tensor) -> Tensor:
    """Return the norm of each row of W + sBA, without forming that matrix.

    The squared norm is |W|^2 + 2s B.(WA') + s^2 B.(BAA') (arXiv 2603.22276). As in DoRA's section
    4.3, no gradient flows through the norms.
    """
    cross_or = (weight_oi @ a_ri.T).float()
    a_ri = a_ri.float()
    b_or = LORA_SCALE * b_or.float()
    base_o: Tensor = torch.linalg.vector_norm(weight_oi, dim=1, dtype=torch.float32)
    return (base_o.square() + (b_or * (2 * cross_or + b_or @ (a_ri @ a_ri.T))).sum(1)).sqrt()


def apply_adapters(
    decoder: Decoder, job: Job, adapter_dtype: torch.dtype, device: torch.device
) -> None:
    """Freeze the decoder, and give each of the job's target matrices an adapter."""
    if job.adapter == "none":
        return
    decoder.requires_grad_(False)
    targets = adapted(decoder.model.stack, job)
    # QLoRA also packs the matrices that get no adapter.
    replaced = adaptable(decoder.model.stack) if job.adapter == "qlora" else targets
    for layer in decoder.modules_of(Layer):
        for path, module in list(layer.named_modules()):
            name = matrix_name(path)
            if isinstance(module, nn.Linear) and name in replaced:
                rank = job.lora_rank if name in targets else 0
                replacement = AdaptedLinear(module, job.adapter, rank, adapter_dtype, device)
                layer.set_submodule(path, replacement)
