"""Tell the user what is known of a model that was read from a config.json, and what is not."""

from collections.abc import Iterator
from typing import Any

from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.profile import Profile

MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def notes_on_config(name: str, config: dict[str, Any], section: dict[str, Any]) -> Iterator[str]:
    """Yield what a config.json states, and an estimate or a trial of its `section` leaves out."""
    text = config.get("text_config") or config
    if section["architecture"] is None:
        if section.get("dropout"):
            yield f"{name} is configured with dropout, which the built-in trainer leaves out."
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        scaling = rope.get("rope_type") or rope.get("type")
        if scaling not in (None, "default"):
            yield (
                f"{name} is configured with {scaling} RoPE scaling, "
                "which costs nothing and is left out."
            )
    if any(text.get(key) for key in MTP_KEYS):
        yield f"{name} has a multi-token prediction layer, which transformers leaves out."
    if config.get("quantization_config"):
        yield f"{name} is a quantised checkpoint. Its architecture is trained unquantised."


def notes_on_profile(model: Model, job: Job) -> Iterator[str]:
    """Yield where the figures of the model's blocks come from, and what its towers do."""
    profile = model.profiled
    if profile is None:
        return
    kinds = set(profile.layers)
    for tower in profile.towers:
        if tower["reads"] == "source" or (tower["reads"] == "images" and job.image_tokens):
            kinds.update(tower["layers"])
    if profiled := _blocks_without_formula(profile, kinds, have_run=True):
        yield (
            f"{model.name} has blocks with no formula, which were profiled on fake tensors from "
            f"the code of {profile.library}: {profiled}."
        )
    unrun = _blocks_without_formula(profile, kinds, have_run=False)
    if unrun and profile.failure:
        yield (
            f"{model.name} has blocks that did not run on fake tensors ({profile.failure}), so "
            f"their costs are assumed from their matrices alone: {unrun}."
        )
    if any(tower["reads"] == "images" for tower in profile.towers) and not job.image_tokens:
        yield (
            f"{model.name} has a vision tower, which is only stored, since the job has no images. "
            "Set job.image_tokens to the tokens that images take of a sequence. The built-in "
            "trainer, and exports to Megatron and torchtitan, build its language model alone."
        )
    if idle := [tower["name"] for tower in profile.towers if tower["reads"] == "other"]:
        yield f"Of {model.name}'s {', '.join(idle)}, only the weights are counted."


def _blocks_without_formula(profile: Profile, kinds: set[int], *, have_run: bool) -> str:
    layers = (profile.layer_kinds[kind] for kind in sorted(kinds))
    names = (
        block["name"]
        for layer in layers
        for block in layer["blocks"]
        if (layer["input_bytes"] is not None) == have_run
        and block["linears"]
        and block["formula"] is None
    )
    return ", ".join(dict.fromkeys(names))
