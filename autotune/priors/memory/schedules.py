"""The fullest moments of a stage under torch's pipeline schedules, which the built-in trainer uses.

They reduce no gradient until a chunk's last backward is over, and they hold on to what passes between the stages.
"""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.pipeline import GATHERED_CHUNKS
from autotune.priors.stages import Stage


def pipeline_moments(
    layouts: Layouts, stage: Stage, activations: Activations, gradients: Column
) -> list[Tally]:
    count, compute_bytes = layouts.micro_batches, layouts.compute_bytes
    gpipe = layouts.recipes.have("pp_schedule", "gpipe")
    gathered_share = np.minimum(1, GATHERED_CHUNKS / layouts.vpp)
    gathered = (
        layouts.copies_every_weight * gathered_share * stage.weight_bytes * stage.parameters.whole
    )

    # Every micro-batch has buffers of its own to receive into. Only 1F1B lets go of what it sent before the step ends.
    hops = 2 * layouts.vpp - stage.first - stage.last
    received = count * hops * activations.between_stages
    keeps_sent = gpipe | layouts.zero_bubble | (layouts.vpp > 1)
    awaiting = stage.in_flight * (layouts.vpp - stage.last) * activations.between_stages
    sent = np.where(keeps_sent & ~gpipe, np.maximum(awaiting, received - awaiting), awaiting)

    # Zero-bubble holds a micro-batch, with the gradient of each matmul's output, until its weights' turn comes.
    put_off = (
        layouts.zero_bubble
        * np.minimum(count, stage.index + 1)
        * ~(stage.first & (layouts.vpp == 1))
    )
    one_pass, for_weights = (
        activations.kept_bytes(stage),
        activations.output_gradient_bytes(stage) / layouts.vpp,
    )
    # What waits in the head is the log-probabilities, or under zero-bubble the logits' gradient.
    heads = stage.last * np.where(gpipe, count, np.maximum(1, put_off))
    head = activations.of_final_norm + ~layouts.fused_loss * activations.logits * np.where(
        gpipe, FP32_BYTES, compute_bytes
    )

    def backward(gone: Column, gradients: Column) -> list[Tally]:
        """At the loss, at the head and in a layer, once so many micro-batches have left."""
        held = Tally(
            gradients=gradients,
            activations=np.maximum(0, put_off - 1) * for_weights - gone * one_pass,
            logits=np.maximum(0, heads - 1 - gone) * head,
            gathered=gathered,
            buffers=received + sent,
        )
        at_head = held + {
            "activations": stage.in_flight_at_head * one_pass
            + stage.last * activations.of_final_norm
        }
        in_layer = Tally(
            activations=stage.in_flight * one_pass
            + activations.in_first_backward
            + (put_off > 0) * for_weights,
            logits=stage.last * layouts.zero_bubble * (layouts.vpp == 1) * head,
            buffers=new_gradients,
        )
        of_head = (
            Tally(logits=activations.logit_gradient_bytes, buffers=stage.table * compute_bytes)
            * stage.last
        )
        return [
            at_head + {"logits": stage.last * activations.loss_bytes},
            at_head + of_head,
            held + in_layer,
        ]

    # A 16-bit gradient waits for the rest of its layer to be added up.
    new_gradients = (compute_bytes < FP32_BYTES) * compute_bytes * stage.layer
    # If all the forwards come first, the gradients arrive only as the activations go.
    refills = count > stage.in_flight
    moments = backward(0, gradients * refills) + backward(
        ~refills * np.minimum(1, stage.in_flight), gradients
    )

    at_end = Tally(gradients=gradients, gathered=gathered, buffers=received * (1 + keeps_sent))
    table = stage.table * (stage.first | stage.last)
    embedding = stage.first * compute_bytes * stage.table * (layouts.tp + (layouts.tp > 1))
    moments.append(
        at_end
        + {"activations": np.maximum(0, stage.in_flight - 1) * one_pass, "buffers": embedding}
    )
    # A unit's gradients are copied to be reduced, as its gathered weights go.
    unit = np.maximum(stage.layer, table * stage.first)
    moments.append(at_end + {"buffers": layouts.copies * unit * (2 * FP32_BYTES - compute_bytes)})
    return moments
