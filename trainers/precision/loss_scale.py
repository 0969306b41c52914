"""FP16's loss scale: the loss is multiplied by it before backward, so that small gradients do not underflow."""

from torch import Tensor

from autotune.schema.recipe import Recipe

FIRST_SCALE = 2.0**16  # as in torch's GradScaler, and so is the next
CLEAN_STEPS_TO_DOUBLE = 2000


class LossScale:
    """It is 1 in every other format."""

    def __init__(self, recipe: Recipe) -> None:
        self._is_dynamic = recipe.precision == "fp16"
        self.value = FIRST_SCALE if self._is_dynamic else 1.0
        self._clean_steps = 0

    def accepts(self, grad_norm: Tensor) -> bool:
        """If not, it has halved. A scale of 1 accepts anything, since then the training itself has diverged."""
        if not self._is_dynamic:
            return True
        if self.value > 1 and not grad_norm.isfinite():
            self.value, self._clean_steps = self.value / 2, 0
            return False
        self._clean_steps += 1
        if self._clean_steps % CLEAN_STEPS_TO_DOUBLE == 0:
            self.value *= 2
        return True
