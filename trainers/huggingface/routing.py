"""Hold the experts' loads at the job's stated imbalance, as the built-in trainer does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune.schema.problem import Problem

from ..routing import imposed_experts


def hold_routing(model: nn.Module, problem: Problem) -> None:
    """Give each position its experts. The router still scores, weighs and learns."""
    imbalance = problem.job.expert_imbalance
    if not problem.model.experts or imbalance is None:
        return
    positions_S = torch.arange(problem.job.seq_len, device="cpu")
    imposed_Sk = imposed_experts(problem.model, imbalance, positions_S)
    hook = partial(_impose, {imposed_Sk.device: imposed_Sk})
    for module in model.modules():
        if _holds_experts(module, problem.model.experts):
            module.register_forward_pre_hook(hook)


def _holds_experts(module: nn.Module, count: int) -> bool:
    weights = module.parameters(recurse=False)
    return any(weight.ndim == 3 and len(weight) == count for weight in weights)


def _impose(by_device: dict[torch.device, Tensor], _: nn.Module, args: Any) -> Any:
    """Replace the router's choices, which transformers passes to the experts after the tokens."""
    imposed_Sk = by_device[torch.device("cpu")]
    chosen_Tk = args[1] if len(args) > 1 else None
    if not isinstance(chosen_Tk, Tensor) or chosen_Tk.is_floating_point():
        return None
    if chosen_Tk.shape[1:] != imposed_Sk.shape[1:]:
        return None
    if chosen_Tk.device not in by_device:
        by_device[chosen_Tk.device] = imposed_Sk.to(chosen_Tk.device)
    rows = -(-len(chosen_Tk) // len(imposed_Sk))
    return args[0], by_device[chosen_Tk.device].repeat(rows, 1)[: len(chosen_Tk)], *args[2:]
