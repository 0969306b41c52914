"""Choose on how many devices each offer of `plan.prices` is planned."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.inputs.config.axes import AUTO, as_list
from autotune.inputs.config.typed import convert
from autotune.inputs.config.unsized import DEVICES_KEY, asks_for_fewest
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.offers import Offer, PriceList
from autotune.schema.problem import Problem

MOST_PLANS = 200
# A weight takes about this much with its gradient and Adam's state, or frozen under an adapter.
BYTES_PER_WEIGHT = {"none": 16, "lora": 2, "dora": 2, "qlora": 0.6}
MOST_SHARE_FOR_WEIGHTS = 0.75  # Above this share of the memory, the activations may not fit.

SEVERAL_OF_A_ROW = (
    f"Where the model is large for a row, several are rented. {DEVICES_KEY}= chooses how many"
)


def asked_sizes(given: Any, prices: PriceList) -> list[int | str]:
    """Return the values of `cluster.devices`: numbers, `min`, or `auto` for each offer's own."""
    sizes: list[int | str] = []
    for size in as_list(given):
        if size == AUTO or asks_for_fewest(size):
            sizes.append(size)
        else:
            devices = convert(DEVICES_KEY, size, int)
            require_positive("cluster", devices=devices)
            sizes.append(devices)
    if not sizes:
        raise BadInput(f"{DEVICES_KEY} has no values.")
    if len(sizes) * len(prices.offers) > MOST_PLANS:
        raise BadInput(
            f"{len(prices.offers)} offers at the {len(sizes)} sizes of {DEVICES_KEY} are more than "
            f"the {MOST_PLANS} that a plan compares. List fewer sizes, or use {DEVICES_KEY}=min."
        )
    return sizes


def size_to_rent(offer: Offer, size: int | str) -> int | str:
    """Return the size in whole rows of the offer. `min` stays as it is."""
    if size == AUTO:
        return offer.devices
    return offer.devices_to_rent(size) if isinstance(size, int) else size


def rounding_remarks(offers: Sequence[Offer], sizes: Sequence[int | str]) -> list[str]:
    """Return a remark for each size that some rows cannot be rented at."""
    remarks = []
    for size in sizes:
        if isinstance(size, int):
            rounded_up = dict.fromkeys(
                f"{offer.devices_to_rent(size)} on line {offer.line}"
                for offer in offers
                if size % offer.devices
            )
            if rounded_up:
                remarks.append(
                    f"A row is rented whole, and all its devices train, so {DEVICES_KEY}={size} "
                    f"becomes {', '.join(rounded_up)}"
                )
    return remarks


def sizes_for_the_model(problem: Problem) -> list[int]:
    """Return the problem's number of devices, and larger ones if the model may need them."""
    job, cluster = problem.job, problem.cluster
    weights_bytes = problem.model.parameters * BYTES_PER_WEIGHT[job.adapter]
    if problem.fp32_frozen_weights:
        weights_bytes *= 2
    share = weights_bytes / (cluster.devices * cluster.memory_bytes)
    if share <= MOST_SHARE_FOR_WEIGHTS:
        return [cluster.devices]
    fewest = cluster.devices * 2 ** max(0, math.ceil(math.log2(share)))
    return [cluster.devices, fewest, 2 * fewest]
