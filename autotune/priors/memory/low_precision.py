"""What Transformer Engine keeps in FP8 or FP4: its matmuls' inputs, and copies of their weights."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.layouts import Layouts
from autotune.priors.stages import Stage
from autotune.schema.recipe import LOW_PRECISIONS
from autotune.workload.blocks.experts import EXPERTS_PATH
from autotune.workload.matrices import weights_of
from autotune.workload.stack import Layer

# The size of one element, with its share of a block's scale.
ELEMENT_BYTES = {"fp8": 1.0, "mxfp8": 1 + 1 / 32, "mxfp4": 0.5 + 1 / 32, "nvfp4": 0.5 + 1 / 16}


def _quantises(layouts: Layouts) -> Column:
    """Return whether each recipe runs Transformer Engine's layers in a low precision."""
    if layouts.problem.framework.layer_library != "transformer_engine":
        return np.False_
    return layouts.recipes.have("precision", *LOW_PRECISIONS)


def _element_bytes(layouts: Layouts) -> Column:
    return layouts.recipes.map("precision", lambda precision: ELEMENT_BYTES.get(precision, 0.0))


def saved_input_bytes(layouts: Layouts) -> Column:
    """Return the size of one element of the input that a layer's matmul saves."""
    return np.where(_quantises(layouts), _element_bytes(layouts), layouts.compute_bytes)


def quantised_weights_bytes(stage: Stage) -> Column:
    """Return what a low precision adds to a stage's weights.

    The first micro-batch of a step quantises each matrix, and the copies stay for the others. With
    `fp8_param_gather` they take the place of the 16-bit weights, so the result may be negative.
    """
    layouts = stage.layouts
    # Weights that are gathered for each pass have no lasting copy.
    has_copies = _quantises(layouts) & (layouts.zero < 3)
    if not np.any(has_copies):
        return 0.0
    recipes = layouts.recipes
    # Backward needs a transposed copy, unless one scale serves the whole matrix and the device
    # multiplies FP8 in any layout. Those that do, from Blackwell on, also have MXFP8.
    has_one_scale = recipes.have("precision", "fp8") & recipes.have("scaling", None, "tensorwise")
    copies = np.where(has_one_scale & ("mxfp8" in stage.cluster.formats), 1, 2)
    replaced_bytes = when(recipes.have("fp8_param_gather", True), layouts.compute_bytes)
    elements = sum(
        (holding.layers - holding.bf16_layers) * _matrix_elements(layouts, holding.layer)
        for holding in stage.holdings
    )
    return when(has_copies, elements * (copies * _element_bytes(layouts) - replaced_bytes))


def _matrix_elements(layouts: Layouts, layer: Layer) -> Column:
    """Return a rank's share of a layer's matrices."""
    experts = weights_of(matrix for path, matrix in layer.matrices.items() if path == EXPERTS_PATH)
    dense = weights_of(layer.matrices.values()) - experts
    return dense / layouts.tp + experts / (layouts.ep * layouts.expert_tp)
