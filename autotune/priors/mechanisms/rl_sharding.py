"""`framework.rl_sharding`: how TRL shards a reference model, and gathers weights to generate."""

from typing import NamedTuple


class RlSharding(NamedTuple):
    """What TRL's `prepare_deepspeed`, `prepare_fsdp` and generation do under one library."""

    shards_reference_from_zero: int
    """The lowest ZeRO stage at which the reference model is sharded."""
    reference_is_one_unit: bool
    """The reference model's layers are not wrapped, so a pass gathers all of it at once."""
    gathers_once_to_generate: bool
    """All weights are gathered before generation, and not each layer again for every token."""
    keeps_loaded_dtype: bool
    """The reference model stays in fp32 beside fp32 weights, and is cast as it runs."""


RL_SHARDINGS = {
    "deepspeed": RlSharding(
        shards_reference_from_zero=3,
        reference_is_one_unit=False,
        gathers_once_to_generate=True,
        keeps_loaded_dtype=False,
    ),
    "fsdp1": RlSharding(
        shards_reference_from_zero=2,
        reference_is_one_unit=False,
        gathers_once_to_generate=False,
        keeps_loaded_dtype=True,
    ),
    "fsdp2": RlSharding(
        shards_reference_from_zero=2,
        reference_is_one_unit=True,
        gathers_once_to_generate=False,
        keeps_loaded_dtype=True,
    ),
}
