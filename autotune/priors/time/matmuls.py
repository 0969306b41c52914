"""A matrix's three matmuls in the recipe's format, with their casts and adapters."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.kernels import TILE, alignment, gemm_s, power_of_two_in
from autotune.priors.layouts import Layouts
from autotune.priors.rates import Rates
from autotune.priors.stages import NF4_BYTES
from autotune.priors.techniques import changed_shares, cost_of, technique_of
from autotune.priors.time.costs import PassCosts
from autotune.schema.adapters import HEAD_PATH
from autotune.schema.formats import Format, bits_of, computing_format, format_of
from autotune.schema.quantised import passed_over
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Scaling
from autotune.workload.kernels import Matmuls
from autotune.workload.matrices import fused
from autotune.workload.passes import Pass

NO_CAST = Format(multiple=1, rate_share=1.0, cast_bytes=0)
# Without `compile`, each step of torchao's casts is a kernel of its own. Together they move so many
# bytes for each element.
EAGER_CAST_BYTES = 82
EAGER_CAST_OPERATORS = 9
# Transformer Engine casts inside the norm or the activation function before the matmul.
FUSED_CAST_COST = 0.5
OPERATORS_PER_CAST = 3
# The traffic for one element, by the format's bits. It was measured on the built-in trainer.
EMULATED_CAST_BYTES = {8: 55, 4: 160}
# The mean size of a quantised matmul's elements, whose result is 16-bit.
QUANTISED_ELEMENT_BYTES = 1.3


class MatmulShape(NamedTuple):
    """`batch` products of `tokens` rows with one rank's part of a matrix."""

    tokens: Column
    inputs: Column
    outputs: Column
    batch: Column = 1
    is_grouped: bool = False
    changed_share: float = 0
    """The share of the outputs whose matrices a plug-in's technique changes."""


