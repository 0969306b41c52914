"""The formats under 16 bits, as the rules and the prior see them. The trainer has their arithmetic."""

from typing import NamedTuple

from autotune.schema.recipe import Precision


class Format(NamedTuple):
    multiple: int  # a layer whose sides are not multiples of this stays 16-bit
    rate_share: float  # against a 16-bit matmul, each as a share of its own peak
    cast_bytes: (
        float  # of memory traffic, to find an element's scale and write it in both orientations
    )


# From the speed-ups that Transformer Engine and torchao publish. fp8 goes by its scaling.
FORMATS = {
    "tensorwise": Format(16, 0.92, 8),
    "rowwise": Format(16, 0.75, 14),
    "blockwise": Format(128, 0.82, 9),
    "mxfp8": Format(32, 0.92, 9),
    "mxfp4": Format(32, 0.87, 13),
    "nvfp4": Format(32, 0.87, 13),
}


def format_of(precision: str, scaling: str | None) -> Format | None:
    """None for 16 bits and more."""
    return FORMATS.get((scaling or "tensorwise") if precision == "fp8" else precision)


def bits_of(precision: str) -> int:
    return int(precision.partition("f")[2].removeprefix("p"))


def peak_key(precision: Precision) -> str:
    """Return the name of the cluster's setting that holds its peak rate in this precision."""
    return {32: "fp32_tflops", 16: "bf16_tflops", 8: "fp8_tflops", 4: "fp4_tflops"}[
        bits_of(precision)
    ]


def computing_format(precision: Precision) -> Precision:
    """Of activations and of the weights that compute. A low precision is for the matmuls' inputs alone."""
    return precision if precision in ("fp32", "fp16") else "bf16"
