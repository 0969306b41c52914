"""Recipes as columns, with the quantities that both models derive from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

Column = NDArray[np.float64]
FP32_BYTES = 4


class Layouts:
    """Each attribute has one element a recipe. Counts are of one rank."""

    def __init__(self, problem: Problem, recipes: Sequence[Recipe]) -> None:
        model = problem.model
        self.tp: Column = np.array([recipe.tp for recipe in recipes], dtype=float)
        self.dp: Column = problem.cluster.devices / self.tp
        self.zero = np.array([recipe.zero for recipe in recipes])
        self.recompute = np.array([recipe.recompute for recipe in recipes])
        self.bf16 = np.array([recipe.precision == "bf16" for recipe in recipes])
        self.sequence_shards: Column = np.where([recipe.sequence_parallel for recipe in recipes], self.tp, 1.0)

        micro_batch = np.array([recipe.micro_batch for recipe in recipes], dtype=float)
        self.tokens: Column = micro_batch * problem.job.seq_len  # of one micro-batch
        self.micro_batches: Column = problem.job.global_batch / (micro_batch * self.dp)
        self.compute_bytes: Column = np.where(self.bf16, 2.0, FP32_BYTES)  # of one weight or activation
        # Only one fp32 device trains on the weights themselves. Everything else computes on FSDP's copy.
        self.copies_weights = self.bf16 | (self.zero >= 2) | (problem.cluster.devices > 1)

        self.parameters: Column = float(model.parameters) / self.tp
        self.layer_parameters: Column = float(model.layer_parameters) / self.tp
        self.table_parameters: Column = float(model.embedding_parameters) / self.tp

    def by_recompute(self, *, none: Column | float, selective: Column | float, full: Column | float) -> Column:
        return np.where(self.recompute == "none", none, np.where(self.recompute == "selective", selective, full))
