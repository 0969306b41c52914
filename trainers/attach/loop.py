"""Time any PyTorch training loop by its optimizer's steps, and count what its model is given."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..meter import has_non_finite_weights, most_resident_bytes
from .clock import StepClock
from .counting import MASK_BY_IDS, count
from .describe import describe_model, describe_process
from .in_force import PRECISION_BY_DTYPE
from .patching import after_import, wrap
from .trial import Trial

NO_WORST_BATCH = "ordinary batches, since the script loads its own data"


def watch(trial: Trial) -> None:
    """Make the script's first steps a trial, unless the Hugging Face Trainer takes them."""
    watcher = LoopWatcher(trial)
    register_optimizer_step_post_hook(watcher.after_optimizer_step)

    def watch_deepspeed(module: ModuleType) -> None:
        wrap(module.DeepSpeedEngine, "step", watcher.deepspeed_step)

    after_import("deepspeed.runtime.engine", watch_deepspeed)


class LoopWatcher:
    """This reports the set-up and each step of one rank, and ends the trial."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._model: torch.nn.Module | None = None
        self._pacing_optimizer: Any = None
        self._rank = 0
        self._clock = StepClock(on_gpus=False)
        self._steps = 0
        self._batches: list[Mapping[str, Any]] = []
        self._search = register_module_forward_pre_hook(self._find_model)

    def after_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        """End a step. Of several optimizers, such as Muon and AdamW, the first sets the pace."""
        if self._pacing_optimizer is None and self._model is not None:
            self._pacing_optimizer = optimizer
        if optimizer is self._pacing_optimizer:
            self._end_step()

    def deepspeed_step(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """End a step when DeepSpeed counts one. It steps its optimizer once for each group."""
        self._pacing_optimizer = engine
        steps_before = engine.global_steps
        result = original(engine, *args, **kwargs)
        if engine.global_steps > steps_before:
            self._end_step()
        return result

    def _find_model(self, module: torch.nn.Module, inputs: Any) -> None:
        """Take the first trained module for the model, and stop watching the others."""
        if self._trial.uses_trainer:
            self._search.remove()
            return
        weight = next((weight for weight in module.parameters() if weight.requires_grad), None)
        if weight is None or not torch.is_grad_enabled():
            return
        self._search.remove()
        self._model = module
        self._keep_batch(module, inputs, {})
        module.register_forward_pre_hook(self._keep_batch, with_kwargs=True)

        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = torch.distributed.get_world_size() if is_distributed else 1
        self._rank = torch.distributed.get_rank() if is_distributed else 0
        on_gpus = torch.cuda.is_initialized()
        configs = (vars(part).get("config") for part in module.modules())
        config = next((config for config in configs if hasattr(config, "to_json_string")), None)
        self._trial.report(
            self._rank,
            "setup",
            **describe_process(ranks, on_gpus),
            **describe_model(getattr(module, "module", module), config),
            tool="script",
            script_precision=_precision(weight),
            resident_bytes=most_resident_bytes(),
            has_begun=True,
        )
        self._clock = StepClock(on_gpus)

    def _keep_batch(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        first = args[0] if args else None
        if isinstance(first, Mapping):
            kwargs = {**first, **kwargs}
        elif isinstance(first, torch.Tensor):
            holds_tokens = first.dim() == 2 and not first.is_floating_point()
            kwargs = {"input_ids" if holds_tokens else "inputs": first, **kwargs}
        if kwargs.keys() & MASK_BY_IDS.keys() or any(map(torch.is_tensor, kwargs.values())):
            self._batches.append(kwargs)

    def _end_step(self) -> None:
        if self._trial.uses_trainer or self._model is None:
            return
        figures = self._clock.read()
        self._steps += 1
        # A loop's loss is its own, but a NaN spreads to the weights.
        loss = math.nan if has_non_finite_weights(self._model) else None
        self._trial.report(self._rank, "step", **figures, **count(self._batches), loss=loss)
        if self._steps == self._trial.steps:
            self._trial.end(self._rank, memory_caveat=NO_WORST_BATCH)
        self._batches = []
        self._clock.restart()


def _precision(weight: torch.Tensor) -> str:
    """Return the format that the forward pass under way computes in."""
    device = weight.device.type
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_mixed else weight.dtype
    return PRECISION_BY_DTYPE.get(dtype, "fp32")
