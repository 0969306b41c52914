"""What a plug-in's own optimizer changes in a step's work on the weights."""

from autotune.priors.columns import Tally
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.priors.time.optimizer import stepped_parameters


def with_technique(stage: Stage, plain: Tally) -> Tally:
    """Return the seconds of each kind of work on the weights, given those of plain training."""
    cost, rates, work = stage.cost, achieved_rates(stage.cluster), Tally(plain)
    if cost.optimizer_moved_bytes_per_weight is not None:
        moved_bytes = stepped_parameters(stage) * cost.optimizer_moved_bytes_per_weight
        work["optimizer"] = moved_bytes / rates.memory_bytes_per_s
    if not cost.has_backward:  # the ranks exchange only their losses
        work["dp"] = work["copying"] = 0.0
    if cost.resident_layers is not None:
        # Each pass fetches every layer, and the new weights return to the host once a step.
        transfers = cost.forward_passes * stage.layouts.micro_batches + 1
        layers_bytes = (stage.parameters.whole - stage.outside_layers) * stage.bytes_per_weight
        work["streaming"] = transfers * layers_bytes / rates.host_bytes_per_s
    return work
