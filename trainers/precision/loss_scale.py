"""FP16 multiplies the loss by a scale before backward, so that small gradients do not underflow."""

from torch import Tensor

from autotune.schema.recipe import Recipe

# Both are as in torch's GradScaler.
FIRST_SCALE = 2.0**16
CLEAN_STEPS_TO_DOUBLE = 2000


class LossScale:
    """The loss scale is dynamic in FP16, and 1 in every other format."""

    def __init__(self, recipe: Recipe) -> None:
        self._is_dynamic = recipe.precision == "fp16"
        self.value = FIRST_SCALE if self._is_dynamic else 1.0
        self._clean_steps = 0

    def accepts(self, grad_norm: Tensor) -> bool:
        """Return whether a step with this norm may go on, and halve the scale if not.

        A scale of 1 accepts anything, since then the training itself has diverged.
        """
        if not self._is_dynamic:
            return True
        if self.value > 1 and not grad_norm.isfinite():
            self.value /= 2
            self._clean_steps = 0
            return False
        self._clean_steps += 1
        if self._clean_steps % CLEAN_STEPS_TO_DOUBLE == 0:
            self.value *= 2
        return True
