"""Count the examples and the real and padded tokens in a micro-batch."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

IGNORED_LABEL = -100
# Each key that holds tokens, with the key of its mask.
MASK_BY_IDS = {
    "input_ids": "attention_mask",
    "prompt_ids": "prompt_mask",  # GRPO
    "completion_ids": "completion_mask",
    "chosen_input_ids": "chosen_attention_mask",  # DPO, in early releases of TRL
    "rejected_input_ids": "rejected_attention_mask",
    "prompt_input_ids": "prompt_attention_mask",
    "completion_input_ids": "completion_attention_mask",
}


def count(batches: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Return the totals of some micro-batches.

    `checksum` is the sum of the real tokens' ids, which is the same however the examples are
    divided among micro-batches and ranks. `targets` are the terms of which the loss is a mean.
    """
    totals = Counter(dict.fromkeys(("examples", "tokens", "padded", "targets", "checksum"), 0))
    for batch in batches:
        totals.update(_count_one(batch))
    return dict(totals)


def _count_one(batch: Mapping[str, Any]) -> dict[str, int]:
    keys = [key for key in MASK_BY_IDS if isinstance(batch.get(key), torch.Tensor)]
    if not keys:  # These are images or sound, and an example counts as one token.
        tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
        rows = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
        return {"examples": rows, "tokens": rows, "padded": rows, "targets": rows}

    counts = {"examples": _examples(batch, keys[0]), "tokens": 0, "padded": 0, "checksum": 0}
    for key in keys:
        is_real = _is_real(batch, key)
        counts["tokens"] += int(is_real.sum())
        counts["padded"] += batch[key].numel()
        counts["checksum"] += int(batch[key][is_real].sum())
    labels = batch.get("labels")
    if isinstance(labels, torch.Tensor):
        return counts | {"targets": int((labels != IGNORED_LABEL).sum())}
    return counts | {"targets": counts["examples"]}


def _is_real(batch: Mapping[str, Any], key: str) -> torch.Tensor:
    """Return which of the tokens are not padding."""
    ids, mask = batch[key], batch.get(MASK_BY_IDS[key])
    is_real: torch.Tensor
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        is_real = mask > 0  # In Axolotl's packed rows, the mask numbers the sequences.
    elif _has_positions(batch, key):
        # Rows without a mask are padded at their end, with positions of 0.
        is_real = batch["position_ids"].flip(-1).cumsum(-1).flip(-1) > 0
    else:
        is_real = torch.ones_like(ids, dtype=torch.bool)
    return is_real


def _examples(batch: Mapping[str, Any], key: str) -> int:
    """Return the sequences in the batch. A padding-free row holds several."""
    if not _has_positions(batch, key):
        return len(batch[key])
    starts = (batch["position_ids"] == 0) & _is_real(batch, key)
    return max(len(batch[key]), int(starts.sum()))


def _has_positions(batch: Mapping[str, Any], key: str) -> bool:
    positions = batch.get("position_ids")
    return isinstance(positions, torch.Tensor) and positions.shape == batch[key].shape
