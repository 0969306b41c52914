"""torch.compile is applied layer by layer.

Layers of one kind share their code, so a deep model compiles as fast as a shallow one.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from autotune.schema.recipe import Recipe

from .blocks.experts import Experts, SparseMLP
from .internals.compiler import async_tp_options
from .model import Decoder, Layer


def apply_compile(decoder: Decoder, recipe: Recipe, tp_mesh: DeviceMesh | None) -> None:
    """Compile each layer's forward if the recipe asks for it, leaving routing eager."""
    if not recipe.compile:
        return
    options = async_tp_options(tp_mesh) if recipe.tp_overlap and tp_mesh is not None else {}

    def compile_method(module: Any, name: str = "forward", *, dynamic: bool = False) -> None:
        # Compiling a method and not the module keeps FSDP's hooks outside the graph. With
        # `fullgraph`, a graph break is an error and not a slow run.
        method = getattr(module, name)
        compiled = torch.compile(method, fullgraph=True, dynamic=dynamic, options=options)
        setattr(module, name, compiled)

    if recipe.tp > 1 and decoder.embedding is not None:
        # Its output is an unfinished collective. Compiled code would wait for that, and silently
        # lose its gradient.
        decoder.embedding.register_forward_hook(lambda _, __, output: output.clone())
    for maybe_recomputed, layer in zip(decoder.layers, decoder.modules_of(Layer), strict=True):
        if not isinstance(layer.mlp, SparseMLP):
            compile_method(maybe_recomputed)
            continue
        # How many tokens an expert gets is known only as it runs, so routing stays eager.
        compile_method(layer, "up_to_mlp")
        if layer.mlp.shared is not None:
            compile_method(layer.mlp.shared)
    for experts in decoder.modules_of(Experts):
        compile_method(experts.activation, dynamic=True)
