"""Read the attention back end of a torchtitan config, and swap it for the other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.frameworks.torchtitan.attention import BACKEND_BY_KERNEL, FLEX, VARLEN, needs_flex
from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.stack import Reading
from autotune.inputs.commands.torchtitan.model import Tree, model_section, parts_of
from autotune.inputs.commands.torchtitan.probe import CHANGED, TYPE
from autotune.inputs.commands.torchtitan.wrapper import Wrapper
from autotune.schema.recipe import Recipe
from autotune.schema.tuned import Edit

FIELD = "attention_kernel"
CLASSES_IN_0_3 = {FLEX: "FlexAttention", VARLEN: "VarlenAttention"}
CLASSES_IN_0_4 = {FLEX: "FlexInnerAttention", VARLEN: "VarlenInnerAttention"}
SWAP = """\
    from torchtitan.models.common.attention import {old}, {new}

    for _, kernel, parent, name in list(config.{model}.traverse({old}.Config)):
        setattr(parent, name, {new}.Config(sharding_config=kernel.sharding_config))
"""


class Attention:
    """This is the attention of a config that is Python code.

    Attributes:
        backend: `flex` or `varlen`, or None if the layers have several or others.
        is_editable: The two can be swapped, since no layer has a window or options of its own.
    """

    def __init__(self, tree: Tree, wrapper: Wrapper, *, is_release_0_4: bool) -> None:
        self._wrapper, self._is_release_0_4 = wrapper, is_release_0_4
        self._classes = CLASSES_IN_0_4 if is_release_0_4 else CLASSES_IN_0_3
        spec = tree.get("model_spec") or {}
        inner = (part.get("inner_attention") for part in parts_of(spec))
        # Latent attention has its kernel one level further in.
        kernels = [part for part in inner if part and "inner_attention" not in part]
        backends = set(map(self._backend_of, kernels))
        self.backend = backends.pop() if len(backends) == 1 else None
        model = model_section(spec)
        self.is_editable = bool(
            self.backend
            and model
            and not model.get("sliding_window")
            and not any(kernel.get(CHANGED) for kernel in kernels)
        )

    def is_flex_by_choice(self, fields: Mapping[str, Any]) -> bool:
        """Return whether it is FlexAttention where `flash`, torchtitan's own pick, would not be."""
        is_own_pick = not self._is_release_0_4 or needs_flex(fields["cp"], fields["cuda_graphs"])
        return self.backend == FLEX and not is_own_pick

    def without_repeats(self, reading: Reading) -> Reading:
        """Return the reading without the named kernels that would only run its `flash` again."""
        if reading.baseline.get(FIELD, "flash") != "flash" or not self.is_editable:
            return reading
        same = [name for name, backend in BACKEND_BY_KERNEL.items() if backend == self.backend]
        others = [name for name in BACKEND_BY_KERNEL if name not in same]
        choices = reading.framework.get("choices", {}) | {FIELD: ["flash", *others]}
        reason = f"its config has {self.backend} attention already, so write flash for that"
        return replace(
            reading,
            framework=reading.framework | {"choices": choices},
            refusals={FIELD: dict.fromkeys(same, reason)},
        )

    def edit(self, draft: Draft, recipe: Recipe) -> None:
        """Give the draft the back end of a kernel other than the config's, and list the edit."""
        assert self.backend is not None, "only an editable attention is edited"
        wanted = BACKEND_BY_KERNEL.get(recipe.attention_kernel, VARLEN)  # as 0.4 picks
        if wanted == self.backend:
            return
        lines = SWAP.format(
            model="model" if self._is_release_0_4 else "model_spec.model",
            old=self._classes[self.backend],
            new=self._classes[wanted],
        )
        place = self._wrapper.add(draft, lines)
        draft.edits.append(Edit(key="attn_backend", old=self.backend, new=wanted, place=place))

    def _backend_of(self, kernel: Tree) -> str | None:
        name = kernel.get(TYPE, "").removeprefix("SlidingWindow").removesuffix(".Config")
        return next((backend for backend, own in self._classes.items() if own == name), None)
