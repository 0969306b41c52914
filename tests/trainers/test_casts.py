"""The formats' arithmetic equals that of ml_dtypes and torchao, bit for bit."""

from dataclasses import replace
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.prototype.moe_training.mxfp8_linear import mx_mm
from torchao.prototype.mx_formats import ScaleCalculationMode
from torchao.prototype.mx_formats.config import MXFP8Dim0CastKernelChoice, MXFP8Dim1CastKernelChoice
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)
from torchao.quantization.quantize_.common import KernelPreference

from autotune.schema.formats import format_of
from autotune.schema.recipe import FP8_SCALINGS, LOW_PRECISIONS, Recipe
from autotune.trainers.precision.casts import E2M1, E4M3, E5M2, counting_clips, restored, rounded
from autotune.trainers.precision.emulated import emulated_matmul
from autotune.trainers.precision.layers import quantised_linear
from autotune.trainers.precision.native import FNUZ, block_scales, mx_scales, native_matmul, packed
from autotune.trainers.precision.schemes import SCHEMES, hadamard


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(rows=128, columns=256):
    """Return a matrix with heavy tails, and rows of very different sizes."""
    heavy_tailed = torch.randn(rows, columns) * torch.randn(rows, columns).exp()
    row_scales = torch.randn(rows, 1).mul(3).exp()
    return (heavy_tailed * row_scales).bfloat16()


def same_bits(one, other):
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def layout_of(tensor):
    return tensor.dtype, tensor.shape, tensor.stride()


def error(got, exact):
    return ((got.float() - exact.float()).norm() / exact.float().norm()).item()


def three_matmuls(linear, x, weight, grad):
    """Return a linear function's output, and the gradients of its input and its weight."""
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    out = linear(x, weight)
    return [out, *torch.autograd.grad(out, [x, weight], grad)]


