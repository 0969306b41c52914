"""Build a problem's model with random weights, as the exported script would load it."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig

from autotune.frameworks.transformers.architectures import config_of
from autotune.frameworks.transformers.configs import model_keywords, peft_config
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.problem import Problem
from autotune.schema.run import Run

from ..internals.dispatch import kernels_wrapped
from ..profiling.building import build, class_names
from ..profiling.layers import count_parameters, find_layers
from .launch import RAM_EFFICIENT_LOADING
from .nf4 import quantise
from .routing import hold_routing

AUTO_CLASS_BY_TASK = {
    "classify": "SEQUENCE_CLASSIFICATION",
    "reward": "SEQUENCE_CLASSIFICATION",
    "mlm": "MASKED_LM",
}
RANDOM_FILLS = [torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default]


def whole_model(run: Run, device: torch.device, *, is_reference: bool = False) -> Any:
    """Return the model where the Trainer expects it. Every rank and recipe gets the same one."""
    torch.manual_seed(run.problem.job.seed)
    is_loaded_by_rank_zero = os.environ.get(RAM_EFFICIENT_LOADING) == "true" and not is_reference
    if is_loaded_by_rank_zero and dist.get_rank():
        return empty_model(run)
    is_on_the_host = run.recipe.zero or run.problem.job.adapter == "qlora"
    with _drawn_on(device) if is_on_the_host else device:
        model = _build(run)
    _check_parameters(model, run.problem)
    quantise(model, run, device)
    return model


def empty_model(run: Run) -> Any:
    """Return the model with its weights on the meta device, and its buffers on the host."""
    with init_empty_weights(include_buffers=False):
        model = _build(run)
    if isinstance(model, transformers.PreTrainedModel):
        model.tie_weights()  # moving a weight to the meta device has made a copy of it
    _check_parameters(model, run.problem)
    return model


def adapter_config(problem: Problem, model: Any) -> LoraConfig | None:
    """Return the job's adapter for the model, or None if all its weights are trained."""
    if problem.job.adapter == "none":
        return None
    keywords = peft_config(problem)
    if frozen := _frozen_towers(model, problem):
        keywords["exclude_modules"] = rf"({'|'.join(frozen)})\..*"
    return LoraConfig(**keywords)


def _build(run: Run) -> Any:
    problem = run.problem
    profile, config = problem.model.profiled, config_of(problem.model)
    keywords = model_keywords(problem, run.recipe)
    if problem.job.task == "reward" or problem.job.labels:
        labels = range(problem.job.labels or 1)
        config = config | {"id2label": {label: str(label) for label in labels}, "label2id": None}
    source = profile.remote_source if profile and problem.model.trust_remote_code else None
    model: Any = build(config, _architecture(problem), source, **keywords)
    if problem.model.kind == "diffusion":
        model = torch.nn.Module.to(model, getattr(torch, keywords["dtype"]))
    if run.recipe.attention_kernel in NAMED_KERNELS:
        _check_attention(model, run, keywords["attn_implementation"])
    _set_for_the_job(model, problem)
    return model


def _architecture(problem: Problem) -> str:
    """Return the name of the class that has the head which the task needs."""
    model, task = problem.model, problem.job.task
    if model.profiled:
        own = model.profiled.architecture
        is_classifier = model.kind == "vision" or own.endswith("ForSequenceClassification")
        if is_classifier == (task in ("classify", "reward")):
            return own
    of_its_kind = "SEQ_TO_SEQ_CAUSAL_LM" if model.kind == "encoder_decoder" else "CAUSAL_LM"
    auto_class = AUTO_CLASS_BY_TASK.get(task, of_its_kind)
    model_type = config_of(model)["model_type"]
    name = class_names(auto_class).get(model_type)
    if name is None:
        raise BadInput(f"transformers has no class of {model_type} for job.task={task}.")
    return name


def _check_attention(model: Any, run: Run, wanted: str) -> None:
    """Raise if transformers has put another kernel in the place of the recipe's."""
    found = model.config._attn_implementation
    if found != wanted:
        raise AutotuneError(
            f"{type(model).__name__} runs {found} in the place of {wanted}, so it cannot have "
            f"recipe.attention_kernel={run.recipe.attention_kernel}. Choose another kernel."
        )


def _check_parameters(model: Any, problem: Problem) -> None:
    """Raise if the class that was chosen for the flat keys has other weights than they give."""
    if problem.model.profiled or problem.job.task in AUTO_CLASS_BY_TASK:
        return
    built, expected = count_parameters(model), problem.model.parameters
    if built != expected:
        raise AutotuneError(
            f"{type(model).__name__} has {built:,} parameters where {problem.model.name} has "
            f"{expected:,}, so it is another architecture. Name the model's config.json."
        )


def _set_for_the_job(model: Any, problem: Problem) -> None:
    if problem.model.kind not in ("vision", "diffusion"):
        config = model.config.get_text_config()
        # The Trainer turns off only the outer config's cache, and FSDP's recompute would refill it.
        config.use_cache = False
        if problem.job.task == "classify":  # a decoder scores the last token before the padding
            config.pad_token_id = config.pad_token_id or 0
    for name in _frozen_towers(model, problem):
        model.get_submodule(name).requires_grad_(False)
    hold_routing(model, problem)


def _frozen_towers(model: Any, problem: Problem) -> list[str]:
    """Return the paths of the towers that are frozen, or that the job gives nothing to read."""
    if not problem.model.stack.tower_layers:
        return []
    trains_vision = problem.job.image_tokens and not problem.job.freeze_vision
    trained = ("source", "images") if trains_vision else ("source",)
    _, towers = find_layers(model, problem.model.kind)
    return [tower.name for tower in towers if tower.reads not in trained]


def _drawn_on(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which a GPU draws the host's random weights. A core takes minutes."""
    if device.type == "cpu":
        return nullcontext()

    def draw(op: Any, _: Any, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return weight.copy_(op(torch.empty_like(weight, device=device), *args, **kwargs))

    return kernels_wrapped(RANDOM_FILLS, "CPU", draw)
