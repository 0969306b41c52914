"""The formats under 16 bits, as the rules and the prior see them."""

from typing import NamedTuple

from autotune.schema.recipe import Precision

PEAK_KEYS_BY_BITS = {32: "fp32_tflops", 16: "bf16_tflops", 8: "fp8_tflops", 4: "fp4_tflops"}


class Format(NamedTuple):
    """What a low-precision format asks of a matmul, and what it costs."""

    multiple: int
    """A matrix whose sides are not multiples of this stays 16-bit."""
    rate_share: float
    """Its share of its own peak, over the share that a 16-bit matmul reaches of the 16-bit peak."""
    cast_bytes: float
    """The memory traffic to find an element's scale, and to write it in both orientations."""


# These follow from the speed-ups that Transformer Engine and torchao publish.
# FP8 is listed by its scaling.
FORMATS = {
    "tensorwise": Format(multiple=16, rate_share=0.92, cast_bytes=8),
    "rowwise": Format(multiple=16, rate_share=0.75, cast_bytes=14),
    "blockwise": Format(multiple=128, rate_share=0.82, cast_bytes=9),
    "mxfp8": Format(multiple=32, rate_share=0.92, cast_bytes=9),
    "mxfp4": Format(multiple=32, rate_share=0.87, cast_bytes=13),
    "nvfp4": Format(multiple=32, rate_share=0.87, cast_bytes=13),
}


def format_of(precision: str, scaling: str | None) -> Format | None:
    """Return the format of a low precision, or None for 16 bits and more."""
    if precision == "fp8":
        return FORMATS.get(scaling or "tensorwise")
    return FORMATS.get(precision)


def bits_of(precision: str) -> int:
    """Return the number at the end of a precision's name."""
    return int(precision.partition("f")[2].removeprefix("p"))


def peak_key(precision: Precision) -> str:
    """Return the name of the cluster's setting that holds its peak rate in this precision."""
    return PEAK_KEYS_BY_BITS[bits_of(precision)]


def computing_format(precision: Precision) -> Precision:
    """Return the format of activations and weights. A low precision is only for matmuls' inputs."""
    return precision if precision in ("fp32", "fp16") else "bf16"