def ours(name, matmul=emulated_matmul):
    return partial(quantised_linear, partial(matmul, name))


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        (E4M3, ml_dtypes.float8_e4m3fn),
        (E5M2, ml_dtypes.float8_e5m2),
        (E2M1, ml_dtypes.float4_e2m1fn),
        (FNUZ[E4M3], ml_dtypes.float8_e4m3fnuz),
        (FNUZ[E5M2], ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_every_bf16_value_and_its_neighbours_round_as_in_ml_dtypes(element, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    x = torch.cat([every, every.nextafter(2 * every), every.nextafter(0 * every)])
    x = x[x.isfinite()]
    assert element.largest == ml_dtypes.finfo(dtype).max
    expected = x.clamp(-element.largest, element.largest).numpy().astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(rounded(x, element).numpy(), expected)


@pytest.mark.parametrize(("name", "kept", "clipped"), [("mxfp8", 512, 0), ("mxfp8-floor", 448, 1)])
def test_the_floor_rule_clips_500_and_rounding_up_does_not(name, kept, clipped):
    block = torch.tensor([[500.0, *[1.0] * 31]])
    with counting_clips() as tally:
        assert restored(block, SCHEMES[name].activation)[0, 0] == kept
    assert (tally.clipped, tally.values) == (clipped, 32)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8-floor", "mxfp4", "mxfp4-floor"])
def test_mx_casts_equal_torchaos(name):
    x, cast = matrix(), SCHEMES[name].activation
    mode = ScaleCalculationMode.FLOOR if "floor" in name else ScaleCalculationMode.RCEIL
    scales, codes = to_mx(x, cast.element.dtype, 32, mode, is_swizzled_scales=True)
    operand = packed(x, cast)
    assert same_bits(operand.codes_MK, codes)
    assert same_bits(mx_scales(operand), scales.flatten())
    expected = MXTensor.to_mx(x, cast.element.dtype, 32, mode).dequantize(torch.float32)
    assert torch.equal(restored(x, cast), expected)
    assert torch.equal(restored(x.T.contiguous().T, cast), expected)


def test_nvfp4s_cast_equals_torchaos():
    x, cast = matrix(), SCHEMES["nvfp4"].activation
    tensor_scale, operand = per_tensor_amax_to_scale(x.abs().max()), packed(x, cast)
    scales, codes = nvfp4_quantize(x, 16, tensor_scale)
    assert same_bits(operand.codes_MK, codes)
    assert torch.equal(operand.scales_RC, scales.float()) and operand.tensor_scale == tensor_scale
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale, is_swizzled_scales=True)
    assert same_bits(block_scales(operand, cast).tensors[0], theirs.scale.flatten())
    assert torch.equal(restored(x, cast), theirs.dequantize(torch.float32))


@pytest.mark.parametrize("role", ["activation", "weight", "gradient"])
@pytest.mark.parametrize("scaling", FP8_SCALINGS)
def test_fp8_casts_equal_torchaos(scaling, role):
    x, cast = matrix(256), getattr(SCHEMES[f"fp8-{scaling}"], role)
    rows, columns = cast.block[0] or len(x), cast.block[1] or x.shape[1]

    def blocks_as_rows(whole):
        blocks = whole.view(len(x) // rows, rows, -1, columns).transpose(1, 2)
        return blocks.reshape(-1, rows * columns)

    theirs = hp_tensor_to_float8_dynamic(
        blocks_as_rows(x),
        torch.float8_e5m2 if (scaling, role) == ("tensorwise", "gradient") else torch.float8_e4m3fn,
        LinearMMConfig(),
        scaling_granularity=ScalingGranularity.AXISWISE,
        axiswise_dim=-1,
        round_scales_to_power_of_2=scaling == "rowwise",
    )
    operand = packed(x, cast)
    assert same_bits(blocks_as_rows(operand.codes_MK), theirs._data)
    assert torch.equal(operand.scales_RC.flatten(), theirs._scale.reciprocal().flatten())
    assert torch.equal(
        blocks_as_rows(restored(x, cast)), theirs._data.float() * theirs._scale.reciprocal()
    )


@pytest.mark.parametrize("name", ["fp8-tensorwise", "fp8-rowwise", "mxfp8", "mxfp8-floor"])
def test_all_three_matmuls_equal_those_of_torchaos_layer(name):
    def theirs(x, weight):
        if name.startswith("fp8"):
            config = replace(
                Float8LinearConfig.from_recipe_name(name.removeprefix("fp8-")), emulate=True
            )
            layer = convert_to_float8_training(nn.Linear(64, 96, bias=False), config=config)
            return torch.func.functional_call(layer, {"weight": weight}, x)
        mode = ScaleCalculationMode.FLOOR if "floor" in name else ScaleCalculationMode.RCEIL
        kernels = (
            KernelPreference.EMULATED,
            MXFP8Dim0CastKernelChoice.TORCH,
            MXFP8Dim1CastKernelChoice.TORCH,
        )
        return mx_mm.apply(x, weight, *[E4M3.dtype] * 3, 32, *kernels, mode, False)

    operands = matrix(128, 64).float(), matrix(96, 64).float(), matrix(128, 96).float()
    exact = three_matmuls(nn.functional.linear, *operands)
    results = three_matmuls(ours(name), *operands)
    their_results = three_matmuls(theirs, *operands)
    for got, expected, unquantised in zip(results, their_results, exact, strict=True):
        assert error(got, expected) < 1e-6
        assert error(got, unquantised) > 1e-2


@pytest.mark.parametrize("name", SCHEMES)
def test_each_matmul_has_its_formats_error_whatever_the_number_of_tokens(name):
    operands = [torch.randn(*shape).bfloat16() for shape in ((37, 128), (256, 128), (37, 256))]
    exact = three_matmuls(nn.functional.linear, *(operand.float() for operand in operands))
    low, high = (0.1, 0.35) if "fp4" in name else (0.02, 0.08)
    for got, expected in zip(three_matmuls(ours(name), *operands), exact, strict=True):
        assert got.dtype == torch.bfloat16 and low < error(got, expected) < high


@pytest.mark.parametrize("name", ["fp8-tensorwise", "fp8-rowwise"])
def test_the_native_kernels_that_a_cpu_has_agree_with_emulation(name):
    operands = matrix(37, 64), matrix(96, 64), matrix(37, 96)
    emulated = three_matmuls(ours(name), *operands)
    native = three_matmuls(ours(name, native_matmul), *operands)
    for got, expected in zip(native, emulated, strict=True):
        assert error(got, expected) < 2**-8


def assert_the_three_matmuls_pass_torchs_checks(name, tokens, hidden):
    """On the meta device, torch checks the layouts, dtypes and sizes that it would on a GPU."""
    shapes = (tokens, hidden), (384, hidden), (tokens, 384)
    x, weight, grad = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    results = three_matmuls(ours(name, native_matmul), x, weight, grad)
    assert [(result.shape, result.dtype) for result in results] == [
        (like.shape, torch.bfloat16) for like in (grad, x, weight)
    ]


# An expert can get any number of tokens.
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 128), (200, 640), (1031, 2880)])
@pytest.mark.parametrize("name", [name for name in SCHEMES if "floor" not in name])
def test_torchs_own_checks_of_a_gpu_kernels_arguments_pass(name, tokens, hidden):
    assert_the_three_matmuls_pass_torchs_checks(name, tokens, hidden)


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 96), (200, 2880)])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4-floor"])
def test_torchs_own_checks_pass_on_rocm_whose_scales_are_not_swizzled(
    monkeypatch, name, tokens, hidden
):
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    assert_the_three_matmuls_pass_torchs_checks(name, tokens, hidden)


