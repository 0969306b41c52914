"""Count the frozen weights of a LoRA run in fp32, where its command loads them so.

The prior takes frozen weights to be in the run's precision. TRL loads fp32 unless it is given a
dtype, which doubles them and is a common cause of a crash.
"""

from dataclasses import dataclass, replace

from autotune.frameworks.transformers.keys import TRL
from autotune.inputs.commands.stack import Stack
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.planning.crash_estimator import state_bytes, with_memory_use
from autotune.planning.ranking import Estimator
from autotune.priors.account import Account
from autotune.priors.columns import Recipes
from autotune.priors.predict import PriorEstimates
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

FP32_WEIGHTS_NOTE = (
    "Without dtype: bfloat16, TRL loads the frozen weights in fp32. They are counted so here, "
    "though `plan` counts them in 16 bits."
)


def loads_fp32(stack: Stack | None) -> bool:
    """Return whether the command is TRL's, and leaves it to load fp32 weights."""
    if not isinstance(stack, TrainerStack) or stack.setup.settings is None:
        return False
    return stack.setup.tool == TRL.name and stack.setup.settings.has_fp32_weights


def has_fp32_frozen_weights(stack: Stack | None, problem: Problem, recipe: Recipe) -> bool:
    """Return whether the prior has only half of the command's frozen weights."""
    # DeepSpeed casts the whole model to the run's precision.
    is_cast = recipe.precision == "fp32" or recipe.sharding_backend == "deepspeed"
    return loads_fp32(stack) and problem.job.adapter in ("lora", "dora") and not is_cast


@dataclass(frozen=True)
class WithFp32Weights:
    """This is an `Estimator` that counts the weights twice."""

    base: Estimator

    def __call__(self, problem: Problem, recipes: Recipes) -> PriorEstimates:
        """Return the estimates of these recipes."""
        estimates = self.base(problem, recipes)
        extra_bytes = state_bytes(problem, recipes, "weights")
        room_bytes = problem.cluster.memory_bytes - estimates.context_bytes
        larger = replace(
            estimates,
            allocated_bytes=estimates.allocated_bytes + extra_bytes,
            reserved_bytes=estimates.reserved_bytes + extra_bytes,
        )
        return with_memory_use(problem, larger, estimates.memory_use + extra_bytes / room_bytes)


def account_with_fp32_weights(account: Account, peak_bytes: float) -> Account:
    """Return the account of one stage with twice its weights, which adds up to this peak."""
    sizes_bytes = dict(account.fullest.memory_bytes)
    sizes_bytes["weights"] *= 2
    sizes_bytes["reserve"] += peak_bytes - sum(sizes_bytes.values())
    return replace(account, stages=[replace(account.fullest, memory_bytes=sizes_bytes)])