class MatmulCosts:
    """The costs of matmuls on one kind of device, in one pass over the stack."""

    def __init__(self, layouts: Layouts, rates: Rates, one_pass: Pass) -> None:
        self._layouts = layouts
        self._rates = rates
        self._trains_weights = one_pass.trains_weights
        self._technique = technique_of(layouts)
        self._adapted_paths = frozenset() if one_pass.is_reference else layouts.shard.adapted_paths
        recipes, formats = layouts.recipes, ("precision", "scaling")
        self._is_low = recipes.have("precision", *LOW_PRECISIONS)
        self._format = Format(*layouts.for_each_mix(formats, _format_of))
        self._is_emulated, in_fp32 = layouts.for_each_mix(formats, self._emulation)

        cluster = rates.cluster
        fp32_peak = rates.tf32_flops_per_s if layouts.problem.tf32 else rates.fp32_flops_per_s
        unquantised_peak = np.where(in_fp32, fp32_peak, rates.bf16_flops_per_s)
        self.unquantised_flops_per_s = cluster.sustained_share * unquantised_peak
        native_peak = recipes.map("precision", rates.peak_flops_per_s) * self._format.rate_share
        quantised_peak = np.where(self._is_emulated, rates.fp32_flops_per_s, native_peak)
        sustained = cluster.sustained_low_precision_share or cluster.sustained_share
        self._quantised_flops_per_s = sustained * quantised_peak

    def cost(self, kernel: Matmuls, *, quantised: bool) -> PassCosts:
        """Return the cost of a block's matmuls, in a layer that is quantised or not."""
        layouts = self._layouts
        paths = tuple(kernel.matrices) if kernel.paths is None else kernel.paths
        adapted_paths = self._adapted_paths.intersection(paths)
        total = PassCosts()
        for matrix, changed_share in zip(
            fused(kernel.matrices), changed_shares(self._technique, kernel), strict=True
        ):
            inputs, outputs = matrix.sides(kernel.tp)
            tokens = self._padded_tokens(kernel)
            shape = MatmulShape(tokens, inputs, outputs, changed_share=changed_share)
            if kernel.experts is not None:
                shape = shape._replace(batch=kernel.experts, is_grouped=True)
            total += self._products_with_casts(shape, paths, quantised)
            if changed_share:
                total += self._technique_traffic(shape)
            if layouts.problem.job.adapter == "qlora":
                total += self._unpacking(shape)
            if adapted_paths and kernel.experts is not None and layouts.shard.transformers_code:
                total += self._merged_adapters(shape)
            elif adapted_paths:
                total += self._adapters(shape) * (len(adapted_paths) / len(paths))
        return total

    def head_cost(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of the head's matmuls and of its adapter. It is never quantised."""
        products = self.products(shape)
        return products + self._adapters(shape) if HEAD_PATH in self._adapted_paths else products

    def products(self, shape: MatmulShape, *, quantised: bool = False) -> PassCosts:
        """Return the cost of the forward product and of those for the two gradients."""
        tokens, inputs, outputs, batch, is_grouped, changed_share = shape
        peak = self._quantised_flops_per_s if quantised else self.unquantised_flops_per_s
        if is_grouped:
            peak = peak * self._rates.cluster.grouped_share
        product_s = partial(
            gemm_s,
            self._rates,
            flops_per_s=peak * alignment(self._rates, inputs, outputs),
            element_bytes=QUANTISED_ELEMENT_BYTES if quantised else self._layouts.compute_bytes,
            batch=batch,
        )
        cost = cost_of(self._technique)
        forward, input_gradient, weight_gradient = (
            1 + changed_share * (share - 1)
            for share in (cost.forward_share, cost.input_gradient_share, cost.weight_gradient_share)
        )
        forward_s = forward * product_s(tokens, outputs, inputs)
        backward_s = input_gradient * product_s(tokens, inputs, outputs)
        if self._trains_weights:
            backward_s = backward_s + weight_gradient * product_s(inputs, outputs, tokens)
        return PassCosts(Tally(matmul=forward_s), Tally(matmul=backward_s))

    def _technique_traffic(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of a technique's casts and masks, with half of it in each pass."""
        cost, outputs = cost_of(self._technique), shape.changed_share * shape.outputs
        of_weights = shape.inputs * outputs * cost.moved_bytes_per_weight
        of_activations = shape.tokens * (shape.inputs + outputs) * cost.moved_bytes_per_activation
        moved_s = (of_weights + of_activations) / self._rates.memory_bytes_per_s
        half = Tally(memory_bound=moved_s / 2, operators=when(moved_s > 0, OPERATORS_PER_CAST))
        return PassCosts(half, half)

    def _padded_tokens(self, kernel: Matmuls) -> Column:
        """Return the rows that a GPU works on. Without rounding, an expert wastes half a tile."""
        if kernel.experts is None or not self._rates.asynchronous:
            return kernel.tokens
        return kernel.tokens + when(~self._layouts.shard.rounds_tokens, TILE / 2)

    def _products_with_casts(
        self, shape: MatmulShape, paths: tuple[str, ...], quantised: bool
    ) -> PassCosts:
        unquantised = self.products(shape)
        if not (quantised and np.any(self._is_low)):
            return unquantised
        share = when(self._is_low, self._quantised_share(shape, paths))
        in_low_precision = self.products(shape, quantised=True) + self._casts(shape)
        mixed: PassCosts = unquantised * (1 - share) + in_low_precision * share
        return mixed

    def _quantised_share(self, shape: MatmulShape, paths: tuple[str, ...]) -> Column:
        """Return the share of these matrices' weights that a low precision quantises."""
        layouts = self._layouts
        if not layouts.native_code:
            return np.where(
                power_of_two_in(shape.inputs, shape.outputs) >= self._format.multiple, 1, 0
            )
        matrices = layouts.problem.workload.stack.matrices
        quantised = sum(matrices[path].elements * self._is_quantised[path] for path in paths)
        return quantised / max(1, sum(matrices[path].elements for path in paths))

    @cached_property
    def _is_quantised(self) -> dict[str, Column]:
        """For each matrix, whether the built-in trainer quantises it under a low precision."""
        problem = self._layouts.problem
        paths = list(problem.workload.stack.matrices)

        def flags(tp: int, ep: int, precision: Precision, scaling: Scaling | None) -> list[bool]:
            kept = passed_over(problem, tp, ep, precision, scaling)
            return [path not in kept for path in paths]

        columns = self._layouts.for_each_mix(("tp", "ep", "precision", "scaling"), flags)
        return dict(zip(paths, columns, strict=True))

    def _emulation(self, precision: Precision, scaling: Scaling | None) -> tuple[bool, bool]:
        """Return whether the format is emulated, and whether unquantised matmuls run in fp32."""
        if not self._layouts.native_code:
            return False, precision == "fp32"
        emulates = self._layouts.problem.emulates_format
        in_fp32 = precision == "fp32" or emulates(computing_format(precision))
        return emulates(precision, scaling), in_fp32

    def _casts(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of casting the input and the weight, and the output's gradient."""
        layouts, rates = self._layouts, self._rates
        framework = layouts.problem.framework
        cast_bytes: Column = self._format.cast_bytes
        operators: Column = OPERATORS_PER_CAST
        weight_share = 0.5
        if framework.fused_elementwise:
            cast_bytes, operators = FUSED_CAST_COST * cast_bytes, FUSED_CAST_COST * operators
            weight_share = 0  # it casts a weight once a step, and keeps that copy
        elif framework.casts_weights:
            cast_bytes = np.where(layouts.compiled, cast_bytes, EAGER_CAST_BYTES)
            operators = np.where(layouts.compiled, operators, EAGER_CAST_OPERATORS)
        emulated_bytes = layouts.recipes.map(
            "precision", lambda precision: EMULATED_CAST_BYTES.get(bits_of(precision), 0)
        )
        cast_bytes = np.where(self._is_emulated, emulated_bytes, cast_bytes)
        element_s = shape.batch * cast_bytes / rates.memory_bytes_per_s
        latency_s = operators * rates.gemm_latency_s
        forward_elements = (shape.tokens + weight_share * shape.outputs) * shape.inputs
        backward_elements = shape.tokens * shape.outputs
        return PassCosts(
            Tally(
                quantisation=forward_elements * element_s + 2 * latency_s, operators=2 * operators
            ),
            Tally(quantisation=backward_elements * element_s + latency_s, operators=operators),
        )

    def _unpacking(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of turning 4-bit weights into 16-bit ones, which each pass does."""
        moved_bytes = shape.batch * shape.inputs * shape.outputs * (NF4_BYTES + 2)
        unpacking = Tally(memory_bound=moved_bytes / self._rates.memory_bytes_per_s)
        return PassCosts(unpacking, unpacking)

    def _adapters(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of an adapter, which is too thin to be anything but bound by memory."""
        shard = self._layouts.shard
        # It reads the input, and then writes, scales and adds the output.
        output_passes = np.where(shard.fused_elementwise, 2, 6)
        elements = shape.batch * shape.tokens * (shape.inputs + output_passes * shape.outputs)
        moved_bytes = elements * shard.compute_bytes
        # DoRA's norm reads the weights, and scales the output.
        dora_bytes = 2 * shape.inputs * shape.outputs + moved_bytes if shard.dora else 0
        bytes_per_s = self._rates.memory_bytes_per_s
        return PassCosts(
            Tally(memory_bound=(moved_bytes + dora_bytes) / bytes_per_s, operators=8),
            Tally(memory_bound=(2 * moved_bytes + dora_bytes) / bytes_per_s, operators=14),
        )

    def _merged_adapters(self, shape: MatmulShape) -> PassCosts:
        """Return the cost of PEFT's adapters on experts, which it adds to a copy of the weights.

        Backward then works out the whole copy's gradient, and reads it for each of the two factors.
        """
        size_bytes = shape.batch * shape.inputs * shape.outputs * self._layouts.compute_bytes
        merging = Tally(memory_bound=2 * size_bytes / self._rates.memory_bytes_per_s, operators=8)
        return PassCosts(merging, merging + self.products(shape).forward)


def _format_of(precision: Precision, scaling: Scaling | None) -> Format:
    return format_of(precision, scaling) or NO_CAST
