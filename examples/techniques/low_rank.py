"""Low-rank matmuls: each of the MLP's matrices is multiplied as two thin factors.

This is the idea of Low-Rank GEMM (Metere, arXiv 2511.18674), without its FP8. The factors come from
a randomised range finder (Halko, Martinsson and Tropp, arXiv 0909.4061). The first paper times
matmuls and trains nothing. Here the full weight is kept and factored anew for each micro-batch, so
time is saved only if that has many tokens.
"""

from autotune.schema.technique import Cost, Technique

RANK_SHARE = 0.25  # of the shorter side
QR_SLOWDOWN = 20  # the time of a FLOP in a QR decomposition over one in a matmul; it is assumed


def rank_for(shorter_side):
    """Return the width of the factors."""
    return max(1, int(RANK_SHARE * shorter_side))


def basis_of(wide):
    """Return orthonormal columns that span most of the columns of a wide matrix."""
    import torch

    rows, columns = wide.shape
    # With a fixed seed, every rank and a recomputed pass get the same factors.
    generator = torch.Generator(wide.device).manual_seed(0)
    sketch = wide.new_empty(columns, rank_for(rows)).normal_(generator=generator)
    return torch.linalg.qr((wide.detach() @ sketch).float()).Q.to(wide.dtype)


class LowRank(Technique):
    """The MLP multiplies by its weights' projections on a quarter of their rank."""

    name = "low_rank"
    lossy = True
    matrices = ("mlp.gate", "mlp.up", "mlp.down")
    needs = {"compile": (False,)}  # torch cannot compile the making of a generator

    def refusal(self, problem):
        return None if problem.model.ffn_hidden else "the model has no dense MLP"

    def cost(self, problem):
        shorter, longer = sorted((problem.model.hidden, problem.model.ffn_hidden))
        rank = rank_for(shorter)
        factors_share = rank * (shorter + longer) / (shorter * longer)
        # These do not grow with the tokens. They are estimated for a micro-batch of one sequence.
        projection_share = rank / problem.job.seq_len
        qr_share = QR_SLOWDOWN * 2 * rank**2 / (longer * problem.job.seq_len)
        return Cost(
            forward_share=factors_share + 2 * projection_share + qr_share,
            input_gradient_share=factors_share,
            weight_gradient_share=rank / shorter + projection_share,
            saved_bytes_per_weight=2 * factors_share,
        )

    def matmul(self, inputs, weight):
        # The basis is a constant to autograd, so the weight's gradient lies in it too.
        if weight.shape[0] <= weight.shape[1]:
            basis = basis_of(weight)
            return inputs @ (weight.T @ basis) @ basis.T
        basis = basis_of(weight.T)
        return inputs @ basis @ (weight @ basis).T
