"""The blocks of hybrids agree with transformers' own modules."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from autotune.inputs.config.models import build_model
from autotune.priors.memory.activations import saved_bytes
from autotune.priors.time.scan import BACKWARD_COST
from autotune.workload.shard import Shard
from support.hybrids import LFM, NEMOTRON, QWEN, TWINS

MIXERS = {"mixer": NEMOTRON, "linear_attn": QWEN, "conv": LFM}


def built(twin, dtype=torch.bfloat16):
    config = AutoConfig.for_model(twin.model_type, **twin.config)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def first_mixer(name, dtype, seq_len):
    """Return the first layer's module of this name, its input, and our block and shard for them."""
    twin = MIXERS[name]
    module = getattr(built(twin, dtype).model.layers[0], name).train()
    tokens = torch.randn(1, seq_len, twin.keys["hidden"], dtype=dtype, requires_grad=True)
    shard = Shard(
        tokens=seq_len,
        seq_len=seq_len,
        compute_bytes=dtype.itemsize,
        transformers_code=True,
        on_cpu=True,
    )
    return module, tokens, build_model(twin.keys).stack.layers[0].blocks[1], shard


class Traffic(TorchDispatchMode):
    """This adds up the bytes that operators read and write."""

    moved_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "unsafe_view" not in str(operator):
            for tensor in filter(torch.is_tensor, tree_leaves((args, result))):
                self.moved_bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("twin", TWINS.values(), ids=TWINS)
def test_each_layer_has_the_parameters_of_transformers(twin):
    with torch.device("meta"):
        real = built(twin)
    model = build_model(twin.keys)

    counts = [sum(weight.numel() for weight in layer.parameters()) for layer in real.model.layers]
    assert [layer.parameters for layer in model.stack.layers] == counts
    assert model.parameters == real.num_parameters()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MIXERS)
def test_a_fallback_saves_what_its_formula_says(name, dtype):
    module, tokens, block, shard = first_mixer(name, dtype, seq_len=512)
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        module(tokens)
    for weight in module.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)

    estimate = shard.tokens * sum(saved_bytes(tensor, shard) for tensor in block.saved(shard))
    assert estimate == pytest.approx(sum(map(len, storages.values())), rel=0.03)


@pytest.mark.parametrize("seq_len", [256, 1024])
@pytest.mark.parametrize("name", ["mixer", "linear_attn"])
def test_a_fallback_moves_about_what_its_formula_says(name, seq_len):
    module, tokens, block, shard = first_mixer(name, torch.bfloat16, seq_len)
    with Traffic() as traffic:
        module(tokens).sum().backward()

    forward_bytes = sum(getattr(kernel, "moved_bytes", 0) for kernel in block.kernels(shard))
    estimate = (1 + BACKWARD_COST) * forward_bytes + block.scan(shard).looped_bytes
    assert estimate == pytest.approx(traffic.moved_bytes, rel=0.1)
