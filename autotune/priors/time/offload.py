"""What offloading weights and optimizer state to the host or the disk costs a step."""

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.optimizer_state import host_share
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.priors.time.optimizer import stepped_parameters
from autotune.workload.shard import FP32_BYTES

# What AdamW reads and writes for one parameter, in the host's memory and on the disk.
HOST_STEP_BYTES = 28
DISK_STEP_BYTES = 30


def host_link_s(stage: Stage) -> Column:
    """Return how long the device waits while gradients and new weights cross the host's link."""
    layouts = stage.layouts
    # A per-tensor offload sends gradients beside backward, and streams weights as they are needed.
    per_tensor_transfers = np.where(layouts.offloads("parameters"), 0, 1)
    transfers = np.where(layouts.offloads_per_tensor, per_tensor_transfers, 2)
    size_bytes = transfers * stepped_parameters(stage) * layouts.compute_bytes
    transfer_s = size_bytes / achieved_rates(stage.cluster).host_bytes_per_s
    # An optimizer on the device sends its new weights to where they are streamed from.
    write_back_s = stepped_parameters(stage) * layouts.compute_bytes / _weights_bytes_per_s(stage)
    return np.where(
        layouts.offloads("optimizer"),
        host_share(layouts) * transfer_s,
        when(layouts.offloads("parameters"), write_back_s),
    )


def _weights_bytes_per_s(stage: Stage) -> Column:
    """Return the rate at which streamed weights move, between the device and the host or disk."""
    rates = achieved_rates(stage.cluster)
    disk_bytes_per_s = np.where(stage.layouts.offloads("disk"), rates.disk_bytes_per_s, np.inf)
    return np.minimum(rates.host_bytes_per_s, disk_bytes_per_s)


def host_step_s(stage: Stage) -> Column:
    """Return the time of the optimizer's step on the host, whose memory a node's ranks share."""
    layouts, rates = stage.layouts, achieved_rates(stage.cluster)
    # A per-tensor offload also reads the gradient for its norm, and casts the new weights.
    norm_and_cast_bytes = layouts.grad_bytes + FP32_BYTES + layouts.compute_bytes
    host_bytes = HOST_STEP_BYTES + when(layouts.offloads_per_tensor, norm_and_cast_bytes)
    host_s = host_bytes * stage.cluster.devices_on_a_node / rates.host_step_bytes_per_s
    disk_bytes = DISK_STEP_BYTES - when(layouts.steps_in_backward, layouts.grad_bytes)
    disk_s = when(layouts.offloads("disk"), disk_bytes / rates.disk_bytes_per_s)
    step_s = stepped_parameters(stage) * np.maximum(host_s, disk_s)
    return host_share(layouts) * step_s


def streaming_s(stage: Stage, gathers: Column) -> Column:
    """Return the transfers that run beside the compute, given how often weights are fetched."""
    layouts = stage.layouts
    weights_bytes = stage.parameters.sharded(layouts) * stage.bytes_per_weight
    weights_s = gathers * weights_bytes / _weights_bytes_per_s(stage)
    gradients_s = layouts.micro_batches * stepped_parameters(stage) * _one_gradient_s(stage)
    return when(layouts.offloads("parameters"), weights_s) + when(
        layouts.offloads_per_tensor, gradients_s
    )


def _one_gradient_s(stage: Stage) -> Column:
    """Return the time to send one element of a gradient to the host, or to add it up there."""
    layouts, rates = stage.layouts, achieved_rates(stage.cluster)
    sent_bytes = np.where(layouts.peers > 1, layouts.grad_bytes, layouts.compute_bytes)
    # The host reads the new gradient, and reads and writes the sum.
    added_bytes = 3 * layouts.grad_bytes * stage.cluster.devices_on_a_node
    writing_s = when(layouts.offloads("disk"), layouts.grad_bytes / rates.disk_bytes_per_s)
    adding_s = np.maximum(added_bytes / rates.host_step_bytes_per_s, writing_s)
    sending_s = sent_bytes / rates.host_bytes_per_s
    return np.maximum(sending_s, when(~layouts.steps_in_backward, adding_s))