def test_rocms_padding_leaves_each_scale_beside_its_block(monkeypatch):
    def rocm_kernel(a_MK, b_KN, scales_a, scales_b, out_dtype):
        """Read the scales as ROCm does: row by row, one for every 32 values."""
        a, b = (
            codes.float() * scales.view(len(codes), -1).float().repeat_interleave(32, 1)
            for codes, scales in ((a_MK, scales_a), (b_KN.T, scales_b))
        )
        return (a @ b.T).to(out_dtype)

    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    monkeypatch.setattr(torch, "_scaled_mm", rocm_kernel)
    x, weight = matrix(200, 96), matrix(160, 96)
    native = native_matmul("mxfp8", x, weight, "output")
    assert error(native, emulated_matmul("mxfp8", x, weight, "output")) < 2**-8


@pytest.mark.parametrize(("name", "kernel"), [("mxfp8", "_scaled_mm"), ("mxfp4", "_scaled_mm_v2")])
def test_an_mx_kernel_is_called_as_torchao_calls_it(name, kernel):
    x, weight, dtype = matrix(96, 256), matrix(160, 256), SCHEMES[name].weight.element.dtype
    theirs = (
        MXTensor.to_mx(operand, dtype, 32, ScaleCalculationMode.RCEIL, KernelPreference.AUTO)
        for operand in (x, weight)
    )
    with mock.patch.object(
        torch, kernel, side_effect=lambda *_, **__: torch.zeros(96, 160).bfloat16()
    ) as called:
        native_matmul(name, x, weight, "output")
        torch.mm(next(theirs), next(theirs).t())
    got, expected = (
        [leaf for leaf in tree_leaves(tuple(call)) if leaf is not None]
        for call in called.call_args_list
    )
    for one, other in zip(got, expected, strict=True):
        if isinstance(one, torch.Tensor):
            assert layout_of(one) == layout_of(other)
            assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))
        else:
            assert one == other


