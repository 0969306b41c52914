"""A linear layer's three matmuls, in the recipe's format, with the casts that a low precision adds."""

from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.kernels import alignment, gemm_s, power_of_two_in
from autotune.priors.layouts import Layouts
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import NF4_BYTES
from autotune.schema.model import Linear
from autotune.schema.recipe import LOW_PRECISIONS


class Format(NamedTuple):
    multiple: int  # a layer whose sides are not multiples of this stays 16-bit
    rate_share: float  # against a 16-bit matmul, each as a share of its own peak
    cast_bytes: float  # of memory traffic, to find an element's scale and write it in both orientations


# From the speed-ups that Transformer Engine and torchao publish. fp8 goes by its scaling.
FORMATS = {
    "tensorwise": Format(16, 0.92, 8),
    "rowwise": Format(16, 0.75, 14),
    "blockwise": Format(128, 0.82, 9),
    "mxfp8": Format(32, 0.92, 9),
    "mxfp4": Format(32, 0.87, 13),
    "nvfp4": Format(32, 0.87, 13),
}
NO_CAST = Format(1, 1.0, 0)
EAGER_CAST_COST = 3  # torchao's without `compile`: each step of a cast is a kernel of its own
FUSED_CAST_COST = 0.5  # Transformer Engine's, inside the norm or the activation before the matmul
OPERATORS_PER_CAST = 3


class Passes(NamedTuple):
    """Seconds by category, and the count of operators."""

    forward: Tally
    backward: Tally

    def plus(self, other: "Passes", times: Column = 1) -> "Passes":
        return Passes(self.forward + other.forward * times, self.backward + other.backward * times)


NOTHING = Passes(Tally(), Tally())


class Linears:
    def __init__(self, layouts: Layouts) -> None:
        recipes = layouts.recipes
        self._layouts, self._adapter = layouts, layouts.problem.job.adapter
        self._rates = rates = achieved_rates(layouts.problem.cluster)
        sustained = layouts.problem.cluster.sustained_share
        wide = np.where(recipes.have("precision", "fp32"), rates.fp32_flops_per_s, rates.bf16_flops_per_s)
        self.wide_flops_per_s = sustained * wide  # for what is not quantised
        self._flops_per_s = sustained * recipes.map("precision", rates.peak_flops_per_s)
        self._low = recipes.have("precision", *LOW_PRECISIONS)
        self._multiple, self._rate_share, self._cast_bytes = map(self._format_column, Format._fields)

    def _format_column(self, name: str) -> Column:
        recipes = self._layouts.recipes
        of_fp8 = recipes.map("scaling", lambda scaling: getattr(FORMATS[scaling or "tensorwise"], name))
        of_others = recipes.map("precision", lambda precision: getattr(FORMATS.get(precision, NO_CAST), name))
        return np.where(recipes.have("precision", "fp8"), of_fp8, of_others)

    def passes(
        self, linears: list[Linear], tokens: Column, tp: Column, *, experts: Column = 1, adapted: bool = True
    ) -> Passes:
        """With `experts`, each is a grouped matmul over so many matrices, with `tokens` for every one."""
        total = NOTHING
        for linear in linears:
            inputs = linear.inputs / (tp if linear.split == "inputs" else 1)
            outputs = linear.outputs / (tp if linear.split == "outputs" else 1)
            low = self._low & (power_of_two_in(inputs, outputs) >= self._multiple)
            total = total.plus(self._matmuls(tokens, inputs, outputs, experts, low))
            if np.any(low):
                total = total.plus(self._casts(tokens, inputs, outputs, experts), low)
            if self._adapter == "qlora":  # each pass unpacks the weights
                unpack = Tally(
                    memory_bound=experts * inputs * outputs * (NF4_BYTES + 2) / self._rates.memory_bytes_per_s
                )
                total = total.plus(Passes(unpack, unpack))
            if self._adapter != "none" and adapted:
                total = total.plus(self._adapters(tokens, inputs, outputs))
        return total

    def head_passes(self) -> Passes:
        """The head stays 16-bit in every format."""
        layouts = self._layouts
        return self._matmuls(layouts.tokens, layouts.problem.model.hidden, layouts.vocab, 1, np.False_)

    def _matmuls(self, tokens: Column, inputs: Column, outputs: Column, batch: Column, low: Column) -> Passes:
        flops_per_s = np.where(low, self._flops_per_s * self._rate_share, self.wide_flops_per_s)
        flops_per_s = flops_per_s * alignment(self._rates, inputs, outputs)
        element_bytes = np.where(low, 1.3, self._layouts.compute_bytes)  # the result is 16-bit

        def seconds(m: Column, n: Column, k: Column) -> Column:
            return gemm_s(self._rates, m, n, k, flops_per_s=flops_per_s, element_bytes=element_bytes, batch=batch)

        weight_gradient_s = seconds(inputs, outputs, tokens) if self._adapter == "none" else 0.0
        return Passes(
            Tally(matmul=seconds(tokens, outputs, inputs)),
            Tally(matmul=seconds(tokens, inputs, outputs) + weight_gradient_s),
        )

    def _casts(self, tokens: Column, inputs: Column, outputs: Column, batch: Column) -> Passes:
        """Forward casts the input and the weight, and backward the output's gradient."""
        framework = self._layouts.problem.framework
        eager = framework.casts_weights & ~self._layouts.compiled
        cost = FUSED_CAST_COST if framework.fused_elementwise else np.where(eager, EAGER_CAST_COST, 1)
        element_s = batch * cost * self._cast_bytes / self._rates.memory_bytes_per_s
        operators = OPERATORS_PER_CAST * cost
        fixed_s = operators * self._rates.gemm_latency_s
        return Passes(
            Tally(quantisation=(tokens + outputs / 2) * inputs * element_s + 2 * fixed_s, operators=2 * operators),
            Tally(quantisation=tokens * outputs * element_s + fixed_s, operators=operators),
        )

    def _adapters(self, tokens: Column, inputs: Column, outputs: Column) -> Passes:
        """Adapters are too thin to be anything but memory-bound: read the input; write, scale and add the output."""
        layouts = self._layouts
        moved_bytes = tokens * (inputs + np.where(layouts.fused, 2, 6) * outputs) * layouts.compute_bytes
        # DoRA's norm reads the weights, and scales the output.
        extra_bytes = (self._adapter == "dora") * (2 * inputs * outputs + moved_bytes)
        bytes_per_s = self._rates.memory_bytes_per_s
        return Passes(
            Tally(memory_bound=(moved_bytes + extra_bytes) / bytes_per_s, operators=8),
            Tally(memory_bound=(2 * moved_bytes + extra_bytes) / bytes_per_s, operators=14),
        )
