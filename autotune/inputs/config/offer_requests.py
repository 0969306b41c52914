"""Give each offer of `plan.prices` a request, for one and the same job."""

import math
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.compose import Composed, compose_config
from autotune.inputs.config.error_locations import locating_errors
from autotune.inputs.config.maximum import SEQ_LEN_KEY, is_max
from autotune.inputs.config.offer_hardware import HardwareFinder
from autotune.inputs.config.offer_sizes import (
    SEVERAL_OF_A_ROW,
    asked_sizes,
    rounding_remarks,
    size_to_rent,
    sizes_for_the_model,
)
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.price_list import no_offer_error, read_price_list
from autotune.inputs.config.unsized import DEVICES_KEY, asks_for_fewest, unsized_request
from autotune.inputs.files import read_mapping
from autotune.inputs.sizes import format_exact_bytes, parse_bytes
from autotune.schema.errors import BadInput
from autotune.schema.offers import LeftOut, Offer, PriceList
from autotune.schema.prediction import SAFE_TO_FIT
from autotune.schema.request import Request

PRICES_KEY = "plan.prices"
KEYS_FROM_THE_TABLE = ("cluster.price_per_device_hour", "cluster.name", "cluster.pools")
DEVICES_BEHIND_AN_OPEN_BATCH = 8  # With cluster.devices=min, the default batch is a usual node's.
MOST_BATCH_GROWTH = 4

SizesByOffer = Mapping[Offer, Sequence[int | str]]
SizedRequest = Callable[[Composed, int, Offer, PriceList], Request]
"""It returns an offer's request in a config, on so many devices."""


def asked_price_list(
    overrides: Overrides, presets: Presets, config_dir: Path | None
) -> PriceList | None:
    """Return the table that `plan.prices` names, on the command line or in a saved config."""
    saved_plan = read_mapping(overrides.saved).get("plan") if overrides.saved else None
    saved_path = saved_plan.get("prices") if isinstance(saved_plan, dict) else None
    path = overrides.values.get(PRICES_KEY, saved_path)
    if path is None:
        return None
    if "cluster" in overrides.groups:
        raise BadInput(
            f"cluster={overrides.groups['cluster']} cannot stand beside {PRICES_KEY}={path}, whose "
            "rows are the clusters. Leave it out, and add it to the table if it is not there."
        )
    for key in overrides.values:
        if key.startswith(KEYS_FROM_THE_TABLE):
            raise BadInput(f"{key} cannot be set for all of {PRICES_KEY}={path}. Leave it out.")
    if not overrides.saved and not _names_a_model(overrides):
        raise BadInput(
            f"{PRICES_KEY}={path} needs a job to price. Add model=, such as model=qwen3-8b, or "
            "your command after --."
        )
    return read_price_list(str(path), presets, config_dir)


def requests_on_offers(
    prices: PriceList,
    overrides: Overrides,
    presets: Presets,
    config_dir: Path | None,
    sized_request: SizedRequest,
) -> list[Request]:
    """Return a request for each offer, at each size that `cluster.devices` asks for."""
    sizes = asked_sizes(overrides.values.get(DEVICES_KEY, AUTO), prices)
    prices = _with_distinct_names(prices, are_resized=sizes != [AUTO])
    values = {key: value for key, value in overrides.values.items() if key != DEVICES_KEY}
    with locating_errors(overrides):
        composed = compose_config(replace(overrides, values=values), presets, config_dir)
    if is_max(composed.config["job"]["seq_len"]):
        clusters = ",".join(dict.fromkeys(offer.cluster for offer in prices.offers))
        raise BadInput(
            f"{SEQ_LEN_KEY}=max would give each offer another job, whose costs do not compare. "
            f"Give a length, or find the longest first with cluster={shlex.quote(clusters)} in "
            f"place of {PRICES_KEY}."
        )
    builder = _Builder(
        _with_only_safe_recipes(composed),
        prices,
        HardwareFinder(presets, config_dir),
        sized_request,
    )
    builder = builder.with_remarks(rounding_remarks(prices.offers, sizes))
    sizes_by_offer: SizesByOffer = dict.fromkeys(prices.offers, sizes)
    if sizes == [AUTO]:
        sizes_by_offer = _sizes_that_hold_the_model(builder)
        if any(len(sizes) > 1 for sizes in sizes_by_offer.values()):
            builder = builder.with_remarks([SEVERAL_OF_A_ROW])
    if composed.config["job"]["global_batch"] == AUTO:
        builder = _with_one_batch(builder, sizes_by_offer)

    requests, failed = builder.requests(sizes_by_offer)
    if not requests:
        # The same error on every offer is one in the job's settings.
        if len({row.reason for row in failed}) == 1:
            raise BadInput(failed[0].reason)
        raise no_offer_error(prices.path, [*prices.left_out, *failed])

    prices = replace(builder.prices, left_out=(*prices.left_out, *failed))
    if failed:  # Every request carries the table, which must now list those too.
        requests, _ = replace(builder, prices=prices).requests(sizes_by_offer)
    return requests


