"""The fullest moments of the built-in trainer when its optimizer is on the host.

No gradient stays: each is reduced and sent away while the next is worked out. Streamed weights are there for two units.
"""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.stages import Stage


def offloaded_moments(
    layouts: Layouts, stage: Stage, activations: Activations, kept: Tally
) -> list[Tally]:
    """`kept` has the activations that are on the device at the head, and in the last layer's backward."""
    compute_bytes, grad_bytes, reduces = (
        layouts.compute_bytes,
        layouts.grad_bytes,
        layouts.peers > 1,
    )
    trains = layouts.problem.job.adapter == "none"
    streams = layouts.host_parameters | (layouts.zero == 3) & reduces
    layer_weights, table_weights = (
        streams * stage.layer_bytes,
        streams * compute_bytes * stage.table,
    )

    # Of one element. A gradient is widened to be reduced, a reduce-scatter makes a share of it, and gloo's a copy too.
    share = np.where(layouts.zero > 0, 1 / layouts.shards, 0)
    reducing = grad_bytes * (1 + share + (share > 0) * (layouts.problem.cluster.platform == "cpu"))
    widening = (grad_bytes != compute_bytes) * (grad_bytes + compute_bytes)
    arriving = trains * np.where(reduces, np.maximum(reducing, widening), compute_bytes)
    leaving = trains * np.where(reduces, grad_bytes * np.where(share > 0, share, 1), compute_bytes)
    table_grad = trains * compute_bytes * stage.table
    # Compiled code returns all of a layer's gradients at once.
    together: Column = trains * layouts.compiled * compute_bytes * (stage.layer - stage.matrix)
    of_matrices = np.maximum(arriving, trains * compute_bytes + leaving) * stage.matrix + together

    at_head = Tally(
        activations=kept["head"] + activations.of_final_norm, gathered=table_weights + layer_weights
    )
    return [
        Tally(
            buffers=FP32_BYTES * np.maximum(stage.table, stage.matrix)
        ),  # as the weights are drawn
        at_head + {"logits": activations.loss_bytes},
        at_head + {"logits": activations.logit_gradient_bytes, "buffers": table_grad},
        at_head + {"buffers": ~stage.tied * arriving * stage.table},
        Tally(
            activations=kept["layer"],
            gathered=2 * layer_weights,
            buffers=of_matrices + stage.tied * table_grad + activations.unpacked_bytes,
        ),
        # A tied table has a gradient from each end, and then their sum.
        Tally(buffers=np.maximum(table_grad * (1 + 2 * stage.tied), arriving * stage.table)),
    ]
