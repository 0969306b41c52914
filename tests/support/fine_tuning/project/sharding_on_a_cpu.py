"""Let DeepSpeed and FSDP shard on CPU ranks. Accelerate would turn FSDP into DDP there."""

import os

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

if os.environ["ON_A_CPU"] == "deepspeed":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.init_distributed("gloo")
else:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    original = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        is_asked_for = fsdp_plugin or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        if is_asked_for and state.distributed_type != DistributedType.FSDP:
            state.fsdp_plugin = fsdp_plugin or FullyShardedDataParallelPlugin()
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.distributed_type = DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = init