@dataclass(frozen=True)
class _Builder:
    """This puts each offer's cluster into a config that is composed only once."""

    composed: Composed
    prices: PriceList
    finder: HardwareFinder
    sized_request: SizedRequest

    def with_remarks(self, remarks: Sequence[str]) -> Self:
        """Return the builder with more for the reader to know."""
        return replace(self, prices=replace(self.prices, remarks=(*self.prices.remarks, *remarks)))

    def requests(self, sizes_by_offer: SizesByOffer) -> tuple[list[Request], list[LeftOut]]:
        """Return the request of each offer at each size, and why any has none."""
        requests, failed = [], []
        for offer, sizes in sizes_by_offer.items():
            for size in dict.fromkeys(size_to_rent(offer, size) for size in sizes):
                sized = partial(self.request, offer)
                try:
                    if isinstance(size, int):
                        requests.append(sized(size))
                    else:
                        requests.append(unsized_request(sized, has_own_batch=True))
                except BadInput as error:
                    failed.append(
                        LeftOut(line=offer.line, written=offer.written, reason=str(error))
                    )
        return requests, list(dict.fromkeys(failed))

    def request(self, offer: Offer, devices: Any) -> Request:
        """Return the request on so many of the offer's devices."""
        devices = offer.devices if devices == AUTO else devices
        if devices % offer.devices:
            raise BadInput(f"{offer.written} is rented {offer.devices} devices at a time.")
        config = self.composed.config | {"cluster": self._section(offer, devices)}
        composed = replace(self.composed, config=config)
        return self.sized_request(composed, devices, offer, self.prices)

    def _section(self, offer: Offer, devices: int) -> dict[str, Any]:
        section = self.finder.section(offer.cluster)
        if not offer.is_machine:
            section = _on_rented_nodes(section, offer, devices)
        config = self.composed.config
        typed = {
            name: value
            for name, value in config["cluster"].items()
            if f"cluster.{name}" in self.composed.typed
        }
        if config["trainer"].get("command") and (offer.is_machine or offer.devices > 1):
            typed.pop("devices_per_node", None)  # A launcher's ranks cannot resize a machine.
        price = offer.price_per_device_hour
        return section | typed | {"name": offer.name, "price_per_device_hour": price}


def _on_rented_nodes(section: dict[str, Any], offer: Offer, devices: int) -> dict[str, Any]:
    """Return a device's section with the nodes that come with so many of the offer's devices."""
    section = dict(section)
    node = section.get("devices_per_node", devices)
    if offer.devices > 1:  # Two of "4x H100" are two nodes.
        node = section["devices_per_node"] = min(offer.devices, node)
    # Whoever rents one GPU of a server gets its share of the host, and cannot offload to it all.
    share = min(devices, node) / section.get("devices", 1)
    if share < 1 and section.get("host_memory"):
        host_bytes = parse_bytes("cluster.host_memory", section["host_memory"])
        section["host_memory"] = format_exact_bytes(int(share * host_bytes))
    return section


def _names_a_model(overrides: Overrides) -> bool:
    has_group = "model" in overrides.groups or "experiment" in overrides.groups
    return has_group or "model" in overrides.found or overrides.sets_any("model.")


def _with_distinct_names(prices: PriceList, *, are_resized: bool) -> PriceList:
    """Return the table with the line in the name of each offer that would look like another."""
    looks = [(one.cluster, one.name, 0 if are_resized else one.devices) for one in prices.offers]
    uses = Counter(looks)
    offers = []
    for offer, look in zip(prices.offers, looks, strict=True):
        with_line = ", ".join(filter(None, [offer.name, f"line {offer.line}"]))
        offers.append(replace(offer, name=with_line) if uses[look] > 1 else offer)
    return replace(prices, offers=tuple(offers))


def _sizes_that_hold_the_model(builder: _Builder) -> SizesByOffer:
    """Return each offer's own size, and two larger ones if the model is too large for that."""
    sizes_by_offer: dict[Offer, list[int]] = {}
    for offer in builder.prices.offers:
        try:
            problem = builder.request(offer, offer.devices).problem
            sizes_by_offer[offer] = sizes_for_the_model(problem)
        except BadInput:  # The error is reported when that offer gets its request.
            sizes_by_offer[offer] = [offer.devices]
    return sizes_by_offer


def _with_one_batch(builder: _Builder, sizes_by_offer: SizesByOffer) -> _Builder:
    """Return the builder with a global batch for all, since the default follows the devices."""
    candidates = []
    for offer, sizes in sizes_by_offer.items():
        for size in sizes:
            count = DEVICES_BEHIND_AN_OPEN_BATCH if asks_for_fewest(size) else size
            candidates.append((int(size_to_rent(offer, count)), offer))
    for devices, offer in sorted(candidates, key=lambda candidate: -candidate[0]):
        with suppress(BadInput):  # The error is reported when that offer gets its request.
            largest = builder.request(offer, devices)
            break
    else:
        return builder

    batch = largest.problem.job.global_batch
    remark = "job.global_batch is not set, so every offer has the default of the largest"
    common = math.lcm(*(count for count, _ in candidates))
    if batch % common and common <= MOST_BATCH_GROWTH * batch and largest.baseline is None:
        batch = common * math.ceil(batch / common)
        remark += ", rounded up for their devices to divide it"
    composed = _with_value(builder.composed, "job", "global_batch", batch)
    return replace(builder, composed=composed).with_remarks([remark])


def _with_only_safe_recipes(composed: Composed) -> Composed:
    """Return the config in which no borderline recipe counts, unless the user has set the risk."""
    if composed.config["search"].get("min_fit_probability") is not None:
        return composed
    return _with_value(composed, "search", "min_fit_probability", SAFE_TO_FIT)


def _with_value(composed: Composed, section: str, name: str, value: Any) -> Composed:
    config = composed.config
    return replace(composed, config=config | {section: config[section] | {name: value}})
