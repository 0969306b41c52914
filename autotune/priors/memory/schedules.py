"""The fullest moments of a stage under torch's pipeline schedules, which the built-in trainer uses.

They reduce no gradient until a chunk's last backward is over, and they hold on to what passes between the stages.
"""

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.pipeline import GATHERED_CHUNKS
from autotune.priors.stages import Stage


def pipeline_moments(layouts: Layouts, stage: Stage, activations: Activations, gradients: Column) -> list[Tally]:
    count, compute_bytes = layouts.micro_batches, layouts.compute_bytes
    gpipe = layouts.recipes.have("pp_schedule", "gpipe")
    gathered_share = np.minimum(1, GATHERED_CHUNKS / layouts.vpp)
    gathered = layouts.copies_every_weight * gathered_share * stage.weight_bytes * stage.parameters.whole

    # Every micro-batch has buffers of its own to receive into. Only 1F1B lets go of what it sent before the step ends.
    hops = 2 * layouts.vpp - stage.first - stage.last
    received = count * hops * activations.between_stages
    keeps_sent = gpipe | layouts.zero_bubble | (layouts.vpp > 1)
    awaiting = stage.in_flight * (layouts.vpp - stage.last) * activations.between_stages
    sent = np.where(keeps_sent & ~gpipe, np.maximum(awaiting, received - awaiting), awaiting)

    # Zero-bubble holds a micro-batch, with the gradient of each matmul's output, until its weights' turn comes.
    put_off = layouts.zero_bubble * np.minimum(count, stage.index + 1) * ~(stage.first & (layouts.vpp == 1))
    heads_held = stage.last * np.where(gpipe, count, np.maximum(1, np.minimum(put_off, layouts.pp)))
    head = activations.of_final_norm + FP32_BYTES * activations.logits
    one_pass = activations.kept_bytes(stage)
    for_weights = put_off * activations.output_gradient_bytes(stage) / layouts.vpp
    logit_gradient = stage.last * compute_bytes * activations.logits

    def backward(begun: Column, gradients: Column) -> list[Tally]:
        """At the loss and in a layer, once so many micro-batches have left."""
        others = np.maximum(0, heads_held - 1 - begun)
        held = Tally(
            gradients=gradients,
            activations=(stage.in_flight - begun) * one_pass + for_weights + others * head,
            gathered=gathered,
            buffers=received + sent,
            logits=layouts.zero_bubble * others * logit_gradient,
        )
        at_head = held + {"activations": stage.last * activations.of_final_norm}
        in_layer = {"activations": activations.in_backward, "buffers": new_gradients}
        kept_of_head = layouts.zero_bubble * stage.last * (head + logit_gradient)
        return [
            at_head + {"logits": stage.last * activations.loss_bytes},
            at_head + {"logits": logit_gradient, "buffers": stage.last * compute_bytes * stage.table},
            held + in_layer + {"logits": kept_of_head},
        ]

    # A 16-bit gradient waits for the rest of its layer to be added up.
    new_gradients = (compute_bytes < FP32_BYTES) * compute_bytes * stage.layer
    # If all the forwards come first, the gradients arrive only as the activations go.
    refills = count > stage.in_flight
    moments = backward(0, gradients * refills) + backward(~refills * np.minimum(1, stage.in_flight), gradients)

    at_end = Tally(gradients=gradients, gathered=gathered, buffers=received * (1 + keeps_sent))
    table = stage.table * (stage.first | stage.last)
    embedding = stage.first * compute_bytes * stage.table * (layouts.tp + (layouts.tp > 1))
    moments.append(at_end + {"activations": np.maximum(0, stage.in_flight - 1) * one_pass, "buffers": embedding})
    # A unit's gradients are copied to be reduced, as its gathered weights go.
    unit = np.maximum(stage.layer, table * stage.first)
    moments.append(at_end + {"buffers": layouts.copies * unit * (2 * FP32_BYTES - compute_bytes)})
    return moments
