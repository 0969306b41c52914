"""Print what the host spends on one layer of transformers, under each library that wraps it.

    PYTHONPATH=. .venv/stacks/trl/bin/python scripts/benchmark_host.py

The tensors are tiny and the collectives fake, so all the time is that of Python and the dispatcher.
`scripts/setup-stacks` installs that Python, which has DeepSpeed.
"""

import os
import time
from collections.abc import Callable

from benchmark_common import new_parser, print_header, print_row

WORLD_SIZE = 8
os.environ.update(
    DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1", RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(WORLD_SIZE)
)

import deepspeed  # noqa: E402
import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard  # noqa: E402
from torch.distributed.fsdp.wrap import ModuleWrapPolicy  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

LAYERS = 32
WIDTH = 16
REPEATS = 8


def checkpointed(model: LlamaForCausalLM) -> nn.Module:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def under_fsdp1(model: LlamaForCausalLM) -> nn.Module:
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )


def under_fsdp2(model: LlamaForCausalLM) -> nn.Module:
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def under_zero3(model: LlamaForCausalLM) -> nn.Module:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile C++
    # As in a large model under the Trainer's "auto", only the norms stay gathered.
    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": WIDTH,
        "stage3_prefetch_bucket_size": int(0.9 * WIDTH**2),
        "reduce_bucket_size": WIDTH**2,
        "stage3_max_reuse_distance": 0,
    }
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )
    return engine


WRAPPERS: dict[str, Callable[[LlamaForCausalLM], nn.Module]] = {
    "None": lambda model: model,
    "Checkpointing": checkpointed,
    "FSDP1": under_fsdp1,
    "FSDP2": under_fsdp2,
    "DeepSpeed ZeRO-3": under_zero3,
}


def layer_s(wrap: Callable[[LlamaForCausalLM], nn.Module]) -> float:
    """Return the least CPU time of one layer's forward and backward pass."""
    config = LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        vocab_size=WIDTH,
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = wrap(LlamaForCausalLM(config).train())
    is_engine = isinstance(model, deepspeed.DeepSpeedEngine)
    backward = model.backward if is_engine else Tensor.backward
    end_step = model.step if is_engine else model.zero_grad
    tokens = torch.zeros(1, 2, dtype=torch.long)
    times_s = []
    for _ in range(REPEATS):
        start_s = time.process_time()
        backward(model(input_ids=tokens, labels=tokens).loss)
        times_s.append(time.process_time() - start_s)
        end_step()
    return min(times_s) / LAYERS


def main() -> None:
    new_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", rank=0, world_size=WORLD_SIZE, store=FakeStore())
    times_s = {name: layer_s(wrap) for name, wrap in WRAPPERS.items()}
    print_header("Wrapper", "Host's time for a layer", "Against none")
    for name, time_s in times_s.items():
        print_row(name, f"{time_s * 1e3:.2f} ms", f"{time_s / times_s['None']:.1f}x")


if __name__ == "__main__":
    main()
