"""FlexAttention gives what plain attention does. On a CPU, torch runs only its forward pass."""

from itertools import accumulate

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from autotune.schema.errors import BadInput
from autotune.trainers.blocks import flex
from autotune.trainers.blocks.core import CoreAttention
from support.problems import MODELS

CPU = torch.device("cpu")
LENGTH = 300  # two whole blocks and a part of one
# Each has a window and the lengths of the documents in two rows.
MASKS = {
    "causal": (None, None),
    "window": (140, None),
    "packed": (None, [290, 10, 1, 299]),
    "packed window": (30, [100, 200, 300]),
}


def visible(length, window, documents):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    document = torch.bucketize(key, torch.tensor([*accumulate(documents or [length])]), right=True)
    return (key <= query) & (query - key < (window or length)) & (document[:, None] == document)


def plain_attention(q_BSHK, k_BSHK, v_BSHK, sinks_H, window, documents):
    rows, length, heads, head_dim = q_BSHK.shape
    q, k, v = (x.flatten(0, 1).transpose(0, 1) for x in (q_BSHK, k_BSHK, v_BSHK))
    k, v = (x.repeat_interleave(heads // len(x), 0) for x in (k, v))
    is_visible = visible(rows * length, window, documents or [length] * rows)
    scores = (q @ k.mT / head_dim**0.5).masked_fill(~is_visible, -torch.inf)
    if sinks_H is not None:
        scores = torch.cat([scores, sinks_H.view(-1, 1, 1).expand(-1, rows * length, 1)], -1)
    mixed = scores.softmax(-1)[..., : rows * length] @ v
    return mixed.transpose(0, 1).unflatten(0, (rows, length))


def heads(value_dim=16):
    torch.manual_seed(0)
    return [torch.randn(2, LENGTH, *shape) for shape in ((4, 24), (2, 24), (2, value_dim))]


def blocks_by_row(counts, indices):
    return [
        set(row[:count]) for count, row in zip(counts[0, 0], indices[0, 0].tolist(), strict=True)
    ]


@pytest.mark.parametrize("length", [600, 640])
@pytest.mark.parametrize("window", [None, 5, 128, 129, 300])
@pytest.mark.parametrize("first_documents", [None, [128, 1, 400], [3, 509]])
def test_the_blocks_are_those_that_torch_finds_from_every_pair(length, window, first_documents):
    documents = first_documents and [*first_documents, length - sum(first_documents)]
    is_visible = visible(length, window, documents)
    expected = torch_flex.create_block_mask(
        lambda _, __, query, key: is_visible[query, key], None, None, length, length, CPU
    )
    mask = flex.block_mask(flex.first_keys(length, window, documents, CPU))
    for kind in ("kv", "full_kv", "q", "full_q"):
        found, wanted = (
            blocks_by_row(getattr(one, f"{kind}_num_blocks"), getattr(one, f"{kind}_indices"))
            for one in (mask, expected)
        )
        assert found == wanted, kind


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_outputs_and_gradients_equal_plain_attentions(monkeypatch, name, has_sinks):
    # Torch's unfused form of the operator has a backward pass, behind its check of the device.
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_compiled", lambda: flex.attend_with_mask)
    inputs = [*heads(), torch.randn(4) if has_sinks else None]
    trained = [x.requires_grad_() for x in inputs if x is not None]
    results = []
    for attend in (flex.flex, plain_attention):
        mixed = attend(*inputs, *MASKS[name])
        results.append([mixed, *torch.autograd.grad(mixed.square().sum(), trained)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_the_compiled_kernel_which_skips_blocks_equals_plain_attention():
    inputs = [*heads(), None]
    for name in ("packed", "packed window"):
        torch.testing.assert_close(
            flex.flex(*inputs, *MASKS[name]), plain_attention(*inputs, *MASKS[name])
        )


@pytest.mark.parametrize("kernel", ["flash2", "flash3", "flash4", "cudnn", "flex"])
def test_a_named_kernel_never_falls_back_to_the_cpus(kernel):
    core = CoreAttention(MODELS["qwen"], None)
    core.kernel = kernel
    with pytest.raises(BadInput, match=f"attention_kernel={kernel} trains only on a GPU"):
        core(*heads(24), None)
