"""A linear layer's three matmuls, in the recipe's format, with the casts that a low precision adds."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.kernels import alignment, gemm_s, power_of_two_in
from autotune.priors.layouts import Layouts
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import NF4_BYTES
from autotune.schema.adapters import adapted
from autotune.schema.formats import FORMATS, Format, bits_of, computing_format, format_of
from autotune.schema.model import Linear, weights_of
from autotune.schema.quantised import matrices, passed_over
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Scaling

__all__ = ["FORMATS", "NOTHING", "Format", "Linears", "Passes"]

NO_CAST = Format(1, 1.0, 0)
EAGER_CAST_COST = 3  # torchao's without `compile`: each step of a cast is a kernel of its own
FUSED_CAST_COST = 0.5  # Transformer Engine's, inside the norm or the activation before the matmul
OPERATORS_PER_CAST = 3
EMULATED_CAST_BYTES = {
    8: 55,
    4: 160,
}  # by the format's bits, from the built-in trainer's steps on a CPU

Part = Literal["attention", "mlp", "mlp.shared", "experts", "router"]


class Passes(NamedTuple):
    """Seconds by category, and the count of operators."""

    forward: Tally
    backward: Tally

    def plus(self, other: "Passes", times: Column = 1) -> "Passes":
        return Passes(self.forward + other.forward * times, self.backward + other.backward * times)


NOTHING = Passes(Tally(), Tally())


def _format(precision: Precision, scaling: Scaling | None) -> Format:
    return format_of(precision, scaling) or NO_CAST


class Linears:
    def __init__(self, layouts: Layouts) -> None:
        recipes = layouts.recipes
        self._layouts, self._adapter = layouts, layouts.problem.job.adapter
        self._rates = rates = achieved_rates(layouts.problem.cluster)
        sustained = layouts.problem.cluster.sustained_share
        self._low = recipes.have("precision", *LOW_PRECISIONS)
        self._multiple, self._rate_share, self._cast_bytes = self._for_each_mix(
            ("precision", "scaling"), _format
        )
        self._emulated, in_fp32 = self._for_each_mix(("precision", "scaling"), self._emulation)
        # For what is not quantised.
        self.wide_flops_per_s = sustained * np.where(
            in_fp32, rates.fp32_flops_per_s, rates.bf16_flops_per_s
        )
        native_flops_per_s = recipes.map("precision", rates.peak_flops_per_s) * self._rate_share
        self._low_flops_per_s = sustained * np.where(
            self._emulated, rates.fp32_flops_per_s, native_flops_per_s
        )
        self._low_layers = 1 - recipes.number("bf16_last_layers") / layouts.problem.model.layers
        self._trainers_shares = {}
        if layouts.built_in and np.any(self._low):
            shares = self._for_each_mix(
                ("tp", "ep", "precision", "scaling"), self._quantised_shares
            )
            self._trainers_shares = dict(zip(get_args(Part), shares, strict=True))

    def _for_each_mix(
        self, fields: Sequence[str], figures: Callable[..., Sequence[float]]
    ) -> Column:
        """One column for each of the figures."""
        recipes = self._layouts.recipes
        rows, mixes = recipes.distinct(fields)
        table = np.array([figures(**recipes.row(row, fields)) for row in rows])
        return table[0] if len(table) == 1 else table[mixes].T

    def _emulation(self, precision: Precision, scaling: Scaling | None) -> tuple[bool, bool]:
        """Whether the format is emulated, and whether even the matmuls that are not quantised run in fp32."""
        emulates, built_in = self._layouts.problem.emulates_format, self._layouts.built_in
        widened = built_in and emulates(computing_format(precision))
        return built_in and emulates(precision, scaling), widened or precision == "fp32"

    def _quantised_shares(
        self, tp: int, ep: int, precision: Precision, scaling: Scaling | None
    ) -> list[float]:
        """Of each part's weights, in the built-in trainer."""
        problem = self._layouts.problem
        kept, shares = passed_over(problem, tp, ep, precision, scaling), []
        for part in get_args(Part):
            own = {
                name: each
                for name, each in matrices(problem.model).items()
                if name.rsplit(".", 1)[0] == part
            }
            quantised = weights_of(each for name, each in own.items() if name not in kept)
            shares.append(quantised / max(1, weights_of(own.values())))
        return shares

    def passes(
        self,
        linears: list[Linear],
        tokens: Column,
        tp: Column,
        *,
        experts: Column = 1,
        adapted: bool = True,
        part: Part = "attention",
    ) -> Passes:
        """With `experts`, each is a grouped matmul over so many matrices, with `tokens` for every one."""
        total = NOTHING
        for linear in linears:
            inputs = linear.inputs / (tp if linear.split == "inputs" else 1)
            outputs = linear.outputs / (tp if linear.split == "outputs" else 1)
            low: Column = 0  # the share of it that is quantised, over all layers
            if np.any(self._low):
                aligned = power_of_two_in(inputs, outputs) >= self._multiple
                low = self._low * self._low_layers * self._trainers_shares.get(part, aligned)
                total = total.plus(self._matmuls(tokens, inputs, outputs, experts, low=True), low)
            total = total.plus(self._matmuls(tokens, inputs, outputs, experts, low=False), 1 - low)
            if np.any(low):
                total = total.plus(self._casts(tokens, inputs, outputs, experts), low)
            if self._adapter == "qlora":  # each pass unpacks the weights
                unpack = Tally(
                    memory_bound=experts
                    * inputs
                    * outputs
                    * (NF4_BYTES + 2)
                    / self._rates.memory_bytes_per_s
                )
                total = total.plus(Passes(unpack, unpack))
            if self._adapter != "none" and adapted:
                total = total.plus(
                    self._adapters(tokens, inputs, outputs), self._adapted_share(part)
                )
        return total

    def _adapted_share(self, part: Part) -> float:
        """Of a part's matrices, those that `job.lora_targets` names."""
        model, job = self._layouts.problem.model, self._layouts.problem.job
        paths = [path for path in matrices(model) if path.startswith(part)]
        return sum(path in adapted(model, job) for path in paths) / max(1, len(paths))

    def head_passes(self) -> Passes:
        """The head stays 16-bit in every format."""
        layouts = self._layouts
        return self._matmuls(
            layouts.tokens, layouts.problem.model.hidden, layouts.vocab, 1, low=False
        )

    def _matmuls(
        self, tokens: Column, inputs: Column, outputs: Column, batch: Column, *, low: bool
    ) -> Passes:
        flops_per_s = (self._low_flops_per_s if low else self.wide_flops_per_s) * alignment(
            self._rates, inputs, outputs
        )
        element_bytes = 1.3 if low else self._layouts.compute_bytes  # the result is 16-bit

        def seconds(m: Column, n: Column, k: Column) -> Column:
            return gemm_s(
                self._rates,
                m,
                n,
                k,
                flops_per_s=flops_per_s,
                element_bytes=element_bytes,
                batch=batch,
            )

        weight_gradient_s = seconds(inputs, outputs, tokens) if self._adapter == "none" else 0.0
        return Passes(
            Tally(matmul=seconds(tokens, outputs, inputs)),
            Tally(matmul=seconds(tokens, inputs, outputs) + weight_gradient_s),
        )

    def _casts(self, tokens: Column, inputs: Column, outputs: Column, batch: Column) -> Passes:
        """Forward casts the input and the weight, and backward the output's gradient."""
        framework = self._layouts.problem.framework
        eager = framework.casts_weights & ~self._layouts.compiled
        cost = (
            FUSED_CAST_COST if framework.fused_elementwise else np.where(eager, EAGER_CAST_COST, 1)
        )
        cast_bytes = cost * self._cast_bytes
        if np.any(self._emulated):
            emulating = self._layouts.recipes.map(
                "precision", lambda name: EMULATED_CAST_BYTES.get(bits_of(name), 0)
            )
            cast_bytes = np.where(self._emulated, emulating, cast_bytes)
        element_s = batch * cast_bytes / self._rates.memory_bytes_per_s
        operators = OPERATORS_PER_CAST * cost
        fixed_s = operators * self._rates.gemm_latency_s
        return Passes(
            Tally(
                quantisation=(tokens + outputs / 2) * inputs * element_s + 2 * fixed_s,
                operators=2 * operators,
            ),
            Tally(quantisation=tokens * outputs * element_s + fixed_s, operators=operators),
        )

    def _adapters(self, tokens: Column, inputs: Column, outputs: Column) -> Passes:
        """Adapters are too thin to be anything but memory-bound: read the input; write, scale and add the output."""
        layouts = self._layouts
        moved_bytes = (
            tokens * (inputs + np.where(layouts.fused, 2, 6) * outputs) * layouts.compute_bytes
        )
        # DoRA's norm reads the weights, and scales the output.
        extra_bytes = (self._adapter == "dora") * (2 * inputs * outputs + moved_bytes)
        bytes_per_s = self._rates.memory_bytes_per_s
        return Passes(
            Tally(memory_bound=(moved_bytes + extra_bytes) / bytes_per_s, operators=8),
            Tally(memory_bound=(2 * moved_bytes + extra_bytes) / bytes_per_s, operators=14),
        )
