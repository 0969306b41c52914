"""The plug-in contract: a technique is a subclass of `Technique`, in a file of its own.

Users write plug-ins against this module, so its public names and fields must stay as they are.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from autotune.schema.recipe import Choice
from autotune.schema.technique_cost import Cost as Cost

if TYPE_CHECKING:
    from autotune.schema.problem import Problem
    from autotune.schema.run import Run


class Technique:
    """A technique says where it is legal, what it costs and how it is applied.

    Only `name` and `lossy` must be given. A plan imports the plug-in's file too, so import torch
    inside the methods that use it.
    """

    name: ClassVar[str]
    """The value of `recipe.technique`. It is also the name of the file or of the entry point."""
    lossy: ClassVar[bool]
    """It changes what is learned, so the quality gate judges it."""
    needs_more_steps: ClassVar[bool] = False
    """It learns far less from a token, so its speed is never ranked with other recipes'."""
    needs: ClassVar[Mapping[str, tuple[Choice, ...]]] = {}
    """The values that it allows for other recipe fields, such as `{"tp": (1,)}`."""
    matrices: ClassVar[tuple[str, ...]] = ()
    """The linear layers that it changes, as patterns of their path in a layer, such as `mlp.*`."""

    def refusal(self, problem: "Problem") -> str | None:
        """Return why it cannot run this model, job or cluster, or None if it can."""
        return None

    def is_emulated(self, problem: "Problem") -> bool:
        """Return whether a trial on this cluster has only its numerics, and not its speed."""
        return False

    def cost(self, problem: "Problem") -> Cost:
        """Return how it changes a step's memory and time."""
        return Cost()

    def matmul(self, inputs: Any, weight: Any) -> Any:
        """Return what takes the place of `inputs @ weight.T` in each of its `matrices`.

        The inputs have one row for each token. Autograd follows it, unless `gradients` is given.
        """
        return inputs @ weight.T

    def saved_for_backward(self, inputs: Any, weight: Any) -> tuple[Any, ...]:
        """Return the tensors that a matmul keeps for `gradients`."""
        return inputs, weight

    def gradients(self, output_gradient: Any, *saved: Any) -> tuple[Any, Any]:
        """Return the gradients of a matmul's inputs and of its weight."""
        inputs, weight = saved
        return output_gradient @ weight, output_gradient.T @ inputs

    def change_model(self, model: Any, run: "Run") -> None:
        """Change the model in any other way. It is on the meta device, and not yet sharded.

        Under a pipeline it has only some of the layers. Each of its `matrices` has the attribute
        `technique`. The trainer gives new parameters their dtype and their initial values.
        """

    def optimizer(self, model: Any, run: "Run") -> Any:
        """Return the optimizer that steps the model, or None for the recipe's own.

        Its `step()` finds the gradients reduced and clipped. If the cost has no backward pass, it
        gets `step(closure)` instead, and each call of the closure returns the whole batch's loss.
        With `resident_layers`, the layers lie on the host, and it must bring each to the device.
        """
        return None
