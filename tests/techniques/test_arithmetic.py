"""Each example that changes a matmul agrees with a plain reference of its arithmetic."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autotune.trainers.plugins.model import technique_matmul
from support.problems import make_run

EXAMPLES = Path(__file__).parents[2] / "examples" / "techniques"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def operands(tokens=24, inputs=32, outputs=48):
    """Return inputs, a weight and the output's gradient. The tokens fill no whole block."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def three_products(technique, inputs, weight, output_gradient):
    """Return the output and both gradients, as the trainer gets them."""
    inputs, weight = inputs.clone().requires_grad_(), weight.clone().requires_grad_()
    output = technique_matmul(technique, inputs, weight)
    return output.detach(), *torch.autograd.grad(output, (inputs, weight), output_gradient)


def best_masks_by_brute_force(weight):
    every = np.array(list(product((0, 1), repeat=16))).reshape(-1, 4, 4)
    legal = every[(every.sum(1) == 2).all(1) & (every.sum(2) == 2).all(1)]
    mask = np.zeros(weight.shape, np.float32)
    for row, column in product(*(range(0, side, 4) for side in weight.shape)):
        tile = np.s_[row : row + 4, column : column + 4]
        mask[tile] = legal[(legal * weight.abs().numpy()[tile]).sum((1, 2)).argmax()]
    return torch.from_numpy(mask)


def test_sparse24_multiplies_by_the_best_transposable_mask_and_trains_every_weight():
    inputs, weight, gradient = operands()
    masked = weight * best_masks_by_brute_force(weight)
    products = three_products(example("sparse24")["Sparse24"](), inputs, weight, gradient)
    assert_close(products, (inputs @ masked.T, gradient @ masked, gradient.T @ inputs))


def test_sparse24_adds_its_decay_to_the_gradients_of_masked_weights_alone():
    module = example("sparse24")
    technique = module["Sparse24"]()
    sparse, dense = nn.Linear(32, 48, bias=False), nn.Linear(32, 48, bias=False)
    sparse.technique = technique
    weight = sparse.weight.detach().clone()
    for layer in (sparse, dense):
        layer.weight.grad = torch.zeros_like(weight)
    technique.optimizer(nn.Sequential(sparse, dense), make_run()).step()
    expected = module["MASKED_DECAY"] * weight * (1 - best_masks_by_brute_force(weight))
    assert_close(sparse.weight.grad, expected, atol=0, rtol=1e-6)
    assert not dense.weight.grad.any()


def test_ternary_is_an_integer_matmul_with_straight_through_gradients():
    inputs, weight, gradient = operands()
    weight_scale, token_scales = weight.abs().mean(), inputs.abs().amax(1, keepdim=True) / 127
    signs = weight.sign() * (weight.abs() > weight_scale / 2)
    codes = (inputs / token_scales).round()
    expected = (
        (codes.int() @ signs.int().T) * token_scales * weight_scale,
        gradient @ signs * weight_scale,
        gradient.T @ (codes * token_scales),
    )
    assert_close(
        three_products(example("ternary")["Ternary"](), inputs, weight, gradient), expected
    )


def waves_by_sign_changes():
    rows = sorted(hadamard(16).tolist(), key=lambda row: np.count_nonzero(np.diff(row)))
    return torch.tensor(rows) / 4


def rounded(matrix, largest):
    scale = matrix.abs().max() / largest
    scaled = (matrix / scale).numpy()
    noise = ((scaled.view(np.int32) & 0x7FF) / 2048).astype(np.float32)
    return torch.from_numpy(np.floor(scaled + noise).clip(-largest, largest)) * scale


def test_hadamard_rotates_and_rounds_both_backward_matmuls():
    # On eighths the rotation is exact in any order of summing, so the last bits agree too.
    inputs, weight, gradient = (matrix.mul(8).round() / 8 for matrix in operands())
    waves = waves_by_sign_changes()
    of_outputs = torch.block_diag(waves, waves, waves)
    of_tokens = torch.block_diag(waves[:8], waves[:8])[:, :24]
    expected = (
        inputs @ weight.T,
        rounded(gradient @ of_outputs.T, 7) @ rounded(of_outputs @ weight, 7),
        rounded(of_tokens @ gradient, 127).T @ rounded(of_tokens @ inputs, 127),
    )
    technique = example("hadamard")["Hadamard"]()
    assert_close(three_products(technique, inputs, weight, gradient), expected, atol=1e-4, rtol=0)


def test_hadamard_rounds_without_bias_and_saves_half_a_byte_a_value():
    module = example("hadamard")
    values = torch.rand(100_000, generator=torch.Generator().manual_seed(0)) * 0.3
    values[0] = 7.0  # so the scale is 1, and rounding to the nearest would give only zeros
    codes, scale = module["quantised"](values, bits=4)
    assert (codes * scale).mean().item() == pytest.approx(values.mean().item(), rel=0.03)

    inputs, weight, _ = operands(tokens=32)
    codes, *_ = module["Hadamard"]().saved_for_backward(inputs, weight)
    assert codes.nbytes == inputs.numel() / 2


@pytest.mark.parametrize(("width", "outputs"), [(32, 48), (48, 32)])
def test_low_rank_multiplies_by_the_weight_projected_on_its_sketch(width, outputs):
    inputs, weight, gradient = operands(inputs=width, outputs=outputs)
    wide = weight if outputs < width else weight.T
    sketched = wide @ torch.randn(48, 8, generator=torch.Generator().manual_seed(0))
    projector = sketched @ torch.linalg.pinv(sketched)

    def projected(matrix):
        return projector @ matrix if outputs < width else matrix @ projector

    assert torch.linalg.matrix_rank(projected(weight)) == 8
    expected = (
        inputs @ projected(weight).T,
        gradient @ projected(weight),
        projected(gradient.T @ inputs),
    )
    products = three_products(example("low_rank")["LowRank"](), inputs, weight, gradient)
    assert_close(products, expected, atol=1e-4, rtol=0)


def test_low_rank_is_exact_for_a_weight_of_its_rank():
    inputs, weight, _ = operands()
    weight = weight[:, :8] @ weight[:8] / 8
    output = example("low_rank")["LowRank"]().matmul(inputs, weight)
    assert_close(output, inputs @ weight.T, atol=1e-3, rtol=0)


class Traffic(TorchDispatchMode):
    """This counts the bytes that operators read and write, but for views and plain matmuls."""

    moved_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_free = operator.is_view or operator is torch.ops.aten._unsafe_view.default
        if not is_free and operator is not torch.ops.aten.mm.default:
            for tensor in filter(torch.is_tensor, tree_leaves((args, result))):
                self.moved_bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("name", ["hadamard", "sparse24", "ternary"])
@pytest.mark.parametrize("tokens", [16, 4096])
def test_an_example_s_cost_has_the_bytes_that_its_operators_move(name, tokens):
    width = 1024
    technique = example(name)[name.title()]()
    matrices = (matrix.bfloat16().to("meta") for matrix in operands(tokens, width, width))
    inputs, weight, gradient = matrices
    inputs.requires_grad_(), weight.requires_grad_()
    with Traffic() as traffic:
        torch.autograd.grad(technique_matmul(technique, inputs, weight), (inputs, weight), gradient)
    cost = technique.cost(None)
    of_weights = cost.moved_bytes_per_weight * width**2
    of_activations = cost.moved_bytes_per_activation * tokens * 2 * width
    assert of_weights + of_activations == pytest.approx(traffic.moved_bytes, rel=0.1)