@pytest.mark.heavy
@pytest.mark.parametrize("name", [name for name in SCHEMES if "floor" not in name])
def test_the_compiler_traces_the_native_path_whole(name):
    x, weight, grad = (
        torch.empty(*shape, dtype=torch.bfloat16, device="meta")
        for shape in ((200, 640), (384, 640), (200, 384))
    )
    torch.compiler.reset()
    compiled = torch.compile(ours(name, native_matmul), fullgraph=True, backend="aot_eager")
    results = three_matmuls(compiled, x, weight, grad)
    assert [result.shape for result in results] == [grad.shape, x.shape, weight.shape]


@pytest.mark.heavy
@pytest.mark.parametrize("product", ["output", "weight_gradient"])
@pytest.mark.parametrize("name", ["fp8-blockwise", "mxfp8", "mxfp4", "nvfp4"])
def test_the_compiler_hands_a_block_kernel_what_eager_code_does(name, product):
    """Inductor's own lowering would not. A CPU lacks the kernels, so a stand-in notes the calls."""
    calls = []

    def kernel(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        calls.append([layout_of(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves])
        return args[0].new_empty(256, 384, dtype=torch.bfloat16)

    def matmul(a, b):
        return native_matmul(name, a, b, product)

    torch.compiler.reset()
    with (
        mock.patch.object(torch, "_scaled_mm", kernel),
        mock.patch.object(torch, "_scaled_mm_v2", kernel),
    ):
        for run in (matmul, torch.compile(matmul, fullgraph=True)):
            run(matrix(256, 640), matrix(384, 640))
    assert len(calls) > 1 and calls[-1] == calls[0]


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_four_bit_gradients_are_right_on_average(name):
    cast = SCHEMES[name].gradient
    x = torch.rand(32, 32) * 12 - 6
    x[:, ::16] = 6
    mean = torch.stack([restored(x, cast) for _ in range(2000)]).mean(0)
    assert error(mean, x) < 0.01 < 0.05 < error(restored(x, replace(cast, stochastic=False)), x)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_the_hadamard_transform_cancels_and_saves_what_an_outlier_would_flush(name):
    mixing = hadamard(torch.device("cpu"))
    assert torch.equal(mixing @ mixing.T, torch.eye(16))
    assert mixing.abs().unique().tolist() == [0.25]
    scheme, a, b = SCHEMES[name], torch.randn(64, 128), torch.randn(32, 128)
    a[:, ::16] *= 30
    mixed_a, mixed_b = scheme.operands(a, b, "weight_gradient")
    assert error(mixed_a @ mixed_b.T, a @ b.T) < 1e-6
    flushed = [(restored(x, scheme.activation) == 0).float().mean() for x in (a, mixed_a)]
    assert flushed[1] < flushed[0] / 10
    assert torch.equal(scheme.operands(a, b, "output")[0], a)


@pytest.mark.parametrize("name", ["fp8-blockwise", "nvfp4"])
def test_square_blocks_give_backward_the_weights_that_forward_had(name):
    weight, cast = matrix(256), SCHEMES[name].weight
    assert torch.equal(restored(weight, cast), restored(weight.T, cast).T)


@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(name):
    x, weight = torch.zeros(32, 128), torch.ones(128, 128)
    assert not emulated_matmul(name, x, weight, "output").any()
    for value in (torch.nan, torch.inf):
        x[3, 5] = value
        assert not emulated_matmul(name, x, weight, "output")[3].isfinite().any()


def test_the_rules_and_the_trainer_know_the_same_formats():
    scalings = {
        "fp8": FP8_SCALINGS,
        "mxfp8": (None, "floor"),
        "mxfp4": (None, "floor"),
        "nvfp4": (None,),
    }
    multiples = {}
    for precision in LOW_PRECISIONS:
        for scaling in scalings[precision]:
            name = Recipe(precision=precision, scaling=scaling).format_name
            multiples[name] = format_of(precision, scaling).multiple
    assert multiples == {name: scheme.multiple for name, scheme in SCHEMES.items()}
