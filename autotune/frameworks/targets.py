"""The frameworks that a recipe can be exported to."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune import __version__
from autotune.frameworks.deepspeed import export as deepspeed
from autotune.frameworks.launch import Launch
from autotune.frameworks.legality import check_exportable
from autotune.frameworks.megatron import export as megatron
from autotune.frameworks.native import export as native
from autotune.frameworks.torchtitan import export as torchtitan
from autotune.frameworks.transformers import export as transformers
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import Run


@dataclass(frozen=True)
class Target:
    export: Callable[[Run], Launch]
    release: str  # whose parser the tests use
    checkpoints: str  # what a change of layout means for one
    needs_gpus: bool = True
    logging_every_step: Callable[[Launch], Launch] | None = None  # if its own log has the step time


TARGETS = {
    "native": Target(native.export, f"autotune {__version__}", "", needs_gpus=False),
    "megatron": Target(
        megatron.export,
        "Megatron Core 0.21.0",
        "Only its torch_dist format is resharded, the optimizer's state not always, and FSDP has a format of its own",
        logging_every_step=megatron.logging_every_step,
    ),
    "torchtitan": Target(
        torchtitan.export,
        "torchtitan 0.3.0",
        "It reshards the weights, but the data loader's state is for one dp",
        logging_every_step=torchtitan.logging_every_step,
    ),
    "deepspeed": Target(
        deepspeed.export,
        "DeepSpeed 0.20.3",
        "Convert it to a universal checkpoint first",
        needs_gpus=False,
        logging_every_step=deepspeed.logging_every_step,
    ),
    "transformers": Target(
        transformers.export,
        "transformers 5.27 and Accelerate 1.16",
        "FSDP and DDP store the optimizer's state differently",
    ),
}


def why_not_exported(request: Request, recipe: Recipe) -> str | None:
    """None too for a framework that has no export at all."""
    framework = request.problem.framework
    if framework.name in TARGETS and not framework.built_in:
        try:
            check_exportable(request.problem, recipe)
            TARGETS[framework.name].export(request.run(recipe))
        except BadInput as error:
            return str(error)
    return None
