"""A model as a stack: an embedding, layers of blocks, a head, and any towers that feed it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.blocks.embedding import Embedding, Head
from autotune.workload.matrices import Matrix
from autotune.workload.shard import Figure, Shard
from autotune.workload.towers import Tower


@dataclass(frozen=True)
class Layer:
    """The blocks that are recomputed, sharded and placed on a pipeline stage together."""

    blocks: tuple[Block, ...]
    tower: Tower | None = None
    """The tower that it belongs to, or None for a layer of the main stack."""

    @property
    def is_trained(self) -> bool:
        """Whether backward reaches it, as it does all but the layers of a frozen or idle tower."""
        return self.tower is None or self.tower.is_trained

    @cached_property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by."""
        return sum(block.active_weights for block in self.blocks)

    def mixing_flops(self, seq_len: int) -> int:
        """Return a token's forward FLOPs that involve no weight, such as attention's."""
        return sum(block.mixing_flops(seq_len) for block in self.blocks)

    def saved(self, shard: Shard) -> list[tuple[Block, Saved]]:
        """Return the tensors that backward needs, each with the block that saves it."""
        return [(block, tensor) for block in self.blocks for tensor in block.saved(shard)]

    def gradient_bytes(self, shard: Shard) -> Figure:
        """Return the most that backward holds of a token's activation gradients."""
        return sum(block.gradient_bytes(shard) for block in self.blocks)

    def input_bytes(self, shard: Shard, hidden: int) -> Figure:
        """Return the size of a token's input, which is all that full recompute keeps."""
        return shard.residual_width(hidden) * shard.stream_bytes

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """Its blocks' matrices, by their path in the layer."""
        return {path: matrix for block in self.blocks for path, matrix in block.matrices.items()}

    @cached_property
    def parameters(self) -> int:
        """All of its parameters."""
        return sum(block.parameters for block in self.blocks)

    @property
    def cast_parameters(self) -> int:
        """Those that autocast copies to 16 bits. It leaves the experts' grouped matmul alone."""
        return self.parameters - self.expert_parameters

    @cached_property
    def tensors(self) -> int:
        """How many tensors its weights are stored in, biases aside."""
        return sum(block.tensors for block in self.blocks)

    @cached_property
    def expert_parameters(self) -> int:
        """Those of its parameters that expert parallelism spreads."""
        return sum(block.expert_parameters for block in self.blocks)


# A stack is hashed by its identity, so that a cache need not walk through all its layers.
@dataclass(frozen=True, kw_only=True, eq=False)
class Stack:
    """A model from its embedding to its head. Its layers may all differ."""

    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head
    tower_layers: tuple[Layer, ...] = ()
    mtp_layers: tuple[Layer, ...] = ()
    """One for each depth of multi-token prediction. They lie with the head, which each runs."""

    @property
    def hidden(self) -> int:
        """The width of a token between two layers."""
        return self.embedding.hidden

    @cached_property
    def layer_counts(self) -> dict[Layer, int]:
        """How many layers it has of each kind, in the order in which the kinds first occur.

        The towers' come last.
        """
        return dict(Counter((*self.layers, *self.mtp_layers, *self.tower_layers)))

    @cached_property
    def decoding_layers(self) -> dict[Layer, int]:
        """The same for only the layers that a generated token goes through."""
        return dict(Counter(self.layers))

    @cached_property
    def kind_numbers(self) -> tuple[int, ...]:
        """For each layer outside the towers, the place of its kind in `layer_counts`."""
        places = {layer: place for place, layer in enumerate(self.layer_counts)}
        return tuple(places[layer] for layer in self.layers)

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """The matrices of every kind of layer, by their path in a layer."""
        kinds = self.layer_counts
        return {path: matrix for layer in kinds for path, matrix in layer.matrices.items()}

    @cached_property
    def parameters(self) -> int:
        """All of its parameters."""
        in_layers = sum(count * layer.parameters for layer, count in self.layer_counts.items())
        return self.embedding.parameters + in_layers + self.head.parameters

    @cached_property
    def active_weights(self) -> int:
        """The weights outside the towers that one token is multiplied by."""
        return sum(layer.active_weights for layer in self.layers) + self.head_weights

    @cached_property
    def head_weights(self) -> int:
        """Those of them that follow the layers: the head's, and multi-token prediction's."""
        in_heads = (1 + len(self.mtp_layers)) * self.head.active_weights
        return in_heads + sum(layer.active_weights for layer in self.mtp_layers)

    def mixing_flops(self, seq_len: int) -> int:
        """Return a token's forward FLOPs outside the towers that involve no weight."""
        counts = self.layer_counts.items()
        return sum(
            count * layer.mixing_flops(seq_len) for layer, count in counts if not layer.tower
        )
