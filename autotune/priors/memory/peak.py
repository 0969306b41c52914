"""A stage's peak: the fullest of a few moments in a step."""

from functools import partial, reduce

import numpy as np

from autotune.priors.columns import Column, Tally
from autotune.priors.layouts import FP32_BYTES, Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.offloaded import offloaded_moments
from autotune.priors.memory.schedules import pipeline_moments
from autotune.priors.memory.state import HOST_STAGING, State
from autotune.priors.stages import Stage
from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB

# What a GPU's caching allocator reserves beyond the live tensors: little for those that last, more for the rest.
LASTING_RESERVE = 0.02
PASSING_RESERVE = 0.10
PINNED_SHARE = 0.4  # of that reserve. When memory runs short it gives back the rest; assumed


class StageMemory:
    """Activations fill a rank as backward begins, and gradients as it ends."""

    def __init__(self, layouts: Layouts, stage: Stage, activations: Activations) -> None:
        self._layouts, self._stage, self._activations = layouts, stage, activations
        self._state = state = State(layouts, stage)
        self._lasting = Tally(weights=state.weights, optimizer=state.optimizer)

        kept = activations.kept_bytes(stage)
        self._kept_layer = kept / np.maximum(1, stage.layers)
        offloaded = layouts.host_activations * np.maximum(
            0, kept * stage.in_flight - 2 * self._kept_layer
        )
        self._kept = kept * stage.in_flight - offloaded
        # At the head, the built-in trainer has only the last layer's: the one before comes back in its backward.
        self._kept_at_head = np.where(
            layouts.built_in & (offloaded > 0), self._kept_layer, self._kept
        )
        self._kept_of_others = kept * np.maximum(0, stage.in_flight - 1) * ~layouts.host_activations
        self.host_bytes = state.host + HOST_STAGING * (kept * stage.in_flight - self._kept_at_head)
        self.disk_bytes = state.disk

        # The copy that computes: all of it, or with ZeRO-3 the head's table and a window of layers.
        gathers = layouts.copies_every_weight
        self._table_copy = (
            gathers * layouts.compute_bytes * stage.table * (stage.first | stage.last)
        )
        whole_copy = gathers * stage.weight_bytes * stage.parameters.whole
        self._copy = np.where(layouts.gathers_each_pass, self._table_copy, whole_copy)
        self._copy = (
            self._copy
            + layouts.built_in
            * (layouts.copies & ~gathers)
            * layouts.compute_bytes
            * stage.trained.whole
        )
        self._window = (gathers & layouts.gathers_each_pass) * stage.layer_bytes

        self._moments = [
            Tally(gradients=state.gradients, buffers=state.step_scratch + state.matrix_scratch)
        ]  # in the optimizer
        self._totals = [self._moments[0].total]
        scheduled = layouts.built_in & (layouts.pp > 1) & ~layouts.offloads
        in_turn = ~scheduled & ~layouts.trainer_offloads
        on_device = Tally(head=self._kept_at_head, layer=self._kept + activations.in_first_backward)
        kinds = [
            (
                layouts.trainer_offloads,
                partial(offloaded_moments, layouts, stage, activations, on_device),
            ),
            (scheduled, partial(pipeline_moments, layouts, stage, activations, state.gradients)),
            # The last micro-batch reduces gradients, and the one before may have more copies and activations in hand.
            (in_turn, partial(self._moments_of_micro_batch, last=True)),
            (
                in_turn & (layouts.micro_batches > 1),
                partial(self._moments_of_micro_batch, last=False),
            ),
        ]
        for occurs, moments_of in kinds:
            for moment in moments_of() if np.any(occurs) else ():
                self._moments.append(moment)
                self._totals.append(moment.total * occurs)

        lasting, passing = self._lasting.total, reduce(np.maximum, self._totals)
        self.allocated_bytes = lasting + passing
        reserve = reserve_bytes(
            layouts.problem.cluster, self.allocated_bytes, np.maximum(0, passing - state.gradients)
        )
        self.needed_bytes = self.allocated_bytes + PINNED_SHARE * reserve
        self.reserved_bytes = np.clip(
            capacity_bytes(layouts), self.needed_bytes, self.allocated_bytes + reserve
        )
        self.state_bytes = lasting + state.gradients

    def at_peak(self) -> Tally:
        """For one recipe. The categories add up to `reserved_bytes`."""
        fullest = self._moments[np.argmax([np.max(total) for total in self._totals])]
        return self._lasting + fullest + {"reserve": self.reserved_bytes - self.allocated_bytes}

    def _moments_of_micro_batch(self, *, last: bool) -> list[Tally]:
        layouts, stage, state, activations = (
            self._layouts,
            self._stage,
            self._state,
            self._activations,
        )
        compute_bytes, scatters = layouts.compute_bytes, layouts.reduces_each_micro_batch
        trains = layouts.problem.job.adapter == "none"
        table, layer = stage.table * trains, stage.layer * trains
        shards = np.where(scatters, layouts.shards, 1)
        accumulates = (layouts.micro_batches > (1 if last else 2)) | ~state.frees_gradients
        earlier_grads = state.gradients * accumulates
        keeps_copy = ~layouts.gathers_each_pass & (not last)  # for the next micro-batch

        # Reducing a unit takes a copy of its gradients, and a buffer for this rank's share of the sum.
        # A reduce-scatter also holds on to the gradient itself, and gloo's makes one more copy.
        reduce_bytes = layouts.grad_bytes * (layouts.copies | scatters & (shards > 1))
        scatter_bytes = scatters * (
            compute_bytes + FP32_BYTES * (layouts.problem.cluster.platform == "cpu")
        )
        # Replicas put that off until the last micro-batch, and only widen each gradient to add it up.
        table_reduce = table * np.where(
            scatters | last,
            reduce_bytes * (1 + 1 / shards) + scatter_bytes,
            compute_bytes + reduce_bytes * ~accumulates,
        )
        layer_reduce = (
            reduce_bytes * layer * (scatters | last)
        )  # it lasts until the next unit's begins
        table_grad = compute_bytes * table
        new_table_grad = (
            np.minimum(state.gradients, state.grad_bytes * table / shards) * ~accumulates
        )
        # Without FSDP's units, each matrix's gradient is in its place, or used up, before the next is made.
        one_by_one = layouts.built_in & ~layouts.copies & ~layouts.compiled
        matrix = trains * stage.matrix * (accumulates | layouts.steps_in_backward)
        layer_buffers = compute_bytes * np.where(one_by_one, matrix, layer) + layer_reduce
        layer_buffers = (
            layer_buffers
            + layouts.steps_in_backward * state.matrix_scratch
            + activations.unpacked_bytes
        )

        def gathered(layers: int) -> Column:
            """A layer that has been gathered has given up its second copy."""
            left = np.maximum(0, 1 - layers * stage.layer / np.maximum(1, stage.parameters.whole))
            return self._copy + layers * self._window + left * state.second_copy

        # The built-in trainer's ZeRO-3 has a table of one end's own only for that end.
        streams = layouts.built_in & layouts.gathers_each_pass
        absent_table = self._table_copy * (streams & ~stage.tied)

        # A unit's gradients are whole only once its activations are gone, and those of the unit that is being reduced.
        gone = activations.in_first_backward + self._kept_layer * (2 - layouts.host_activations)
        not_together = (layouts.built_in & layouts.copies) * np.minimum(compute_bytes * layer, gone)

        # As backward begins. A tied table's gradient waits for the embedding's; a head of its own is reduced at once.
        moments = [
            Tally(
                gradients=earlier_grads
                + stage.last * np.where(stage.tied, table_grad, new_table_grad),
                activations=self._kept + activations.in_first_backward,
                gathered=gathered(2) - absent_table,
                buffers=layer_buffers - not_together,
            )
        ]
        if (
            layouts.built_in and not trains
        ):  # in forward a layer is copied out of its gather beside the last one's
            moments.append(
                Tally(
                    activations=self._kept - self._kept_layer, gathered=gathered(3) - absent_table
                )
            )
        if np.any(stage.last):
            in_hand = self._kept_at_head + stage.last * activations.of_final_norm
            at_head = Tally(gradients=earlier_grads, activations=in_hand, gathered=gathered(1))
            logits_bytes, own_head = (
                stage.last * activations.logit_gradient_bytes,
                stage.last & ~stage.tied,
            )
            moments += [
                at_head + {"logits": stage.last * activations.loss_bytes},
                at_head + {"logits": logits_bytes, "buffers": stage.last * table_grad},
                at_head
                + {"buffers": own_head * table_reduce, "gathered": -self._table_copy * ~keeps_copy},
            ]

        # As it ends: in the first layer, in the embedding, and after it.
        at_end = Tally(
            gradients=state.gradients - stage.first * new_table_grad,
            activations=0.0 if last else self._kept_of_others,
            gathered=np.where(keeps_copy, self._copy, self._table_copy),
        )
        in_hand, buffers = (
            self._kept_layer + activations.in_backward,
            layer_buffers + table_grad * stage.tied,
        )
        in_layer = Tally(
            activations=in_hand, gathered=2 * self._window - absent_table, buffers=buffers
        )
        # While two layers are gathered, neither has its gradient's shard yet.
        to_come = np.minimum(at_end["gradients"], 2 * state.grad_bytes * layer / shards) * (
            streams & ~accumulates
        )
        moments.append(at_end + in_layer + {"gradients": -to_come})
        if layouts.built_in and not trains:  # as the weights are drawn, in fp32
            moments.append(Tally(buffers=FP32_BYTES * np.maximum(stage.table, 2.3 * stage.matrix)))
        if np.any(stage.first):
            # Under FSDP's tensor parallelism the embedding's gradient is built whole, and then cut.
            embedding_grads = np.where(
                layouts.casts, layouts.tp + (layouts.tp > 1) + 2 * stage.tied, 1
            )
            moments += [
                at_end + {"buffers": layer_reduce + stage.first * table_grad * embedding_grads},
                Tally(at_end, gathered=self._copy * keeps_copy, buffers=stage.first * table_reduce),
            ]
        return moments


def reserve_bytes(cluster: Cluster, allocated_bytes: Column, passing_bytes: Column) -> Column:
    return (LASTING_RESERVE * allocated_bytes + PASSING_RESERVE * passing_bytes) * (
        cluster.platform != "cpu"
    )


def capacity_bytes(layouts: Layouts) -> Column:
    """What torch's allocator can have, once the driver, the runtime and the collectives' buffers have theirs."""
    cluster = layouts.problem.cluster
    if cluster.platform == "cpu":
        return float(cluster.memory_bytes)
    groups = sum(
        degree > 1 for degree in (layouts.peers, layouts.tp, layouts.cp, layouts.pp, layouts.ep)
    )
    context_bytes = (
        GIB * (0.5 + 0.6 * (cluster.devices > 1) + 0.4 * groups) + 0.006 * cluster.memory_bytes
    )
    # A limit of a few GiB is a cap on a larger card, whose context lies outside it.
    return cluster.memory_bytes - np.minimum(context_bytes, 0.1 * cluster.memory_bytes)
