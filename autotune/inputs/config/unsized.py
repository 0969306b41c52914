"""With `cluster.devices=min`, a request leaves its number of devices for a plan to choose."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.largest import OpenRequest
from autotune.schema.errors import BadInput
from autotune.schema.request import Request

DEVICES_KEY = "cluster.devices"
FEWEST = "min"
ONLY_FOR_PLANS = (
    f"{DEVICES_KEY}={FEWEST} is a question for `autotune plan`, and this command needs a number. "
    "Run `autotune plan` with the same settings, and give the number that it finds."
)


@dataclass(frozen=True, kw_only=True)
class UnsizedRequest(Request):
    """This request has some valid number of devices, which only stands in for the fewest."""

    sized: Callable[[int], Request] = field(compare=False, repr=False)
    """It returns the request as it is with that `cluster.devices`, or raises BadInput."""
    has_own_batch: bool
    """Whether `job.global_batch` is set. Otherwise each number of devices has its default."""


def asks_for_fewest(devices: Any) -> bool:
    """Return whether this value of `cluster.devices` is `min`."""
    return str(devices).strip().lower() == FEWEST


def unsized_request(sized: Callable[[Any], Request], *, has_own_batch: bool) -> UnsizedRequest:
    """Return the request for the fewest devices. Raise BadInput if no number gives a request."""
    errors = []
    # A command's own layout may need more devices than the cluster's preset has.
    for devices in (AUTO, 64, 4096):
        try:
            request = sized(devices)
        except BadInput as error:
            errors.append(error)
            continue
        if isinstance(request, OpenRequest):
            raise BadInput(
                f"{DEVICES_KEY}={FEWEST} and {request.key}=max each need the other's number. Give "
                f"one of them, or a list such as {DEVICES_KEY}=1,2,4,8 for the most on each."
            )
        cluster = request.problem.cluster
        if cluster.pools:
            raise BadInput(
                f"{DEVICES_KEY}={FEWEST} needs a cluster of one kind, and {cluster.label} is "
                "mixed. Ask of each kind in a list, such as cluster=h100,a100-80gb."
            )
        values = {part.name: getattr(request, part.name) for part in fields(request)}
        values["notes"] = ()  # Those of the number that is chosen are the ones to show.
        return UnsizedRequest(**values, sized=sized, has_own_batch=has_own_batch)
    raise errors[0]
