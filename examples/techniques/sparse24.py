"""2:4 sparse MLPs: two of every four weights are zero, which tensor cores can skip.

This follows Hu et al., arXiv 2404.01847: a mask that also holds for the transpose, a
straight-through estimator, and a decay of the masked weights that acts on their gradients. Unlike
the paper, it multiplies the weight's gradient densely, and has no dense phase at the end.

NVIDIA's GPUs from Ampere on run torch's semi-structured kernels, which multiply fp32 as bf16.
Elsewhere only the numerics are emulated, by a dense matmul with the masked weight.
"""

from itertools import product
from math import lcm

from autotune.schema.technique import Cost, Technique

TILE = 4
KERNEL_MULTIPLE = 16
MASKED_DECAY = 6e-5  # the paper tunes it for each model
SPARSE_SHARE = 0.625  # of a dense matmul's time; the peak is 0.5, and this is assumed
ROW_MASKS = [row for row in product((False, True), repeat=TILE) if sum(row) == 2]
# These 90 masks of a 4 x 4 tile keep two weights of each row and of each column.
TILE_MASKS = [
    tile
    for tile in product(ROW_MASKS, repeat=TILE)
    if all(sum(column) == 2 for column in zip(*tile, strict=True))
]


def mask_of(weight):
    """Return the mask that keeps the largest sum of magnitudes in each tile."""
    import torch

    rows, columns = weight.shape
    tiles = weight.abs().reshape(-1, TILE, columns // TILE, TILE).transpose(1, 2).flatten(2)
    masks = torch.tensor(TILE_MASKS, device=weight.device).flatten(1)
    # Selective recompute would keep the result of a plain matmul, and these scores are large.
    scores = torch.bmm(tiles, masks.T.to(weight.dtype).expand(len(tiles), -1, -1))
    best = masks[scores.argmax(-1)]
    return best.unflatten(2, (TILE, TILE)).transpose(1, 2).reshape(rows, columns)


def sparse_matmul(inputs, masked):
    """Return inputs @ masked.T, on the sparse kernels if the device has them."""
    import torch

    is_nvidia = masked.is_cuda and not torch.version.hip
    if not (is_nvidia and torch.cuda.is_bf16_supported(including_emulation=False)):
        return inputs @ masked.T
    # The kernels take no fp32, and no strided operands.
    dtype = torch.bfloat16 if masked.dtype == torch.float32 else masked.dtype
    sparse = torch.sparse.to_sparse_semi_structured(masked.to(dtype).contiguous())
    return torch.mm(inputs.to(dtype).contiguous(), sparse.t()).to(inputs.dtype)


class Sparse24(Technique):
    """The MLP's weights are masked anew in each pass, and the masked ones decay."""

    name = "sparse24"
    lossy = True
    matrices = ("mlp.gate", "mlp.up", "mlp.down")
    needs = {"compile": (False,)}  # torch has no shape function for the packing of a weight

    def refusal(self, problem):
        devices = problem.cluster.devices
        multiple = lcm(KERNEL_MULTIPLE, TILE * devices)
        if problem.model.hidden % multiple or problem.model.ffn_hidden % multiple:
            return (
                f"model.hidden and model.ffn_hidden must be multiples of {multiple}, so that the "
                f"kernels and each rank of cluster.devices={devices} get whole tiles"
            )
        return None

    def is_emulated(self, problem):
        return not (problem.cluster.platform == "cuda" and "bf16" in problem.cluster.formats)

    def cost(self, problem):
        # Each pass writes and reads 90 scores for 16 weights, and then masks and packs them.
        return Cost(
            forward_share=SPARSE_SHARE, input_gradient_share=SPARSE_SHARE, moved_bytes_per_weight=90
        )

    def matmul(self, inputs, weight):
        return sparse_matmul(inputs, weight * mask_of(weight))

    def gradients(self, output_gradient, inputs, weight):
        masked = weight * mask_of(weight)
        # With the straight-through estimator, masked weights learn too, and so may come back.
        return sparse_matmul(output_gradient, masked.T), output_gradient.T @ inputs

    def optimizer(self, model, run):
        from autotune.trainers.adamw import adamw_for
        from autotune.trainers.weights import local_shard

        layers = [layer for layer in model.modules() if getattr(layer, "technique", None) is self]
        weights = [layer.weight for layer in layers]

        def add_masked_decay(*_):
            for weight in weights:
                rows = local_shard(weight)
                local_shard(weight.grad).add_(rows * ~mask_of(rows), alpha=MASKED_DECAY)

        adamw_class, options = adamw_for(run.problem.job, run.recipe)
        adamw = adamw_class(model.parameters(), **options)
        adamw.register_step_pre_hook(add_masked_decay)
        return adamw
